"""Retrying, discarding and resolving what relays cannot settle by themselves."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from typing import Literal
from uuid import UUID

from outbox.errors import ConfigError
from outbox.relay.admin import deliveries
from outbox.relay.admin.changes import ChangeLog, Tally
from outbox.relay.admin.filters import Filter, State
from outbox.relay.admin.selection import event_conditions
from outbox.relay.admin.store import RecordedDestination
from outbox.relay.handover import handed_over
from outbox.relay.retention import locks

__all__ = ["SAMPLE_SIZE", "Repair", "RepairPlan", "Repairs", "Sample", "names_events"]

Repair = Literal["retry", "discard", "resolve"]
SAMPLE_SIZE = 5

# A queue is discarded from its tail, so that no row is promoted out of the selection.
_STATES: dict[Repair, Sequence[State]] = {
    "retry": ("retrying", "dead"),
    "discard": ("waiting", "scheduled", "retrying", "dead", "in_doubt", "unrouted"),
    "resolve": ("in_doubt",),
}
_USUAL: dict[Repair, State] = {"retry": "dead", "discard": "dead", "resolve": "in_doubt"}
_INSTEAD = {
    "dead": " Use `outbox retry` or `outbox discard`.",
    "in_doubt": " Use `outbox resolve`.",
    "sent": " To send it again, use `outbox replay`.",
    "discarded": " To send it after all, use `outbox replay`.",
    "unrouted": " Add a route for its topic, or use `outbox replay --destination NAME`.",
}
_IN_RELAYS_HANDS = {"waiting", "scheduled", "retrying"}

_UNROUTED = "FROM {{schema}}.unrouted_event e WHERE e.created_at <= %(as_of)s AND {condition}"
_PREVIEW = """
WITH found AS MATERIALIZED (SELECT e.seq {source})
SELECT (SELECT count(*) FROM found) AS count, id, topic, key, created_at
FROM (SELECT seq FROM found ORDER BY seq LIMIT %(sample)s) first
JOIN {{schema}}.event USING (seq) ORDER BY seq
"""
_UNROUTED_BATCHES = f"""
SELECT range_agg(int8range(seq, seq + 1))::text AS seqs
FROM (SELECT e.seq, (row_number() OVER (ORDER BY e.seq) - 1) / %(limit)s AS batch {_UNROUTED}) found
GROUP BY batch ORDER BY batch
"""
# A route may have taken some since they were found.
_DISMISS = """
INSERT INTO {schema}.unrouted AS u (seq, dismissed_at)
SELECT e.seq, now() FROM unnest(%(seqs)s::int8multirange) span
CROSS JOIN LATERAL (
    SELECT seq, lane, topic, created_at FROM {schema}.event
    WHERE seq >= lower(span) AND seq < upper(span) OFFSET 0) e
WHERE NOT EXISTS (SELECT FROM {schema}.route r
                  WHERE {schema}.takes(r, e.seq, e.lane, e.topic, e.created_at))
  AND NOT EXISTS (SELECT FROM {schema}.delivery v WHERE v.seq = e.seq AND v.replay = 0 OFFSET 0)
