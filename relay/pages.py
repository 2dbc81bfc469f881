"""Reads events by `seq`, a bounded page at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple
from uuid import UUID, uuid5

import orjson

from outbox.relay.db import Database
from outbox.relay.ranges import END, Ranges
from outbox.schemas.message import Message

seq_of: Callable[[Message], int] = attrgetter("seq")
_payload_of = attrgetter("payload")
_headers_of = attrgetter("headers_json")
_READS_AFTER_A_LARGE_EVENT = 100

# The fields of a Message from `topic` to `tracestate`, read from an event named `e`.
EVENT_FIELDS = (
    "e.topic",
    "e.key",
    "e.id::text",
    "e.type",
    """to_char(e.created_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')""",
    "e.payload",
    "e.content_type",
    "e.headers::text",
    "e.dataschema",
    "e.traceparent",
    "e.tracestate",
)
EVENT_SIZE = "coalesce(octet_length(e.payload), 0) + coalesce(octet_length(e.headers::text), 0)"

LEASE_HOLDS = """EXISTS (
    SELECT FROM {schema}.lease
    WHERE token = %(token)s AND server_started_at = pg_postmaster_start_time())"""

# One statement, so that one snapshot covers the gaps and everything after them. The wanted events
# are followed by a `_Summary` of all that were passed, or the others would look like gaps.
_PAGE = f"""
WITH guard AS MATERIALIZED (
    SELECT {LEASE_HOLDS} AND NOT EXISTS (
        SELECT FROM unnest(%(xids)s::xid8[]) awaited
        WHERE pg_visible_in_snapshot(awaited, pg_current_snapshot())) AS holds
), passed AS MATERIALIZED (
    SELECT seqs, int8range(coalesce(seqs[1], 0), coalesce(seqs[cardinality(seqs)] + 1, 0)) AS span
    FROM (SELECT ARRAY(
        SELECT seq FROM unnest(%(ranges)s::int8multirange) unread
        CROSS JOIN LATERAL (
            SELECT seq FROM {{schema}}.event WHERE seq >= lower(unread) AND seq < upper(unread)
            ORDER BY seq LIMIT %(events)s::bigint
        ) e
        LIMIT CASE WHEN (SELECT holds FROM guard) THEN %(events)s::bigint ELSE 0 END
    ) AS seqs OFFSET 0) listed
), found AS (
    SELECT e.* FROM passed
    CROSS JOIN unnest(%(ranges)s::int8multirange * int8multirange(span)) unread
    CROSS JOIN LATERAL (
        SELECT *, {EVENT_SIZE} AS size FROM {{schema}}.event e
        WHERE seq >= lower(unread) AND seq < upper(unread)
          AND (%(lanes)s::bigint >> lane) & 1 = 1 AND (<routed>)
        ORDER BY seq OFFSET 0
    ) e
)
<events>
UNION ALL
SELECT lower(span), holds::integer::smallint,
       CASE WHEN upper(span) - lower(span) > cardinality(seqs) THEN array_to_json(seqs)::text END,
       {"NULL, " * (len(Message._fields) - 4)} cardinality(seqs)
FROM guard, passed
"""


class _Summary(NamedTuple):
    first: int
    guard_holds: int
    seqs_json: str | None
    """None if they run from `first` without a gap."""
    events: int

    @classmethod
    def of(cls, row: Sequence[Any]) -> "_Summary":
        first, guard_holds, seqs_json, *_, events = row
        return cls(first, guard_holds, seqs_json, events)

    @property
    def seen(self) -> Ranges:
        if self.seqs_json:
            return Ranges.of(orjson.loads(self.seqs_json))
        return Ranges.span(self.first, self.first + self.events) if self.events else Ranges()


