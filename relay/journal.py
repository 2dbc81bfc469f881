"""Collects what became of events, and commits it under the lease, all of it or none."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any
from uuid import UUID

import orjson

from outbox.adapters import Response
from outbox.relay import journal_sql as sql
from outbox.relay.db import Clock, Database
from outbox.relay.delivery import Delivery, Queue, State, queue_of
from outbox.relay.pending_receipts import PendingReceipts
from outbox.relay.queues import LOCK_EXCLUSIVE, LOCK_SHARED, PROMOTE_HEADS
from outbox.relay.ranges import END, Ranges
from outbox.schemas.message import Message

# A killed relay's successor repeats at most this many seconds of acknowledged events.
_FLUSH_INTERVAL = 0.05
_LONGEST_HISTORY = 100
_replay_of = attrgetter("replay")

DeliveryKey = tuple[int, int]


@dataclass(slots=True)
class Entries:
    """What the next transaction will write, beside its receipts."""

    rows: dict[DeliveryKey, Delivery] = field(default_factory=dict)
    attempts: list[dict[str, Any]] = field(default_factory=list)
    replayed: dict[int, list[int]] = field(default_factory=dict)
    blocked: set[Queue] = field(default_factory=set)
    sent: int = 0
    acknowledged_at: float | None = None
    statements: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)
    waiters: list[asyncio.Future[None]] = field(default_factory=list)


class Journal:
    def __init__(
        self, db: Database, clock: Clock, token: UUID, destination: int, wake: Callable[[], None]
    ) -> None:
        self.held: dict[DeliveryKey, Delivery] = {}
        """Rows whose events are in the sender's hands."""
        self.next = Entries()
        self.receipts = PendingReceipts()
        self.unconfirmed: Entries | None = None
        """Set while a flush is under way, or if it failed. Nothing may be written after it."""
        self.replay_reach: dict[int, int] = {}
        """The last part that has been read of each replay."""
        self._db = db
        self._clock = clock
        self._params = {"token": token, "destination": destination}
        self._wake = wake
        self._dirty = False
        self._flushed_at = 0.0

    @property
    def due_at(self) -> float:
        """When, on the monotonic clock, to flush."""
        if self.next.waiters:
            return 0.0
        return self._flushed_at + _FLUSH_INTERVAL if self._dirty else float("inf")

    @property
    def in_hand(self) -> set[DeliveryKey]:
        """Rows about which memory knows better than the table."""
        return self.held.keys() | self.next.rows.keys()

    def passed(self, finished: Iterable[dict[int, Ranges]], messages: Sequence[Message]) -> None:
        """The reader is done with `finished`. Its receipt will leave out unsettled `messages`."""
        for groups in finished:
            for lanes, ranges in groups.items():
                self.receipts.add(lanes, ranges)
                self._touch()
        self.receipts.withhold(messages)

    def delivery(self, message: Message) -> Delivery:
        return self.held.get((message.seq, message.replay)) or Delivery(message)

    def acknowledge(self, messages: Sequence[Message], response: Response | None = None) -> None:
        self.next.sent += len(messages)
        self.next.acknowledged_at = self._clock.now()
        self._touch()
        if not (self.held or response or any(map(_replay_of, messages))):
            self.receipts.settle(messages)
            return
        for message in messages:
            if response or (message.seq, message.replay) in self.held:
                delivery = self.delivery(message)
                delivery.response, delivery.error, delivery.crashes = response, None, 0
                if response or delivery.tries:
                    self.note_attempt(delivery, "acknowledged")
                self.move(delivery, "sent", queued=False)
            else:
                self._settle(message)

    def move(
        self, delivery: Delivery, state: State, *, due_at: float | None = None, queued: bool = True
    ) -> None:
        """Records a row for an event that is leaving the sender's hands."""
        self._write(delivery, state, due_at, queued)
        self.held.pop((delivery.message.seq, delivery.message.replay), None)
        if delivery.queued:
            self.next.blocked.add(queue_of(delivery.message))

    def keep(self, delivery: Delivery, state: State) -> None:
        """Records a row for an event that stays in the sender's hands."""
        self._write(delivery, state, None, queued=True)
        self.held[delivery.message.seq, delivery.message.replay] = delivery

    def put_behind(self, messages: Iterable[Message]) -> None:
        """Moves events to the back of their keys' queues, unless they have a place already."""
        for message in messages:
            delivery = self.delivery(message)
            if message.key is None:
                self.move(delivery, "pending", due_at=self._clock.now())
            elif delivery.queued and delivery.state != "sending":
                del self.held[message.seq, message.replay]
                self.next.blocked.add(queue_of(message))
                self._touch()
            else:
                self.move(delivery, "waiting")

    def note_attempt(self, delivery: Delivery, outcome: str) -> None:
        # An outage can last for any number of tries. The row itself keeps the latest reason.
        if delivery.tries <= _LONGEST_HISTORY or outcome in ("acknowledged", "rejected"):
            self.next.attempts.append(
                _row(delivery) | {"outcome": outcome, "at": self._clock.now()}
            )

    def abandon(self, messages: Iterable[Message]) -> None:
        """Forgets unsent events. No receipt will cover them for the lanes that own them."""
        for message in messages:
            self.held.pop((message.seq, message.replay), None)

    def drop_lanes(self, lanes: int) -> None:
        """After the last flush for `lanes`."""
        self.receipts.drop_lanes(lanes)
        self._touch()

    def also(self, name: str, statement: str, **params: Any) -> None:
        """Adds a statement to the next transaction, in place of any earlier one of that name."""
        self.next.statements[name] = (statement, params)
        self._touch()

    async def committed(self) -> None:
        """Waits until everything recorded so far is on disk."""
        self.next.waiters.append(waiter := asyncio.get_running_loop().create_future())
        self._wake()
        await waiter

    async def flush(self) -> Entries:
        entries, self.next = self.next, Entries()
        self._dirty = False
        statements, params = self._transaction(entries, self.receipts.take())
        if statements or entries.waiters:
            durable = [sql.COMMIT_SYNCHRONOUSLY] if entries.waiters else []
            self.unconfirmed = entries
            await self._db.transact([sql.FENCE, *durable, *statements], self._params | params)
            self.unconfirmed = None
            self._flushed_at = time.monotonic()
        for waiter in entries.waiters:
            if not waiter.done():
                waiter.set_result(None)
        return entries

    async def salvage(self) -> None:
        """After the lease is lost: saves acknowledged calls from being left in doubt."""
        rows = (self.unconfirmed.rows if self.unconfirmed else {}) | self.next.rows
        made = [d for d in rows.values() if d.state == "sent" and not d.message.replay]
        if made:
            params = {
                "rows": as_json([_row(d) | {"id": d.message.id} for d in made]),
                "queues": as_json([queue_of(d.message) for d in made]),
            }
            await self._db.transact(
                [LOCK_EXCLUSIVE, sql.SALVAGE, PROMOTE_HEADS], self._params | params
            )

    def _transaction(
        self, entries: Entries, receipts: dict[int, Ranges]
    ) -> tuple[list[str], dict[str, Any]]:
        statements, params = [], dict[str, Any]()
        if receipts or entries.sent:
            rows = [
                {"lanes": lanes, "seqs": str(seqs), "sent": 0} for lanes, seqs in receipts.items()
            ]
            rows = rows or [{"lanes": 0, "seqs": "{}"}]
            rows[0] |= {"sent": entries.sent, "acknowledged_at": entries.acknowledged_at}
            statements.append(sql.INSERT_RECEIPTS)
            params |= {"receipts": as_json(rows), "newest": self.receipts.newest or None}
        if entries.rows:
            deliveries = entries.rows.values()
            queues = {queue_of(d.message) for d in deliveries if d.message.key is not None}
            statements += [LOCK_SHARED, sql.UPSERT_DELIVERIES, PROMOTE_HEADS]
            params |= {
                "rows": as_json(list(map(_row, deliveries))),
                "queues": as_json(list(queues)),
            }
        if entries.attempts:
            statements.append(sql.INSERT_ATTEMPTS)
            params["attempts"] = as_json(entries.attempts)
        if entries.replayed:
            statements += [sql.SUBTRACT_REPLAYED, sql.DELETE_EMPTY_PARTS]
            params["replayed"] = as_json(
                [
                    {
                        "replay": replay,
                        "seqs": str(Ranges.of(sorted(set(seqs)))),
                        "reach": self.replay_reach.get(replay, END),
                    }
                    for replay, seqs in sorted(entries.replayed.items())
                ]
            )
        for statement, own in entries.statements.values():
            statements.append(statement)
            params |= own
        return statements, params

    def _write(self, delivery: Delivery, state: State, due_at: float | None, queued: bool) -> None:
        message = delivery.message
        delivery.state, delivery.due_at = state, due_at
        delivery.queued = queued and message.key is not None
        self.next.rows[message.seq, message.replay] = delivery
        self._settle(message)
        self._touch()

    def _settle(self, message: Message) -> None:
        if message.replay:
            self.next.replayed.setdefault(message.replay, []).append(message.seq)
        else:
            self.receipts.settle([message])

    def _touch(self) -> None:
        if not self._dirty:
            self._dirty = True
            self._wake()


def as_json(value: object) -> str:
    return orjson.dumps(value).decode()


def _row(delivery: Delivery) -> dict[str, Any]:
    message, response = delivery.message, delivery.response
    return {
        "seq": message.seq,
        "replay": message.replay,
        "lane": message.lane,
        "topic": message.topic,
        "key": message.key,
        "state": delivery.state,
        "queued": delivery.queued,
        "due_at": delivery.due_at,
        "first_attempt_at": delivery.first_attempt_at,
        "first_failure_at": delivery.first_failure_at,
        "tries": delivery.tries,
        "attempts": delivery.attempts,
        "crashes": delivery.crashes,
        "uncertain": delivery.uncertain,
        "watched": delivery.watched,
        "error": delivery.error,
        "status": response and response.status,
        "body": response and response.body.hex(),
    }
