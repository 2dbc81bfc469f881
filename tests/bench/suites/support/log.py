"""A long log of 256-byte events, loaded as cheaply as possible, and drains checked by count."""

import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import outbox.migrations
from outbox.relay.admin import Admin
from tests.bench.backlog import TOPIC, TYPE, noise
from tests.bench.drain import high_watermarks, watch
from tests.bench.servers import connect
from tests.rig import wait_until

_INSERT = """
INSERT INTO outbox.event
    (seq, created_at, id, lane, topic, key, type, content_type, traceparent, payload)
OVERRIDING SYSTEM VALUE
SELECT n, {created_at}, lpad(to_hex(n), 32, '0')::uuid, get_byte(sha256(key::bytea), 0) % 32,
       '{topic}', key, '{type}', 'application/json', {traceparent},
       ('{{"n":' || n - 1 || ',"pad":"')::bytea || '{padding}"}}'::bytea
FROM (SELECT n, (n * 7919 % 1000)::text AS key FROM {numbers} n) numbered
"""
_INDEXES = """
SELECT coalesce('ALTER TABLE outbox.event DROP CONSTRAINT ' || conname,
                'DROP INDEX ' || indexrelid::regclass),
       coalesce('ALTER TABLE outbox.event ADD CONSTRAINT ' || conname || ' '
                    || pg_get_constraintdef(c.oid), pg_get_indexdef(indexrelid))
FROM pg_index LEFT JOIN pg_constraint c ON conindid = indexrelid
WHERE indrelid = 'outbox.event'::regclass
"""
_UNSEND = """
TRUNCATE outbox.receipt, outbox.lease;
UPDATE outbox.lane SET owner = NULL, crashes = 0;
UPDATE outbox.housekeeping SET surveyed = DEFAULT, worked_at = DEFAULT
"""


def insert(numbers, *, created_at="clock_timestamp()", traceparent="NULL"):
    """The statement that writes the events `numbers`. Each argument is SQL, and may use `n`."""
    return _INSERT.format(
        numbers=numbers,
        created_at=created_at,
        traceparent=traceparent,
        topic=TOPIC,
        type=TYPE,
        padding=noise(234),
    )


def fill(url, events, **columns):
    """Write `events` on two connections, and build the indexes afterwards."""

    def write(bounds):
        with connect(url) as connection:
            connection.execute("SET jit = off; SET work_mem = '512MB'")
            connection.execute(insert("generate_series({}::bigint, {})".format(*bounds), **columns))

    outbox.migrations.migrate(url, schema="outbox")
    with connect(url) as sql, ThreadPoolExecutor() as threads:
        indexes = sql.execute(_INDEXES).fetchall()
        for drop, _ in indexes:
            sql.execute(drop)
        list(threads.map(write, [(1, events // 2), (events // 2 + 1, events)]))
        sql.execute("SET maintenance_work_mem = '2GB'")
        for _, create in indexes:
            sql.execute(create)
        advance_sequence(sql, events)


def advance_sequence(sql, last):
    sql.execute("SELECT setval(pg_get_serial_sequence('outbox.event', 'seq'), %s)", [last])


def database(bench, events, **columns):
    return bench.database(functools.partial(fill, events=events, **columns))


def unsend(url):
    """Make a drained log a backlog again, which is much quicker than copying a database."""
    with connect(url) as sql:
        sql.execute(_UNSEND)


@contextmanager
def drained(bench, ours, url, records):
    """Drain exactly `records` into a new topic. Yield the figures, the relay and the topic."""
    with bench.topic() as topic, ours.running(bench, url, topic) as relays:
        figures = follow(bench, relays, lambda: high_watermarks(bench, topic), records)
        with Admin.connect(url) as admin:
            states = lambda: admin.status().destinations.values()  # noqa: E731
            wait_until(lambda: not any(each.pending for each in states()), 120, interval=0.2)
        assert high_watermarks(bench, topic) == records, "Some events were repeated"
        yield figures, relays[0], topic


def follow(bench, relays, count, records):
    figures, arrived = watch(bench, relays, count, records, time_cap=300, broker=bench.kafka.pid)
    assert arrived == records, f"{arrived} records arrived instead of {records}"
    return figures
