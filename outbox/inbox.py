"""The consumer's side: handle each event once, however often it arrives."""

from collections.abc import Iterable
from typing import TypeVar

from outbox.database import DEFAULT_SCHEMA, quote_schema
from outbox.drivers import AsyncTx, SyncTx, Transaction, run_async, transaction_of
from outbox.errors import InvalidEventError
from outbox.schemas.event import Key, check_label, key_text
from outbox.schemas.received import ReceivedEvent, from_kafka, from_webhook
from outbox.tracing import continue_trace

__all__ = [
    "Inbox",
    "ReceivedEvent",
    "aclaim",
    "aclaim_many",
    "claim",
    "claim_many",
    "continue_trace",
    "from_kafka",
    "from_webhook",
]

Id = TypeVar("Id", bound=Key)

CLAIM = """INSERT INTO {schema}.inbox (consumer, event_id) VALUES ({}, {})
    ON CONFLICT DO NOTHING RETURNING true"""

# In one order for everybody, so that overlapping batches cannot deadlock.
CLAIM_MANY = """INSERT INTO {schema}.inbox (consumer, event_id)
    SELECT {}::text, event_id FROM unnest({}::text[]) AS event_id ORDER BY event_id COLLATE "C"
    ON CONFLICT DO NOTHING RETURNING event_id"""


class Inbox:
    """The inbox of one schema."""

    def __init__(self, schema: str = DEFAULT_SCHEMA) -> None:
        quote_schema(schema)
        self.schema = schema

    def claim(self, tx: SyncTx, consumer: str, event_id: Key) -> bool:
        """True the first time that `consumer` sees this id. The mark rolls back with `tx`.

        While another transaction holds the same claim, this waits to see whether it commits.
        """
        return self._claim(transaction_of(tx), consumer, event_id)

    async def aclaim(self, tx: AsyncTx, consumer: str, event_id: Key) -> bool:
        """`claim` for an async session or connection."""
        return await run_async(tx, lambda transaction: self._claim(transaction, consumer, event_id))

    def claim_many(self, tx: SyncTx, consumer: str, event_ids: Iterable[Id]) -> list[Id]:
        """The ids that `consumer` sees for the first time, each once and in the order given."""
        return self._claim_many(transaction_of(tx), consumer, event_ids)

    async def aclaim_many(self, tx: AsyncTx, consumer: str, event_ids: Iterable[Id]) -> list[Id]:
        """`claim_many` for an async session or connection."""
        return await run_async(
            tx, lambda transaction: self._claim_many(transaction, consumer, event_ids)
        )

    def _claim(self, transaction: Transaction, consumer: str, event_id: Key) -> bool:
        mark = check_label("consumer", consumer), _id_text(event_id)
        return bool(transaction.execute(CLAIM, self.schema, mark))

    def _claim_many(self, transaction: Transaction, consumer: str, ids: Iterable[Id]) -> list[Id]:
        consumer = check_label("consumer", consumer)
        if isinstance(ids, str | bytes):
            raise InvalidEventError("claim_many takes a list of ids. For one id, use claim.")
        by_text: dict[str, Id] = {}
        for id in ids:
            by_text.setdefault(_id_text(id), id)
        if not by_text:
            return []
        rows = transaction.execute(CLAIM_MANY, self.schema, (consumer, list(by_text)))
        new = {text for (text,) in rows}
        return [id for text, id in by_text.items() if text in new]


def _id_text(event_id: Key) -> str:
    if not (text := key_text("event id", event_id)):
        raise InvalidEventError("The event id is empty, so every such event would count as one.")
    return text


_default = Inbox()
claim = _default.claim
aclaim = _default.aclaim
claim_many = _default.claim_many
aclaim_many = _default.aclaim_many
