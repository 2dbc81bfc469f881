"""The statements that write events. `seq` and `created_at` always come from the database."""

from collections.abc import Iterable, Iterator, Sequence

from outbox.drivers.base import Transaction
from outbox.rows import COLUMN_COUNT, Row

__all__ = ["batches", "insert", "lock_keys"]

BATCH_EVENTS = 2_000
BATCH_BYTES = 4_000_000
_COPY_FROM_EVENTS = 16

_EVENT = """{schema}.event (id, lane, topic, key, type, content_type, dataschema,
    traceparent, tracestate, headers, deliver_at, payload)"""

# Naming `id` matters: after a rewound sequence a clash on `seq` must fail, not drop the event.
_UNLESS_IT_EXISTS = " ON CONFLICT (id) DO NOTHING"

INSERT_ONE = "INSERT INTO " + _EVENT + " VALUES ({}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {})"
INSERT_ONE_UNLESS_IT_EXISTS = INSERT_ONE + _UNLESS_IT_EXISTS

INSERT_MANY = (
    "INSERT INTO "
    + _EVENT
    + """
    SELECT id, lane, topic, key, type, content_type, dataschema,
           traceparent, tracestate, headers::json, deliver_at, payload
    FROM unnest({}::uuid[], {}::smallint[], {}::text[], {}::text[], {}::text[], {}::text[],
                {}::text[], {}::text[], {}::text[], {}::text[], {}::timestamptz[], {}::bytea[])
        WITH ORDINALITY AS given (id, lane, topic, key, type, content_type, dataschema,
                                  traceparent, tracestate, headers, deliver_at, payload, position)
    ORDER BY position"""
    + _UNLESS_IT_EXISTS
)

COPY_MANY = "COPY " + _EVENT + " FROM STDIN (FORMAT binary)"
# In binary form a uuid is its 16 bytes, and json is its text.
_COPY_TYPES = ("bytea", "int2", *["text"] * 8, "timestamptz", "bytea")

LOCK_KEYS = "SELECT count(pg_advisory_xact_lock(number)) FROM unnest({}::bigint[]) AS number"


def lock_keys(transaction: Transaction, schema: str, rows: Iterable[Row]) -> None:
    """Waits for other writers of these keys. One order for all keeps them from deadlocking."""
    if locks := {row.lock for row in rows if row.lock is not None}:
        transaction.execute(LOCK_KEYS, schema, (sorted(locks),))


def insert(transaction: Transaction, schema: str, rows: Sequence[Row]) -> None:
    if len(rows) == 1:
        row = rows[0]
        statement = INSERT_ONE_UNLESS_IT_EXISTS if row.may_exist else INSERT_ONE
        transaction.execute(statement, schema, (row.id.hex(), *row[1:COLUMN_COUNT]))
    elif (
        len(rows) >= _COPY_FROM_EVENTS
        and transaction.can_copy
        and not any(row.may_exist for row in rows)
    ):
        transaction.copy(COPY_MANY, schema, _COPY_TYPES, (row[:COLUMN_COUNT] for row in rows))
    elif rows:
        ids, *columns = list(zip(*rows, strict=True))[:COLUMN_COUNT]
        transaction.execute(INSERT_MANY, schema, ([id.hex() for id in ids], *map(list, columns)))


def batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Each batch is complete before its statement starts, so `rows` may use the connection."""
    batch: list[Row] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += len(row.payload or b"") + len(row.headers or "")
        if len(batch) == BATCH_EVENTS or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