ON CONFLICT (seq) DO UPDATE SET dismissed_at = now() WHERE u.dismissed_at IS NULL
"""


@dataclass(frozen=True)
class Sample:
    id: UUID
    topic: str
    key: str | None
    created_at: datetime
    destination: str | None
    state: State


@dataclass
class RepairPlan:
    as_of: datetime
    """Pass this on, to leave alone whatever fails after the plan was made."""
    count: int = 0
    by_state: dict[State, int] = field(default_factory=dict)
    sample: list[Sample] = field(default_factory=list)


def names_events(where: Filter) -> bool:
    """Unrouted events are never swept up by a filter that does not ask for them."""
    return "unrouted" in where.states or bool(where.ids or where.topics)


class Repairs(ChangeLog):
    def plan_repair(self, repair: Repair, where: Filter) -> RepairPlan:
        """What `retry`, `discard` or `resolve` would change."""
        plan = RepairPlan(self.now())
        condition, parameters = event_conditions(where)
        for destination, state in self._scopes(repair, where):
            source = deliveries.MATCHING if destination else _UNROUTED
            scope = {"destination": destination and destination.id, "state": state}
            rows = self.execute(
                _PREVIEW.format(source=source.format(condition=condition)),
                parameters | scope | {"as_of": plan.as_of, "sample": SAMPLE_SIZE},
            ).fetchall()
            if rows:
                plan.count += rows[0].count
                plan.by_state[state] = plan.by_state.get(state, 0) + rows[0].count
            name = destination.name if destination else None
            plan.sample += [Sample(r.id, r.topic, r.key, r.created_at, name, state) for r in rows]
        del plan.sample[SAMPLE_SIZE:]
        return plan

    def retry(self, where: Filter, *, as_of: datetime | None = None) -> int:
        """Gives dead deliveries fresh attempts, or ends the wait of retrying ones if asked to."""
        tally = Tally(self, "retry", filter=where.as_json())
        return self._repair("retry", where, deliveries.RETRY, tally, as_of)

    def discard(self, where: Filter, *, as_of: datetime | None = None) -> int:
        """Gives up on dead deliveries, or on those in the filter's states. Returns how many."""
        tally = Tally(self, "discard", filter=where.as_json())
        return self._repair("discard", where, deliveries.DISCARD, tally, as_of)

    def resolve(self, where: Filter, *, happened: bool, as_of: datetime | None = None) -> int:
        """Marks calls in doubt as sent if they `happened`, and otherwise has them made again."""
        tally = Tally(self, "resolve", filter=where.as_json(), happened=happened)
        verdict = deliveries.HAPPENED if happened else deliveries.SEND_AGAIN
        return self._repair("resolve", where, verdict, tally, as_of)

    def _repair(
        self,
        repair: Repair,
        where: Filter,
        verdict: deliveries.Verdict,
        tally: Tally,
        as_of: datetime | None,
    ) -> int:
        as_of = as_of or self.now()
        condition = event_conditions(where)
        for destination, scopes in groupby(self._scopes(repair, where), key=itemgetter(0)):
            if destination is None:
                self._dismiss_unrouted(where, tally, as_of)
                continue
            states = [state for _, state in scopes]
            guard: AbstractContextManager[None] = nullcontext()
            # A relay that has a row in memory would send it after it was discarded.
            if repair == "discard" and (in_hand := [s for s in states if s in _IN_RELAYS_HANDS]):
                narrowed = replace(where, destinations=[destination.name], states=in_hand)
                if self.plan_repair(repair, narrowed).count:
                    guard = handed_over(self.connection, self.schema, [destination.id])
                else:
                    states = [state for state in states if state not in in_hand]
            with guard:
                for state in states:
                    deliveries.apply(
                        self,
                        tally,
                        deliveries.HURRY if (repair, state) == ("retry", "retrying") else verdict,
                        destination=destination.id,
                        state=state,
                        condition=condition,
                        as_of=as_of,
                    )
        return tally.total

    def _scopes(
        self, repair: Repair, where: Filter
    ) -> list[tuple[RecordedDestination | None, State]]:
        allowed = _STATES[repair]
        for state in where.states:
            if state not in allowed:
                raise ConfigError(
                    f"`outbox {repair}` does not take what is {state}, only "
                    f"{', '.join(allowed)}.{_INSTEAD.get(state, '')}"
                )
        if "unrouted" in where.states and where.destinations:
            raise ConfigError("Unrouted events have no destination. Leave out --destination.")
        wanted = where.states or [_USUAL[repair]]
        chosen = self.chosen_destinations(where)
        scopes: list[tuple[RecordedDestination | None, State]] = [
            (destination, state)
            for destination in chosen
            for state in allowed
            if state in wanted and state != "unrouted"
        ]
        unrouted = "unrouted" in where.states if where.states else names_events(where)
        if repair == "discard" and unrouted and not where.destinations:
            scopes.append((None, "unrouted"))
        return scopes

    def _dismiss_unrouted(self, where: Filter, tally: Tally, as_of: datetime) -> None:
        condition, parameters = event_conditions(where)
        parameters |= {"as_of": as_of, "limit": deliveries.BATCH}
        for batch in self.execute(_UNROUTED_BATCHES.format(condition=condition), parameters):
            with self.transaction():
                locks.hold(self)
                if count := self.execute(_DISMISS, {"seqs": batch.seqs}).rowcount:
                    tally.add(count)
