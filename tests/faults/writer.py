"""An application: `python -m tests.faults.writer JSON`. It finishes its work on SIGTERM."""

import json
import random
import signal
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import psycopg

import outbox
from tests.faults import ledger

BULK_ENTRY = 2500
stopping = threading.Event()


class Writer:
    """Commits late, rolls back, uses savepoints and two-phase commit, and outlives its server."""

    def __init__(self, url, name, seed):
        self.url = url
        self.name = name
        self.random = random.Random(f"{seed}-{name}")

    def run(self):
        while True:
            try:
                with psycopg.connect(self.url, connect_timeout=5) as self.connection:
                    self.finish_prepared()
                    return self.work()
            except psycopg.OperationalError:
                time.sleep(0.1)

    def finish_prepared(self):
        for xid in self.connection.tpc_recover():
            if xid.gtrid == self.name:
                self.connection.tpc_commit(xid)

    def write(self, topic, stream, count, kind="ordered"):
        connection = self.connection
        (end,) = connection.execute(ledger.TAKE_NUMBERS, [count, stream]).fetchone()
        entry = ledger.Entry(uuid.uuid4().hex, topic, stream, end - count, count, kind)
        if count == 1:
            later = datetime.now(UTC) + timedelta(seconds=self.random.uniform(0, 2))
            id = outbox.emit(
                connection,
                topic,
                entry.payload(entry.first),
                key=entry.key(entry.first),
                deliver_at=later if kind == "scheduled" else None,
            )
            entry = entry._replace(id=str(id))
        else:
            events = (
                outbox.Event(topic, entry.payload(n), key=entry.key(n)) for n in entry.numbers
            )
            outbox.emit_many(connection, events)
        connection.execute(ledger.INSERT, entry)


class SmallWriter(Writer):
    def __init__(self, url, name, seed, topics, late_commits):
        super().__init__(url, name, seed)
        self.topics = topics
        self.late_commits = late_commits

    def work(self):
        while not stopping.wait(self.random.uniform(0, 0.1)):
            self.transact()

    def transact(self):
        connection, chance = self.connection, self.random.random
        if two_phase := chance() < 0.1:
            connection.tpc_begin(self.name)
        stream = self.random.randrange(ledger.STREAMS)
        self.write_something(stream)
        if chance() < 0.3:
            with connection.transaction(force_rollback=chance() < 0.5):
                self.write_something(stream)
            self.write_something(stream)
        if two_phase:
            connection.tpc_prepare()
        if chance() < self.late_commits:
            stopping.wait(self.random.choice([0.1, 0.3, 1, 2]))
        if chance() < 0.1:
            connection.tpc_rollback() if two_phase else connection.rollback()
        else:
            connection.tpc_commit() if two_phase else connection.commit()

    def write_something(self, stream):
        topic = self.random.choice(self.topics)
        kind = self.random.choices(["ordered", "keyless", "scheduled", "several"], [16, 1, 1, 1])[0]
        if kind == "several":
            self.write(topic, stream, ledger.KEYS_PER_STREAM + 2)
        else:
            self.write(topic, stream, 1, kind)


class BulkWriter(Writer):
    """Commits at least `events`, spread over `seconds`, on a stream of its own."""

    def __init__(self, url, seed, topics, events, seconds):
        super().__init__(url, "bulk", seed)
        self.topics = topics
        self.left = events
        self.interval = seconds * BULK_ENTRY / max(events, 1)
        self.due = time.monotonic()

    def work(self):
        while self.left > 0:
            stopping.wait(self.due - time.monotonic())
            self.write(self.random.choice(self.topics), ledger.STREAMS, BULK_ENTRY)
            if self.random.random() < 0.05:
                self.connection.rollback()
            else:
                self.connection.commit()
                self.left -= BULK_ENTRY
                self.due += self.interval


def main(url, seed, small, bulk):
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    writers = [SmallWriter(url, f"small-{n}", seed, **small) for n in range(4)]
    writers.append(BulkWriter(url, seed, **bulk))
    print("writing", flush=True)
    with ThreadPoolExecutor(len(writers)) as pool:
        list(pool.map(Writer.run, writers))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
