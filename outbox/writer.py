"""`emit` and `emit_many`: events written in the caller's transaction."""

from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from datetime import datetime
from itertools import chain, islice
from uuid import UUID

from outbox import tracing
from outbox.database import DEFAULT_SCHEMA, quote_schema
from outbox.drivers import AsyncTx, SyncTx, Transaction, run_async, transaction_of
from outbox.errors import ConfigError, InvalidEventError
from outbox.inbox import Inbox
from outbox.rows import Row, TraceHeaders, build_row
from outbox.schemas.event import Event, Key
from outbox.schemas.registry import SchemaRegistry, default_registry
from outbox.storage import batches, insert, lock_keys

__all__ = ["Outbox", "aemit", "aemit_many", "emit", "emit_many"]

# With the largest key and headers, this still fits a Kafka broker's default limit.
DEFAULT_MAX_PAYLOAD_BYTES = 1_000_000
LARGEST_PAYLOAD_BYTES = 64 * 2**20


class Outbox:
    """The writer's calls with other settings. It holds no connection, and can be shared."""

    def __init__(
        self,
        schema: str = DEFAULT_SCHEMA,
        *,
        max_payload_bytes: int = DEFAULT_MAX_PAYLOAD_BYTES,
        schemas: SchemaRegistry = default_registry,
    ) -> None:
        quote_schema(schema)
        if not 0 < max_payload_bytes <= LARGEST_PAYLOAD_BYTES:
            raise ConfigError(f"max_payload_bytes must be from 1 to {LARGEST_PAYLOAD_BYTES:,}.")
        self.schema = schema
        self.max_payload_bytes = max_payload_bytes
        self.schemas = schemas
        self.inbox = Inbox(schema)

    def emit(
        self,
        tx: SyncTx,
        topic: str,
        payload: object,
        *,
        key: Key | None = None,
        type: str | None = None,
        headers: Mapping[str, str] | None = None,
        idempotency_key: Key | None = None,
        deliver_at: datetime | None = None,
        lock_key: bool = False,
        content_type: str | None = None,
    ) -> UUID:
        """Writes one event in `tx` and returns its id. It is sent only if `tx` commits.

        `payload` is anything JSON can hold, a dataclass, a pydantic model, bytes (sent untouched)
        or None (a tombstone). Events with one `topic` and `key` arrive in order. A second event
        with the same `topic` and `idempotency_key` writes nothing and returns the same id.
        `lock_key` makes writers of the key wait for each other, so its order is commit order.
        """
        event = Event(
            topic,
            payload,
            key=key,
            type=type,
            headers=headers,
            idempotency_key=idempotency_key,
            deliver_at=deliver_at,
            lock_key=lock_key,
            content_type=content_type,
        )
        return self._write_one(transaction_of(tx), event)

    async def aemit(
        self,
        tx: AsyncTx,
        topic: str,
        payload: object,
        *,
        key: Key | None = None,
        type: str | None = None,
        headers: Mapping[str, str] | None = None,
        idempotency_key: Key | None = None,
        deliver_at: datetime | None = None,
        lock_key: bool = False,
        content_type: str | None = None,
    ) -> UUID:
        """`emit` for an async session or connection."""
        event = Event(
            topic,
            payload,
            key=key,
            type=type,
            headers=headers,
            idempotency_key=idempotency_key,
            deliver_at=deliver_at,
            lock_key=lock_key,
            content_type=content_type,
        )
        return await run_async(
            tx, lambda transaction: self._write_one(transaction, event), reads=False
        )

    def emit_many(self, tx: SyncTx, events: Iterable[Event]) -> int:
        """Writes the events in order and in flat memory, and returns how many were given.

        If one is refused, or `events` raises, none is written and `tx` stays usable.
        """
        return self._write_many(transaction_of(tx), events)

    async def aemit_many(self, tx: AsyncTx, events: Iterable[Event] | AsyncIterable[Event]) -> int:
        """`emit_many` for an async session or connection."""
        source = _awaiting_each(events) if isinstance(events, AsyncIterable) else events
        return await run_async(tx, lambda transaction: self._write_many(transaction, source))

    def _write_one(self, transaction: Transaction, event: Event) -> UUID:
        with tracing.start_span(event.topic) as span:
            row = build_row(event, tracing.headers_of(span), self.max_payload_bytes, self.schemas)
            if not transaction.defer(self.schema, row):
                transaction.write_deferred()
                if row.lock is not None:
                    lock_keys(transaction, self.schema, [row])
                insert(transaction, self.schema, [row])
            id = UUID(bytes=row.id)
            if span.is_recording():
                span.set_attribute("messaging.message.id", str(id))
            return id

    def _write_many(self, transaction: Transaction, events: Iterable[Event]) -> int:
        with tracing.start_span() as span:
            rest = batches(self._rows(events, tracing.headers_of(span)))
            first = list(islice(rest, 2))
            if first:
                transaction.write_deferred()
            count = 0
            # Only a longer stream can turn out bad after part of it was written.
            with transaction.savepoint() if len(first) > 1 else nullcontext():
                for batch in chain(first, rest):
                    lock_keys(transaction, self.schema, batch)
                    insert(transaction, self.schema, batch)
                    count += len(batch)
            span.set_attribute("messaging.batch.message_count", count)
            return count

    def _rows(self, events: Iterable[Event], trace: TraceHeaders) -> Iterator[Row]:
        for index, event in enumerate(events):
            try:
                if not isinstance(event, Event):
                    raise InvalidEventError(f"Pass an outbox.Event, not {type(event).__name__}.")
                row = build_row(event, trace, self.max_payload_bytes, self.schemas)
            except InvalidEventError as error:
                raise InvalidEventError(f"Event at index {index}: {error}") from error
            yield row


def _awaiting_each(events: AsyncIterable[Event]) -> Iterator[Event]:
    from sqlalchemy.util import await_only

    iterator = aiter(events)
    while True:
        try:
            yield await_only(anext(iterator))
        except StopAsyncIteration:
            return


_default = Outbox()
emit = _default.emit
aemit = _default.aemit
emit_many = _default.emit_many
aemit_many = _default.aemit_many
