"""The time from COMMIT returning to a consumer having the event."""

import statistics
import threading
import time
from contextlib import contextmanager

import orjson

from tests.bench.backlog import Backlog, payload
from tests.bench.drain import consumer
from tests.bench.usage import CpuMeter
from tests.rig import wait_until
from tests.rig.postgres import database_name


class Probe:
    """Commits events one by one, and notes when each comes out of the topic."""

    def __init__(self, bench, url, processes, write):
        self.url = url
        self.processes = processes
        self._bench = bench
        self._write = write
        self._committed = []
        self._received = {}

    def send(self, rate, seconds):
        """Commit events at an even pace, and return their numbers."""
        first, started = len(self._committed), time.monotonic()
        numbers = range(first, first + max(round(rate * seconds), 1))
        for n in numbers:
            if (early := started + (n - first) / rate - time.monotonic()) > 0:
                time.sleep(early)
            self._write(str(n * 7919 % 1_000), payload(n))
            self._committed.append(time.monotonic())
        return numbers

    def delays_ms(self, numbers):
        """Wait for every one of these events."""
        logs = "".join(process.log[-2000:] for process in self.processes)
        missing = f"events to arrive\n{logs}"
        wait_until(lambda: all(n in self._received for n in numbers), 120, what=missing)
        return [1000 * (self._received[n] - self._committed[n]) for n in numbers]

    def measure(self, rate, seconds):
        transactions, cpu = self.transactions(), self.cpu_meter()
        started = time.monotonic()
        numbers = self.send(rate, seconds)
        elapsed, percent = time.monotonic() - started, cpu.percent_of_a_core()
        own = max(self.transactions() - transactions - len(numbers), 0)
        percentiles = statistics.quantiles(self.delays_ms(numbers), n=100, method="inclusive")
        return {
            "p50 ms": percentiles[49],
            "p99 ms": percentiles[98],
            "Written/s": len(numbers) / elapsed,
            "Relay CPU, % of a core": percent["relay"],
            "PostgreSQL CPU, % of a core": percent["postgres"],
            "Relay transactions/s": own / elapsed,
        }

    def cpu_meter(self):
        relays = [process.pid for process in self.processes]
        return CpuMeter(relay=relays, postgres=[self._bench.postgres.process.pid])

    def transactions(self):
        """The database's commits. PostgreSQL counts each session's up to a second late."""
        counts = "SELECT xact_commit FROM pg_stat_database WHERE datname = %s"
        return self._bench.postgres.execute(counts, [database_name(self.url)])[0][0]

    def listen(self, reader, stop):
        while not stop.is_set():
            if (record := reader.poll(0.1)) is not None and not record.error():
                now = time.monotonic()
                self._received.setdefault(orjson.loads(record.value())["n"], now)


@contextmanager
def probe(bench, contender):
    """Yield a `Probe` once the contender has delivered its first event."""
    # The mock answers a fetch only when this wait is over.
    long_poll = {"fetch.wait.max.ms": 1 if bench.broker == "mock" else 100}
    with (
        contender.database(bench, Backlog(0)) as url,
        bench.topic() as topic,
        contender.running(bench, url, topic) as processes,
        contender.writer(bench, url, topic) as write,
        consumer(bench, topic, **long_poll) as reader,
    ):
        running, stop = Probe(bench, url, processes, write), threading.Event()
        listener = threading.Thread(target=running.listen, args=[reader, stop])
        listener.start()
        try:
            running.delays_ms(running.send(1, 1))
            yield running
        finally:
            stop.set()
            listener.join()
