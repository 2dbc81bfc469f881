"""Starting a replay. One transaction records all of it, so an interruption leaves all or none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import uuid4

from psycopg import Rollback
from psycopg.types.json import Jsonb

from outbox.errors import ConfigError, OutboxError
from outbox.relay.admin.changes import Tally
from outbox.relay.admin.filters import Filter
from outbox.relay.admin.repairs import SAMPLE_SIZE, Sample
from outbox.relay.admin.replay_progress import Replay, ReplayProgress
from outbox.relay.admin.replay_selection import replay_candidates
from outbox.relay.admin.store import RecordedDestination
from outbox.relay.retention import locks

__all__ = ["ReplayPlan", "ReplayTarget", "Replays"]

PART_EVENTS = 4_000

_PREVIEW = """
WITH found AS MATERIALIZED ({candidates})
SELECT count, unsent, id, topic, key, created_at, state
FROM (SELECT count(*) FILTER (WHERE state <> 'unsent') AS count,
             count(*) FILTER (WHERE state = 'unsent') AS unsent FROM found) totals
LEFT JOIN (
    (SELECT * FROM found WHERE state <> 'unsent' ORDER BY seq LIMIT %(sample)s) first
    JOIN {{schema}}.event USING (seq)) ON true
ORDER BY seq
"""

_CREATE = """
INSERT INTO {schema}.replay (destination, id_namespace, per_second)
VALUES (%(destination)s, %(id_namespace)s, %(per_second)s) RETURNING id
"""
_FILL = """
WITH part AS MATERIALIZED (
    SELECT part, count(*) AS size, range_agg(int8range(seq, seq + 1)) AS seqs,
           array_agg(seq) FILTER (WHERE state = 'unrouted') AS unrouted
    FROM (SELECT *, (row_number() OVER (ORDER BY seq) - 1) / %(part_events)s AS part
          FROM ({candidates}) candidate WHERE state <> 'unsent') numbered
    GROUP BY part
), stored AS (
    INSERT INTO {{schema}}.replay_part (replay, part, seqs) SELECT %(replay)s, part, seqs FROM part
), marked AS (
    INSERT INTO {{schema}}.unrouted (seq, replay) SELECT unnest(unrouted), %(replay)s FROM part
    ON CONFLICT (seq) DO UPDATE SET replay = excluded.replay
)
UPDATE {{schema}}.replay SET total = (SELECT coalesce(sum(size), 0) FROM part)
WHERE id = %(replay)s RETURNING total
"""
_OVERLAP = """
WITH part AS MATERIALIZED (
    SELECT replay, seqs, range_merge(seqs) AS span FROM {schema}.replay_part
    WHERE replay IN (SELECT id FROM {schema}.replay WHERE destination = %(destination)s)
    UNION ALL
    SELECT replay, range_agg(int8range(seq, seq + 1)), int8range(min(seq), max(seq) + 1)
    FROM {schema}.delivery
    WHERE replay <> 0 AND state NOT IN ('sent', 'discarded') AND state NOT IN ('dead', 'in_doubt')
      AND destination = %(destination)s
    GROUP BY replay
)
SELECT old.replay FROM part new JOIN part old ON old.replay <> new.replay
WHERE new.replay = %(replay)s AND CASE WHEN old.span && new.span THEN old.seqs && new.seqs END
LIMIT 1
"""
_REQUEST = """
INSERT INTO {schema}.replay_request (replay, change, request, awaited)
VALUES (%(replay)s, %(change)s, %(request)s, %(awaited)s)
"""
_LAST_TIME = """
SELECT q.replay, q.awaited AND p.created_at > now() - interval '1 day' AS awaited
FROM {schema}.replay_request q JOIN {schema}.replay p ON p.id = q.replay
WHERE q.change = (SELECT max(change) FROM {schema}.replay_request WHERE request = %(request)s)
"""
_SET_RATE = """
UPDATE {schema}.replay SET per_second = %(per_second)s
WHERE id = ANY (%(ids)s) AND per_second IS DISTINCT FROM %(per_second)s
"""


@dataclass(frozen=True)
class ReplayTarget:
    destination: str
    count: int
    unsent: int
    """Matching events that are left out, because their first delivery is still to come."""
    has_effects: bool


@dataclass(frozen=True)
class ReplayPlan:
    as_of: datetime
    """Pass this on, to leave out what is written after the plan was made."""
    count: int
    targets: list[ReplayTarget]
    sample: list[Sample]

    def check_effects(self) -> None:
        for target in self.targets:
            if target.count and target.has_effects:
                raise _would_repeat_effects(target.destination)


class Replays(ReplayProgress):
    def plan_replay(self, where: Filter) -> ReplayPlan:
        """What `replay` would send."""
        as_of = self.now()
        targets, sample = [], []
        for destination in self._targets(where):
            candidates, parameters = replay_candidates(where, destination, as_of)
            rows = self.execute(
                _PREVIEW.format(candidates=candidates), parameters | {"sample": SAMPLE_SIZE}
            ).fetchall()
            name, count, unsent = destination.name, rows[0].count, rows[0].unsent
            targets.append(ReplayTarget(name, count, unsent, destination.has_effects))
            sample += [
                Sample(r.id, r.topic, r.key, r.created_at, name, r.state) for r in rows if count
            ]
        return ReplayPlan(as_of, sum(t.count for t in targets), targets, sample[:SAMPLE_SIZE])

    def replay(
        self,
        where: Filter,
        *,
        new_ids: bool = False,
        per_second: float | None = None,
        allow_effects: bool = False,
        as_of: datetime | None = None,
        will_follow: bool = False,
    ) -> list[Replay]:
        """Has relays send the events again, and returns at once: a replay for each destination.

        If `earlier_replays` finds any, they are returned instead, at the new rate if one is given.
        Say `will_follow` before `follow_replays`, to be sure of that even if they finish unseen.
        """
        _check_rate(per_second)
        as_of = as_of or self.now()
        with self.transaction():
            locks.hold(self)
            if ids := [replay.id for replay in self.earlier_replays(where, new_ids=new_ids)]:
                return self.pace_replays(ids, per_second) if per_second else self.replays(ids)
            options = {"new_ids": new_ids or None, "allow_effects": allow_effects or None}
            tally = Tally(self, "replay", filter=where.as_json(), per_second=per_second, **options)
            request = {"request": _request(where, new_ids), "awaited": will_follow}
            # One namespace, so that an event has the same new id at every destination.
            settings = {"id_namespace": uuid4() if new_ids else None, "per_second": per_second}
            for destination in self._targets(where):
                with self.connection.transaction():
                    replay, count = self._create(where, destination, as_of, settings)
                    if not count:
                        raise Rollback
                    if destination.has_effects and not allow_effects:
                        raise _would_repeat_effects(destination.name)
                    tally.add(count)
                    self.execute(_REQUEST, request | {"replay": replay, "change": tally.id})
                    ids.append(replay)
            return self.replays(ids)

    def pace_replays(self, ids: Sequence[int], per_second: float) -> list[Replay]:
        """Gives running replays another rate."""
        _check_rate(per_second)
        rate = {"ids": list(ids), "per_second": per_second}
        with self.transaction():
            if count := self.execute(_SET_RATE, rate).rowcount:
                Tally(self, "change replay rate", **rate).add(count)
        return self.replays(ids)

    def earlier_replays(self, where: Filter, *, new_ids: bool = False) -> list[Replay]:
        """The replays that this same request made, if they are running or ended unseen."""
        rows = self.execute(_LAST_TIME, {"request": _request(where, new_ids)}).fetchall()
        found = self.replays([row.replay for row in rows])
        running = any(replay.state == "running" for replay in found)
        return found if running or any(row.awaited for row in rows) else []

    def _targets(self, where: Filter) -> list[RecordedDestination]:
        chosen = self.chosen_destinations(where)
        for destination in chosen:
            if destination.needs_recovery:
                raise OutboxError(
                    f"What {destination.name} was sent is unsure, because the sequence was "
                    "rewound. Start a relay, which recovers it, and then replay."
                )
        return chosen

    def _create(
        self,
        where: Filter,
        destination: RecordedDestination,
        as_of: datetime,
        settings: Mapping[str, Any],
    ) -> tuple[int, int]:
        candidates, parameters = replay_candidates(where, destination, as_of)
        replay = self.scalar(_CREATE, {"destination": destination.id, **settings})
        parameters |= {"replay": replay, "part_events": PART_EVENTS}
        count = self.scalar(_FILL.format(candidates=candidates), parameters)
        if other := self.scalar(_OVERLAP, parameters):
            raise OutboxError(
                f"Replay {other} is still taking some of these events to {destination.name}. "
                f"Wait for it with `outbox replay --follow {other}`, "
                f"or stop it with `outbox replay --cancel {other}`."
            )
        return replay, count


def _check_rate(per_second: float | None) -> None:
    if per_second is not None and not per_second > 0:
        raise ConfigError("A replay's rate must be above zero. To stop one, cancel it.")


def _request(where: Filter, new_ids: bool) -> Jsonb:
    return Jsonb({"filter": where.as_json(), "new_ids": new_ids})


def _would_repeat_effects(name: str) -> ConfigError:
    return ConfigError(
        f"Replaying to {name} can repeat a real effect, such as a charge. Pass --allow-effects "
        "to do so, or choose other destinations with --destination."
    )
