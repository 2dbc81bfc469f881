"""Finding events, and telling one event's story."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from outbox.errors import OutboxError
from outbox.relay.admin.filters import Filter, State, parse_id
from outbox.relay.admin.selection import candidates, state_conditions
from outbox.relay.admin.store import Store

__all__ = ["Attempt", "Blocker", "Delivery", "EventReader", "EventState", "Story"]

_PAGE = 500

# The view knows only each event's first delivery. A replay's rows are added to it here.
_STATES = """
SELECT seq, id, topic, key, type, created_at, destination_id, destination, 0 AS replay, state,
       sent_at, coalesce(due_at, CASE WHEN state = 'scheduled' THEN deliver_at END) AS due_at,
       coalesce(attempts, 0) AS attempts, error, response_status, response_body
FROM {schema}.event_state WHERE seq = wanted.seq
UNION ALL
SELECT e.seq, e.id, e.topic, e.key, e.type, e.created_at, d.id, d.name, v.replay,
       CASE v.state WHEN 'sending' THEN 'pending' ELSE v.state END,
       CASE v.state WHEN 'sent' THEN v.updated_at END, v.due_at,
       v.attempts, v.error, v.response_status, v.response_body
FROM {schema}.delivery v
JOIN {schema}.event e ON e.seq = v.seq
JOIN {schema}.destination d ON d.id = v.destination
WHERE v.seq = wanted.seq AND v.replay <> 0
OFFSET 0
"""
_LIST = """
SELECT e.id, e.seq, e.topic, e.key, e.type, e.created_at, e.destination, e.replay, e.state,
       e.sent_at, e.due_at, e.attempts, e.error
FROM unnest(%(seqs)s::bigint[]) WITH ORDINALITY wanted (seq, place)
CROSS JOIN LATERAL ({states}) e
WHERE {condition} ORDER BY place, e.destination, e.replay
"""
_EVENT = """
SELECT id, seq, topic, key, type, created_at, deliver_at, coalesce(headers, '{{}}') AS headers,
       content_type, dataschema, traceparent, payload
FROM {schema}.event WHERE id = %(id)s
"""
_DELIVERIES = f"""
SELECT e.destination_id, e.destination, e.replay, e.state, e.sent_at, e.due_at, e.error,
       e.response_status, e.response_body
FROM (SELECT %(seq)s::bigint AS seq) wanted CROSS JOIN LATERAL ({_STATES}) e
UNION ALL
SELECT d.id, d.name, r.id, 'pending', NULL, NULL, NULL, NULL, NULL
FROM {{schema}}.replay_part p
JOIN {{schema}}.replay r ON r.id = p.replay
JOIN {{schema}}.destination d ON d.id = r.destination
WHERE p.seqs @> %(seq)s::bigint
ORDER BY destination, replay
"""
_ATTEMPTS = """
SELECT at, outcome, reason, response_status, response_body FROM {schema}.attempt
WHERE seq = %(seq)s AND destination = %(destination)s AND replay = %(replay)s ORDER BY at
"""
_HEAD_OF_QUEUE = """
SELECT e.id, CASE head.state WHEN 'sending' THEN 'pending' ELSE head.state END AS state, head.error
FROM (
    SELECT seq, replay, state, error FROM {schema}.delivery
    WHERE destination = %(destination)s AND key = %(key)s AND topic = %(topic)s
      AND position IS NOT NULL
    ORDER BY position LIMIT 1
) head
JOIN {schema}.event e ON e.seq = head.seq
WHERE (head.seq, head.replay) <> (%(seq)s, %(replay)s)
"""


@dataclass(frozen=True)
class EventState:
    """One event at one destination. An event that nobody took has no destination."""

    id: UUID
    seq: int
    topic: str
    key: str | None
    type: str | None
    created_at: datetime
    destination: str | None
    replay: int
    """The number of the replay that is sending it again, or 0."""
    state: State
    sent_at: datetime | None
    due_at: datetime | None
    attempts: int
    error: str | None


@dataclass(frozen=True)
class Attempt:
    at: datetime
    outcome: str
    reason: str | None
    response_status: int | None
    response_body: bytes | None


@dataclass(frozen=True)
class Blocker:
    """The event at the head of a key's queue."""

    id: UUID
    state: State
    error: str | None


@dataclass(frozen=True)
class Delivery:
    destination: str | None
    replay: int
    state: State
    sent_at: datetime | None
    due_at: datetime | None
    error: str | None
    response_status: int | None
    response_body: bytes | None
    attempts: list[Attempt]
    waits_behind: Blocker | None


@dataclass(frozen=True)
class Story:
    id: UUID
    seq: int
    topic: str
    key: str | None
    type: str | None
    created_at: datetime
    deliver_at: datetime | None
    headers: dict[str, str]
    content_type: str | None
    dataschema: str | None
    traceparent: str | None
    payload: bytes | None
    deliveries: list[Delivery]


class EventReader(Store):
    def events(
        self, where: Filter | None = None, *, newest_first: bool = False
    ) -> Iterator[EventState]:
        """Streams what matches, a page at a time, holding no transaction open in between."""
        where = where or Filter()
        condition, parameters = state_conditions(self, where)
        query = _LIST.format(states=_STATES, condition=condition)
        for seqs in candidates(self, where, newest_first=newest_first):
            for start in range(0, len(seqs), _PAGE):
                page = {"seqs": seqs[start : start + _PAGE]}
                yield from self.fetch(EventState, query, parameters | page)

    def show(self, event_id: UUID | str) -> Story:
        """The event, and what has become of it at each destination."""
        event_id = parse_id(event_id)
        with self.transaction():
            event = self.execute(_EVENT, {"id": event_id}).fetchone()
            if event is None:
                raise OutboxError(
                    f"There is no event {event_id}. Its transaction is still open or was rolled "
                    "back, retention has deleted it, or the id comes from a replay with --new-ids."
                )
            deliveries = []
            for row in self.execute(_DELIVERIES, {"seq": event.seq}):
                known = row._asdict()
                this = {"destination": known.pop("destination_id"), "replay": row.replay}
                this |= {"seq": event.seq, "key": event.key, "topic": event.topic}
                queued = row.state in ("pending", "waiting")
                heads = self.fetch(Blocker, _HEAD_OF_QUEUE, this) if queued else []
                attempts = self.fetch(Attempt, _ATTEMPTS, this)
                deliveries.append(
                    Delivery(**known, attempts=attempts, waits_behind=next(iter(heads), None))
                )
        return Story(**event._asdict(), deliveries=deliveries)
