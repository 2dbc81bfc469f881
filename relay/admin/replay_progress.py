"""Watching and cancelling replays. Relays do the sending, so no client has to stay."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from outbox.errors import ConfigError
from outbox.relay.admin import deliveries
from outbox.relay.admin.changes import ChangeLog, Tally
from outbox.relay.admin.selection import Sql
from outbox.relay.handover import handed_over

__all__ = ["Replay", "ReplayProgress"]

_POLL_SECONDS = 0.25
_RECENT = 20
_QUEUED = ("waiting", "scheduled", "pending", "retrying", "dead")

_REPLAYS = """
SELECT p.id, d.name AS destination, p.created_at, p.per_second, p.total, q.dropped,
       p.id_namespace IS NOT NULL AS new_ids, unread + moving + waiting AS remaining, failed,
       p.total - unread - moving - waiting - failed - q.dropped AS done,
       CASE WHEN p.cancelled_at IS NOT NULL THEN 'cancelled'
            WHEN unread + moving > 0 OR waiting > 0 AND failed = 0 THEN 'running'
            WHEN failed > 0 THEN 'stuck' ELSE 'finished' END AS state
FROM {schema}.replay p
JOIN {schema}.replay_request q ON q.replay = p.id
JOIN {schema}.destination d ON d.id = p.destination
CROSS JOIN LATERAL (
    SELECT coalesce(sum(upper(span) - lower(span)), 0)::bigint AS unread
    FROM {schema}.replay_part, unnest(seqs) span WHERE replay = p.id) parts
CROSS JOIN LATERAL (
    SELECT count(*) FILTER (WHERE state NOT IN ('waiting', 'dead', 'in_doubt')) AS moving,
           count(*) FILTER (WHERE state = 'waiting') AS waiting,
           count(*) FILTER (WHERE state IN ('dead', 'in_doubt')) AS failed
    FROM {schema}.delivery
    WHERE replay = p.id AND replay <> 0 AND state NOT IN ('sent', 'discarded')) queued
WHERE %(ids)s::bigint[] IS NULL OR p.id = ANY (%(ids)s::bigint[])
ORDER BY p.id DESC
"""
_SEEN = (
    "UPDATE {schema}.replay_request SET awaited = false WHERE replay = ANY (%(ids)s) AND awaited"
)

_CANCEL = """
WITH parts AS (
    DELETE FROM {schema}.replay_part WHERE replay = %(id)s RETURNING seqs
), span AS MATERIALIZED (
    SELECT unnest(seqs) AS seqs FROM parts
), still_unrouted AS (
    UPDATE {schema}.unrouted SET replay = NULL
    WHERE replay = %(id)s AND seq <@ (SELECT range_agg(seqs) FROM span)
), cancelled AS (
    UPDATE {schema}.replay SET cancelled_at = clock_timestamp()
    WHERE id = %(id)s AND cancelled_at IS NULL
), unread AS (
    SELECT coalesce(sum(upper(seqs) - lower(seqs)), 0)::bigint AS count,
           range_merge(range_agg(seqs)) AS span FROM span
)
UPDATE {schema}.replay_request
SET awaited = false, dropped = dropped + unread.count, dropped_span = coalesce(span, dropped_span)
FROM unread WHERE replay = %(id)s RETURNING unread.count
"""
_DESTINATION = "SELECT destination FROM {schema}.replay WHERE id = %(id)s"
_DROPPED = "UPDATE {schema}.replay_request SET dropped = dropped + %(count)s WHERE replay = %(id)s"


@dataclass(frozen=True)
class Replay:
    id: int
    destination: str
    state: Literal["running", "finished", "stuck", "cancelled"]
    """It is stuck when nothing more can go until its failed deliveries are dealt with."""
    total: int
    done: int
    """Acknowledged, or discarded by an operator."""
    remaining: int
    failed: int
    """Dead or in doubt."""
    dropped: int
    """By cancelling."""
    new_ids: bool
    per_second: float | None
    created_at: datetime


class ReplayProgress(ChangeLog):
    def replays(self, ids: Sequence[int] | None = None) -> list[Replay]:
        """Those with these numbers, or else every unfinished one and the latest. Newest first."""
        if ids is None:
            found = self.fetch(Replay, _REPLAYS, {"ids": None})
            return found[:_RECENT] + [r for r in found[_RECENT:] if r.remaining or r.failed]
        found = self.fetch(Replay, _REPLAYS, {"ids": list(ids)})
        for missing in set(ids) - {replay.id for replay in found}:
            raise ConfigError(f"There is no replay {missing}. See `outbox replay --list`.")
        return found

    def follow_replays(self, ids: Sequence[int]) -> Iterator[list[Replay]]:
        """Yields their progress a few times a second, until none is running."""
        found = self.replays(ids)
        while any(replay.state == "running" for replay in found):
            yield found
            time.sleep(_POLL_SECONDS)
            found = self.replays(ids)
        self.execute(_SEEN, {"ids": list(ids)})
        yield found

    def cancel_replay(self, replay_id: int) -> int:
        """Returns how many events it dropped, once no relay is sending any of them."""
        [replay] = self.replays([replay_id])
        if not (replay.remaining or replay.failed):
            return 0
        this = {"id": replay_id}
        tally = Tally(self, "cancel replay", replay=replay_id, destination=replay.destination)
        destination = self.scalar(_DESTINATION, this)
        with handed_over(self.connection, self.schema, [destination]):
            tally.add(unread := self.scalar(_CANCEL, this))
            for state in _QUEUED:
                deliveries.apply(
                    self,
                    tally,
                    deliveries.DISCARD,
                    destination=destination,
                    state=state,
                    condition=Sql("v.replay = %(id)s", this),
                    as_of=self.now(),
                )
            self.execute(_DROPPED, this | {"count": tally.total - unread})
        return tally.total
