"""Exactly once: the batch whose broker transaction may have committed without our knowing.

A batch is recorded here under a random token before it is sent, and the broker commits that token
with it. The record is cleared by the transaction that writes the batch's receipt.
"""

import logging
from collections.abc import Sequence
from operator import attrgetter
from typing import Any
from uuid import UUID

from outbox.relay.db import Database, LeaseLostError
from outbox.relay.journal import Journal, as_json
from outbox.relay.pages import PageReader, Room, Selection, seq_of
from outbox.relay.ranges import ALL_LANES, Ranges
from outbox.schemas.message import Message

log = logging.getLogger("outbox.relay")

_RECORD = """
INSERT INTO {schema}.intent (destination, token, batch)
VALUES (%(destination)s, %(intent)s, %(batch)s)
ON CONFLICT (destination) DO UPDATE
SET token = excluded.token, batch = excluded.batch, at = excluded.at
"""
_CLEAR = "DELETE FROM {schema}.intent WHERE destination = %(destination)s"
LOAD = "SELECT token::text, batch FROM {schema}.intent WHERE destination = %(destination)s"

_FORGOTTEN = "the broker no longer remembers whether this event's transaction committed"


def record(journal: Journal, token: str, batch: Sequence[Message]) -> None:
    replays = set(map(attrgetter("replay"), batch))
    seqs = {
        str(replay): sorted(map(seq_of, (m for m in batch if m.replay == replay)))
        for replay in replays
    }
    ranges = {replay: str(Ranges.of(ascending)) for replay, ascending in seqs.items()}
    journal.also("intent", _RECORD, intent=token, batch=as_json(ranges))


def clear(journal: Journal) -> None:
    journal.also("intent", _CLEAR)


async def settle(
    db: Database, lease: UUID, journal: Journal, intent: tuple[str, Any], committed: str | None
) -> None:
    """Records what became of a predecessor's batch, given the broker's last committed token."""
    token, batch = intent
    if committed is None:
        log.error("A batch is in doubt: %s", _FORGOTTEN)
    for replay, seqs in batch.items() if committed in (token, None) else ():
        pages = PageReader(db, lease, Selection(replay=int(replay)))
        left = Ranges.parse(seqs)
        while left:
            page = await pages.read(left, ALL_LANES, Room(5_000, 8_000_000))
            if page is None:
                raise LeaseLostError
            left -= Ranges.span(0, page.end)
            if not int(replay):
                journal.passed([{ALL_LANES: page.seen}], page.messages)
            # Some of these have rows already. Giving one to each covers them without asking.
            for message in page.messages:
                delivery = journal.delivery(message._replace(payload=None))
                if committed:
                    journal.move(delivery, "sent", queued=False)
                else:
                    delivery.error = _FORGOTTEN
                    journal.move(delivery, "in_doubt")
    clear(journal)
