"""Relay memory and the size of the bookkeeping tables, sampled through a run."""

import subprocess
import threading
import time
from contextlib import suppress

import psycopg

from tests.faults.plan import ENDURANCE

MEMORY_LIMIT_MB = 250
TABLES = ("receipt", "delivery", "attempt", "lease", "intent", "replay_part", "unrouted")
_COUNT_ROWS = "SELECT " + ", ".join(f"(SELECT count(*) FROM outbox.{name})" for name in TABLES)


class Gauges(threading.Thread):
    def __init__(self, world):
        super().__init__(daemon=True)
        self.world = world
        self.finished = threading.Event()
        self.peak_mb = 0
        self.series = {"spared relay MB": [], "receipt rows": []}

    def run(self):
        started = time.monotonic()
        while not self.finished.wait(1):
            at = time.monotonic() - started
            megabytes = self._resident()
            self.peak_mb = max([self.peak_mb, *megabytes.values()])
            if self.world.plan.spared is not None:
                spared = self.world.relays[self.world.plan.spared]
                self.series["spared relay MB"].append((at, megabytes.get(spared.pid, 0)))
            with suppress(psycopg.OperationalError):
                self.series["receipt rows"].append((at, self.rows()["receipt"]))

    def rows(self):
        return dict(zip(TABLES, self.world.postgres.execute(_COUNT_ROWS)[0], strict=True))

    def peaks(self):
        """The highest value of each series in each minute."""
        peaks = {name: {} for name, samples in self.series.items() if samples}
        for name, by_minute in peaks.items():
            for at, value in self.series[name]:
                by_minute[at // 60] = max(value, by_minute.get(at // 60, 0))
        return {name: list(by_minute.values()) for name, by_minute in peaks.items()}

    def growth(self):
        """Yield whatever did not stay flat. Call it once all is sent and any expiry done."""
        if self.peak_mb > MEMORY_LIMIT_MB:
            yield f"a relay held {self.peak_mb} MB"
        if not self.world.plan.expiring:
            return
        rows = self.rows()
        # A dead relay's lease stays until somebody next claims a lane of that destination.
        limits = {"lease": 2 * len(self.world.relays) * len(self.world.destinations)}
        for table in TABLES[1:]:
            if rows[table] > limits.get(table, 0):
                yield f"{rows[table]} rows are left in {table}"
        # Receipts are merged when one to two minutes old, so only a long run shows their plateau.
        if self.world.plan.seconds >= ENDURANCE:
            for name, peaks in self.peaks().items():
                if max(peaks[3:]) > 1.25 * max(peaks[:3]):
                    yield f"{name} kept rising, by the minute: {peaks}"

    def _resident(self):
        pids = ",".join(str(relay.pid) for relay in self.world.relays)
        listing = subprocess.run(["ps", "-o", "pid=,rss=", "-p", pids], capture_output=True)
        rows = (map(int, line.split()) for line in listing.stdout.splitlines())
        return {pid: kilobytes // 1024 for pid, kilobytes in rows}
