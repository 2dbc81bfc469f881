"""How far behind each destination is, and why."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from outbox.relay.admin.backlog import ALL_SEQS, unread
from outbox.relay.admin.store import RecordedDestination, Store

__all__ = ["LIVE_LEASE", "DestinationStatus", "Status", "StatusReader"]

LIVE_LEASE = "expires_at > now() AND server_started_at = pg_postmaster_start_time()"
_OVERVIEW = f"""
SELECT now() AS at,
       (SELECT count(*) FROM {{schema}}.unrouted_event WHERE noted OR %(exact)s) AS unrouted,
       ARRAY(SELECT DISTINCT relay FROM {{schema}}.lease WHERE {LIVE_LEASE} ORDER BY 1) AS relays
"""

# One statement, so that an event moving from the log to `delivery` is counted once.
_DESTINATION = f"""
SELECT unread.pending + queued.pending AS pending, queued.retrying, queued.waiting,
       unread.scheduled + queued.scheduled AS scheduled, queued.dead, queued.in_doubt,
       extract(epoch FROM clock_timestamp() - least(unread.oldest, (
           SELECT min(greatest(e.created_at, e.deliver_at))
           FROM unnest(ARRAY['pending', 'sending', 'retrying', 'waiting']) wanted
           CROSS JOIN LATERAL (
               SELECT seq FROM {{schema}}.delivery
               WHERE destination = %(id)s AND state = wanted AND replay = 0
                 AND state NOT IN ('sent', 'discarded')
               ORDER BY state, seq LIMIT 100
           ) head
           CROSS JOIN LATERAL (SELECT * FROM {{schema}}.event WHERE seq = head.seq OFFSET 0) e
       ), (
           SELECT min((SELECT min(due_at) FROM {{schema}}.delivery
                       WHERE destination = %(id)s AND lane = number AND due_at <= now()))
           FROM generate_series(0, 31) number
       )))::float AS oldest_pending_seconds,
       (SELECT coalesce(sum(upper(span) - lower(span)), 0)::bigint
        FROM {{schema}}.replay r JOIN {{schema}}.replay_part p ON p.replay = r.id,
             unnest(p.seqs) span
        WHERE r.destination = %(id)s) AS replaying,
       (SELECT coalesce(sum(sent), 0)::float / extract(epoch FROM %(window)s)::float
        FROM {{schema}}.receipt
        WHERE destination = %(id)s AND acknowledged_at > now() - %(window)s) AS sent_per_second,
       (SELECT max(acknowledged_at) FROM {{schema}}.receipt
        WHERE destination = %(id)s) AS last_sent_at,
       leases.*
FROM (
    SELECT round(pending * scale)::bigint AS pending, round(scheduled * scale)::bigint AS scheduled,
           oldest
    FROM (
        SELECT count(*) FILTER (WHERE NOT later) AS pending,
               count(*) FILTER (WHERE later) AS scheduled,
               min(greatest(created_at, deliver_at)) FILTER (WHERE NOT later) AS oldest,
               -- The rest of the log is taken to be like the part that was counted.
               CASE WHEN count(*) = %(exact_up_to)s
                    THEN ((SELECT max(seq) FROM {{schema}}.event) - min(seq) + 1)::float
                         / (max(seq) - min(seq) + 1)
                    ELSE 1 END AS scale
        FROM (SELECT *, coalesce(deliver_at > now(), false) AS later
              FROM ({unread("%(id)s")}) e LIMIT %(exact_up_to)s) e
    ) counted
) unread, (
    SELECT count(*) FILTER (WHERE state IN ('pending', 'sending')) AS pending,
           count(*) FILTER (WHERE state = 'retrying') AS retrying,
           count(*) FILTER (WHERE state = 'waiting') AS waiting,
           count(*) FILTER (WHERE state = 'scheduled') AS scheduled,
           count(*) FILTER (WHERE state = 'dead') AS dead,
           count(*) FILTER (WHERE state = 'in_doubt') AS in_doubt
    FROM {{schema}}.delivery WHERE destination = %(id)s AND state NOT IN ('sent', 'discarded')
) queued, (
    SELECT coalesce(array_agg(DISTINCT relay), ARRAY[]::text[]) AS relays,
           min(failing_since) AS failing_since,
           (array_agg(problem ORDER BY failing_since) FILTER (WHERE problem IS NOT NULL))[1]
               AS problem
    FROM {{schema}}.lease WHERE destination = %(id)s AND {LIVE_LEASE}
) leases
"""


@dataclass(frozen=True)
class DestinationStatus:
    """The counts include a replay's events once they have failed or wait behind their key."""

    type: str
    pending: int
    retrying: int
    waiting: int
    scheduled: int
    dead: int
    in_doubt: int
    replaying: int
    """Events that replays have yet to read."""
    oldest_pending_seconds: float | None
    """How long the oldest pending, retrying or waiting event has been due."""
    sent_per_second: float
    last_sent_at: datetime | None
    paused: bool
    paused_at: datetime | None
    paused_reason: str | None
    failing_since: datetime | None
    problem: str | None
    needs_recovery: bool
    relays: list[str]


@dataclass(frozen=True)
class Status:
    at: datetime
    unrouted: int
    relays: list[str]
    destinations: dict[str, DestinationStatus]


class StatusReader(Store):
    def status(
        self, *, rate_window: timedelta = timedelta(minutes=1), exact_up_to: int | None = None
    ) -> Status:
        """Counts what is unfinished. The cost follows the backlog, not the retained log.

        With `exact_up_to`, a destination's unread events beyond that many are estimated. Behind
        such a backlog, unrouted events count only once the survey has reached them.
        """
        with self.transaction():
            destinations = {
                destination.name: self._destination_status(destination, rate_window, exact_up_to)
                for destination in self.destinations()
            }
            longest = max((d.pending + d.scheduled for d in destinations.values()), default=0)
            exact = exact_up_to is None or longest < exact_up_to
            overview = self.execute(_OVERVIEW, {"exact": exact}).fetchall()[0]
        return Status(**overview._asdict(), destinations=destinations)

    def _destination_status(
        self, destination: RecordedDestination, rate_window: timedelta, exact_up_to: int | None
    ) -> DestinationStatus:
        parameters = {"id": destination.id, "window": rate_window, "exact_up_to": exact_up_to}
        return DestinationStatus(
            **self.execute(_DESTINATION, parameters | ALL_SEQS).fetchall()[0]._asdict(),
            type=destination.type,
            paused=destination.paused_at is not None,
            paused_at=destination.paused_at,
            paused_reason=destination.paused_reason,
            needs_recovery=destination.needs_recovery,
        )
