"""Steady load beside a transaction that stays open. BENCH_SECONDS sets how long."""

import itertools
import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg

import outbox
from tests.bench.backlog import TOPIC, payload
from tests.bench.contenders import Ours
from tests.bench.drain import consumer, high_watermarks
from tests.bench.latency import Probe
from tests.bench.registry import Result, benchmark
from tests.bench.suites.support.rounds import own_rounds
from tests.bench.usage import CpuMeter
from tests.rig import wait_until
from tests.rig.postgres import Postgres

RATE = 150
BASELINE, SNAPSHOT, WRITER = CONDITIONS = "Baseline", "Old snapshot", "Open writer"
_HOLDS_BACK = """SELECT coalesce(backend_xid, backend_xmin) IS NOT NULL
                 FROM pg_stat_activity WHERE pid = %s"""


@benchmark("old-snapshot", by_default=False)
@own_rounds
def old_snapshot(bench):
    """150 commits a second amid 10% rollbacks, on three clusters side by side, for ten minutes
    or BENCH_SECONDS"""
    seconds = float(os.environ.get("BENCH_SECONDS", bench.size(600, 1)))
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        sites = [Site(bench, stack, condition) for condition in CONDITIONS]
        windows = list(threads.map(lambda site: site.run(seconds), sites))
    for window in windows[0]:
        baseline = windows[0][window]
        for condition, each in zip(CONDITIONS, windows, strict=True):
            ratios = {
                "p99 against the baseline": each[window]["p99 ms"] / baseline["p99 ms"],
                "Rate against the baseline": each[window]["Events/s"] / baseline["Events/s"],
            }
            yield Result(f"{condition}, {window}", ratios | each[window])


class Site:
    """A cluster of its own, since one open transaction holds back a whole cluster's vacuum."""

    def __init__(self, bench, stack, condition):
        self._bench, self._condition = bench, condition
        self._postgres = stack.enter_context(Postgres({"fsync": "on"}))
        url = self._postgres.create_database()
        outbox.migrations.migrate(url, schema="outbox")
        self._topic = stack.enter_context(bench.topic())
        relays = stack.enter_context(Ours().running(bench, url, self._topic))
        self._writer, self._idler = (stack.enter_context(psycopg.connect(url)) for _ in range(2))
        self._commits = itertools.count(1)
        self._probe = Probe(bench, url, relays, self._write)
        long_poll = {"fetch.wait.max.ms": 1 if bench.broker == "mock" else 100}
        reader = stack.enter_context(consumer(bench, self._topic, **long_poll))
        stop = threading.Event()
        listener = threading.Thread(target=self._probe.listen, args=[reader, stop])
        listener.start()
        stack.callback(listener.join)
        stack.callback(stop.set)
        self._probe.delays_ms(self._probe.send(1, 1))

    def run(self, seconds):
        """Return the figures of the whole run, and of its last tenth."""
        if self._condition == SNAPSHOT:
            self._idler.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            self._idler.execute("SELECT count(*) FROM outbox.event")
        elif self._condition == WRITER:
            self._emit(self._idler, "open", payload(-1))
        whole = self._start_window()
        early = self._probe.send(RATE, 0.9 * seconds)
        end = self._start_window()
        late = self._probe.send(RATE, 0.1 * seconds)
        everything = range(early.start, late.stop)
        windows = {f"all {seconds:g} s": whole(everything), f"last {seconds / 10:g} s": end(late)}
        figures = {name: finish() for name, finish in windows.items()}

        held = self._postgres.execute(_HOLDS_BACK, [self._idler.info.backend_pid])
        assert held == [(self._condition != BASELINE,)]
        self._idler.commit()
        # The open writer's event arrives too, and none that was rolled back.
        committed = late.stop + (self._condition == WRITER)
        wait_until(lambda: high_watermarks(self._bench, self._topic), matches=committed.__eq__)
        return figures

    def _start_window(self):
        relays = [relay.pid for relay in self._probe.processes]
        cpu = CpuMeter(relay=relays, postgres=[self._postgres.process.pid])
        started = time.monotonic()

        def stop(numbers):
            elapsed, percent = time.monotonic() - started, cpu.percent_of_a_core()
            return lambda: summary(self._probe.delays_ms(numbers), elapsed, percent)

        return stop

    def _write(self, key, text):
        if next(self._commits) % 9 == 0:
            self._emit(self._writer, key, payload(-2))
            self._writer.rollback()
        self._emit(self._writer, key, text)
        self._writer.commit()

    @staticmethod
    def _emit(connection, key, text):
        outbox.emit(connection, TOPIC, text.encode(), key=key)


def summary(delays, elapsed, percent):
    percentiles = statistics.quantiles(delays, n=100, method="inclusive")
    return {
        "Events/s": len(delays) / (elapsed + delays[-1] / 1000),
        "p50 ms": percentiles[49],
        "p99 ms": percentiles[98],
        "Relay CPU, % of a core": percent["relay"],
        "PostgreSQL CPU, % of a core": percent["postgres"],
    }