_EVENTS = f"""
SELECT seq, lane, {", ".join(EVENT_FIELDS)},
       CASE WHEN deliver_at > now() THEN date_part('epoch', deliver_at) END, %(replay)s::bigint
"""
# A running total of sizes costs PostgreSQL a quarter of the read, so small events go without one.
# Any that is larger than its even share of the page comes back empty, with a `seq` of 0.
_SMALL_EVENTS = f"""{_EVENTS} FROM (
    SELECT CASE WHEN small THEN seq ELSE 0 END AS seq, CASE WHEN small THEN payload END AS payload,
           CASE WHEN small THEN headers END AS headers, lane, topic, key, id, type, created_at,
           content_type, dataschema, traceparent, tracestate, deliver_at
    FROM (SELECT *, size <= %(bytes_each)s::integer AS small FROM found) measured
) e
"""
_ANY_EVENTS = f"""{_EVENTS}
FROM (SELECT *, sum(size) OVER (ROWS UNBOUNDED PRECEDING) AS bytes FROM found) e
WHERE bytes - size < %(bytes)s::bigint
"""


class Room(NamedTuple):
    events: int
    bytes: int


@dataclass(slots=True)
class Page:
    messages: list[Message]
    seen: Ranges
    """Every event that the read passed, wanted or not."""
    end: int
    """The read covered all that was asked for below this."""


@dataclass(slots=True)
class Selection:
    """Which events are wanted, as SQL over the columns of `event`."""

    condition: str = "true"
    params: dict[str, Any] = field(default_factory=dict)
    replay: int = 0


def size_of(messages: Sequence[Message]) -> int:
    return sum(map(len, filter(None, map(_payload_of, messages)))) + sum(
        map(len, filter(None, map(_headers_of, messages)))
    )


def under_new_id(message: Message, namespace: UUID) -> Message:
    return message._replace(id=str(uuid5(namespace, message.id)))


def _message_row(cursor: object) -> Callable[[Sequence[Any]], Message]:
    return partial(tuple.__new__, Message)  # Runs in C, unlike Message's own constructor.


class PageReader:
    def __init__(self, db: Database, token: UUID, selection: Selection) -> None:
        self._db = db
        page = _PAGE.replace("<routed>", selection.condition)
        self._small_events = page.replace("<events>", _SMALL_EVENTS)
        self._any_events = page.replace("<events>", _ANY_EVENTS)
        self._params = selection.params | {"token": token, "replay": selection.replay}
        self._summing_reads = 0
        self._fitted = END

    async def read(
        self, ranges: Ranges, lanes: int, room: Room, awaited_xids: Sequence[int] = ()
    ) -> Page | None:
        """None if the lease is gone or one of `awaited_xids` has finished."""
        # Large payloads fill a page early. Looking far past that point each time would be waste.
        limit = min(room.events, self._fitted * 2)
        params = self._params | {
            "ranges": str(ranges),
            "lanes": lanes,
            "events": limit,
            "bytes": room.bytes,
            "bytes_each": room.bytes // limit,
            "xids": "{" + ",".join(map(str, awaited_xids)) + "}",
        }
        query = self._any_events if self._summing_reads else self._small_events
        messages: list[Message] = await self._db.fetch(
            query, params, rows=_message_row, prepare=True
        )
        summary = _Summary.of(messages.pop())
        if not summary.guard_holds:
            return None
        if not all(map(seq_of, messages)):
            self._summing_reads = _READS_AFTER_A_LARGE_EVENT
            return await self.read(ranges, lanes, room, awaited_xids)

        seen = summary.seen
        # Headers are counted in characters here and in bytes there, so leave room for UTF-8.
        if self._summing_reads and size_of(messages) * 4 >= room.bytes:
            end = messages[-1].seq + 1
            seen &= Ranges.span(0, end)
            self._fitted = seen.count
        else:
            end = seen.bounds[-1] if summary.events == limit else END
            self._fitted = min(self._fitted * 2, END)
            self._summing_reads = max(self._summing_reads - 1, 0)
        return Page(messages, seen, end)
