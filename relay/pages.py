"""Reads events by `seq`, a bounded page at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple
from uuid import UUID, uuid5

from outbox.relay.db import Database
from outbox.relay.ranges import END, Ranges
from outbox.schemas.message import Message

seq_of: Callable[[Message], int] = attrgetter("seq")
_payload_of = attrgetter("payload")
_headers_of = attrgetter("headers_json")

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

# One statement, so that one snapshot covers the gaps and everything after them. Events that are
# not wanted still come back as a bare `seq`, or they would look like gaps. A failed guard is
# reported as a lone row with a negative `seq`.
_PAGE = f"""
WITH guard AS MATERIALIZED (
    SELECT {LEASE_HOLDS} AND NOT EXISTS (
        SELECT FROM unnest(%(xids)s::xid8[]) awaited
        WHERE pg_visible_in_snapshot(awaited, pg_current_snapshot())) AS holds
)
SELECT e.seq, e.lane, {", ".join(f"CASE WHEN wanted THEN {f} END" for f in EVENT_FIELDS)},
       CASE WHEN e.deliver_at > now() THEN date_part('epoch', e.deliver_at) END,
       %(replay)s::bigint
FROM (
    SELECT *, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before
    FROM (
        SELECT e.*, CASE WHEN wanted THEN {EVENT_SIZE} ELSE 0 END AS size
        FROM unnest(%(ranges)s::int8multirange) unread
        CROSS JOIN LATERAL (
            SELECT *, (%(lanes)s::bigint >> lane) & 1 = 1 AND (<routed>) AS wanted
            FROM {{schema}}.event
            WHERE seq >= lower(unread) AND seq < upper(unread)
            ORDER BY seq LIMIT %(events)s::bigint
        ) e
        WHERE (SELECT holds FROM guard)
        LIMIT %(events)s::bigint
    ) e
) e
WHERE bytes_before < %(bytes)s::bigint
UNION ALL
SELECT -1{", NULL" * (len(Message._fields) - 1)} FROM guard WHERE NOT holds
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
        self._query = _PAGE.replace("<routed>", selection.condition)
        self._params = selection.params | {"token": token, "replay": selection.replay}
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
            "xids": "{" + ",".join(map(str, awaited_xids)) + "}",
        }
        rows: list[Message] = await self._db.fetch(
            self._query, params, rows=_message_row, prepare=True
        )
        if rows and rows[0].seq < 0:
            return None
        messages = list(filter(attrgetter("topic"), rows))
        # Headers are counted in characters here and in bytes there, so leave room for UTF-8.
        cut_by_size = size_of(messages) * 4 >= room.bytes
        self._fitted = len(rows) if cut_by_size else min(self._fitted * 2, END)
        end = rows[-1].seq + 1 if cut_by_size or len(rows) == limit else END
        return Page(messages, Ranges.of(list(map(seq_of, rows))), end)
