"""What processes and PostgreSQL spend."""

import time
from contextlib import suppress

import psutil


def cpu_seconds(pid):
    """The CPU time of a process and its descendants, living or ended."""
    root = psutil.Process(pid)
    total = 0.0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def resident_mb(pid):
    return psutil.Process(pid).memory_info().rss / 1e6


def wal_bytes(postgres):
    return int(postgres.execute("SELECT pg_current_wal_insert_lsn() - '0/0'")[0][0])


class CpuMeter:
    """`CpuMeter(relay=[pid, ...], broker=[pid])` counts from now."""

    def __init__(self, **groups):
        self._groups = groups
        self._before = self._totals()
        self._started = time.monotonic()

    def seconds(self):
        return {name: total - self._before[name] for name, total in self._totals().items()}

    def percent_of_a_core(self):
        elapsed = time.monotonic() - self._started
        return {name: 100 * seconds / elapsed for name, seconds in self.seconds().items()}

    def _totals(self):
        return {name: sum(map(cpu_seconds, pids)) for name, pids in self._groups.items()}
