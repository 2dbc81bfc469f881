"""The commands on a long log, beside the same on a short one."""

import json
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

from tests.bench.contenders import Ours
from tests.bench.registry import Result, benchmark
from tests.bench.servers import connect
from tests.bench.suites.support import log
from tests.bench.suites.support.rounds import own_rounds
from tests.rig.relays import cli

# An hour short of the default retention, so that the relay prunes nothing.
HISTORY = timedelta(days=7, hours=-1)
PAGE = 50

_RECEIPTS_BY_MINUTE = """
INSERT INTO outbox.receipt (destination, lanes, seqs, at, sent, acknowledged_at, merged)
SELECT (SELECT id FROM outbox.destination), 4294967295, int8multirange(int8range(first, next)),
       at, next - first, at, true
FROM (SELECT coalesce(lag(next) OVER (ORDER BY minute), 0) AS first, next,
             %(start)s + make_interval(mins => minute, secs => 1) AS at
      FROM generate_series(1, %(minutes)s::int) minute,
           LATERAL (SELECT minute * %(events)s::bigint / %(minutes)s + 1 AS next) bound) minutes
WHERE first < next
"""


@benchmark("admin", by_default=False)
@own_rounds
def admin(bench):
    """Ten million events over a week, beside half a million: drain, commands and pruning"""
    with ExitStack() as stack:
        sizes = bench.size((500_000, 10_000_000), (1_000, 5_000))
        short, long = logs = [History(bench, stack, events) for events in sizes]
        baseline, figures = (each.drain() for each in logs)
        yield rates("Drain", figures["Events/s"], baseline["Events/s"], figures["Peak RSS MB"])
        for each in logs:
            each.age()
        for _ in range(bench.runs):
            for row, command in COMMANDS.items():
                yield times(row, command(long), command(short))
            started = time.perf_counter()
            subprocess.run([sys.executable, "-c", ""], check=True)
            python = time.perf_counter() - started
            seconds, text = long.run("--help")
            assert "status" in text
            yield times("--help", seconds, python, "Against starting Python")
        share = bench.size(100_000, 200)
        for number in range(bench.runs):
            ours, baseline = (each.prune(share * (number + 1)) for each in (long, short))
            yield rates("prune", ours, baseline, note="Start-up included")


def times(row, seconds, baseline, note=""):
    figures = {"Ratio": seconds / baseline, "Seconds": seconds, "Baseline, s": baseline}
    return Result(row, figures, note)


def rates(row, rate, baseline, peak=None, note="One run"):
    figures = {"Ratio": rate / baseline, "Events/s": rate, "Baseline, events/s": baseline}
    return Result(row, figures | ({"Peak RSS MB": peak} if peak else {}), note)


class History:
    """A database whose events were written evenly over `HISTORY`."""

    def __init__(self, bench, stack, events):
        self._bench, self._events = bench, events
        self._start = datetime.now(UTC) - HISTORY - timedelta(seconds=2)
        step = HISTORY.total_seconds() / events
        created_at = f"to_timestamp({self._start.timestamp()}::float8 + n * {step}::float8)"
        self._url = stack.enter_context(log.database(bench, events, created_at=created_at))
        self._pruned = 0

    def drain(self):
        with log.drained(self._bench, Ours(), self._url, self._events) as (figures, relay, _):
            assert relay.term() == 0
        return figures

    def age(self):
        """Leave the receipts and the survey that a relay would have after running all week."""
        minutes = HISTORY // timedelta(minutes=1)
        values = {"start": self._start, "minutes": minutes, "events": self._events}
        with connect(self._url) as sql:
            sql.execute("TRUNCATE outbox.receipt")
            sql.execute(_RECEIPTS_BY_MINUTE, values)
            sql.execute("VACUUM ANALYZE outbox.receipt")
        assert json.loads(self.run("prune", "--yes", "--json")[1])["events"] == 0
        status = json.loads(self.run("status", "--json")[1])
        assert status["unrouted"] == status["destinations"]["stream"]["pending"] == 0

    def run(self, *arguments):
        env, started = {"OUTBOX_DATABASE_URL": self._url}, time.perf_counter()
        done = cli(*arguments, env=env, cwd=self._bench.folder, check=True)
        return time.perf_counter() - started, done.stdout

    def status(self):
        seconds, text = self.run("status")
        assert "stream" in text
        return seconds

    def show(self):
        middle = self._events // 2
        seconds, text = self.run("show", uuid.UUID(int=middle))
        assert str(middle - 1) in text and "sent" in text, text
        return seconds

    def list_by_key(self):
        return self._page(min(PAGE, self._events // 1000), "--key", "7")

    def list_by_time(self):
        return self._page(PAGE, "--since", f"{self._start + HISTORY / 2:%Y-%m-%dT%H:%MZ}")

    def _page(self, rows, *filters):
        seconds, text = self.run("list", *filters, "--limit", PAGE)
        assert text.split().count("sent") == rows, text
        return seconds

    def prune(self, through):
        """Prune to about event `through`, and return the rate."""
        age = datetime.now(UTC) - (self._start + HISTORY * through / self._events)
        older_than = f"{age.total_seconds():.0f}s"
        seconds, text = self.run("prune", "--older-than", older_than, "--yes", "--json")
        pruned = json.loads(text)["events"]
        self._pruned += pruned
        with connect(self._url) as sql:
            (first,) = sql.execute("SELECT min(seq) FROM outbox.event").fetchone()
        assert first - 1 == self._pruned >= 0.99 * through, text
        return pruned / seconds


COMMANDS = {
    "status": History.status,
    "show": History.show,
    "list by key": History.list_by_key,
    "list by time": History.list_by_time,
}
