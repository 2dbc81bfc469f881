"""Which events a replay takes to a destination. The SQL passes over the log once, without the
probes that the `event_state` view makes for each event."""

from datetime import datetime

from outbox.errors import ConfigError
from outbox.relay import coverage
from outbox.relay.admin.filters import Filter
from outbox.relay.admin.repairs import names_events
from outbox.relay.admin.selection import Sql, event_conditions
from outbox.relay.admin.store import RecordedDestination

__all__ = ["replay_candidates"]

_REPLAYABLE = ("sent", "discarded", "unrouted")

_CANDIDATES = """
WITH covered AS MATERIALIZED (
    SELECT array_agg(coalesce(seqs, int8multirange()) ORDER BY lane) AS by_lane
    FROM generate_series(0, 31) lane LEFT JOIN ({by_lane}) dealt_with USING (lane)
), routes AS MATERIALIZED (
    SELECT route, destination = %(destination)s AS own FROM {{schema}}.route
), live AS MATERIALIZED (
    SELECT coalesce(array_agg(like_pattern), ARRAY[]::text[]) AS patterns,
           range_intersect_agg(seqs) AS shared_seqs
    FROM {{schema}}.route WHERE destination = %(destination)s AND ended_at IS NULL
), judged AS NOT MATERIALIZED (
    SELECT e.seq, CASE
        WHEN NOT {on_route} AND (NOT %(off_route)s OR {taken}) THEN NULL
        WHEN v.state IN ('sent', 'discarded') THEN v.state
        WHEN v.state IS NOT NULL THEN 'unsent'
        -- The first test settles most events, and costs much less than the second.
        WHEN {on_route} AND e.seq <@ (SELECT shared_seqs FROM live)
             OR EXISTS (SELECT FROM routes WHERE own AND {takes}) THEN CASE
            WHEN e.seq <@ (SELECT by_lane FROM covered)[e.lane + 1] AND e.created_at <= (
                SELECT max(at) FROM {{schema}}.receipt WHERE destination = %(destination)s)
            THEN 'sent' ELSE 'unsent' END
        WHEN e.deliver_at > now() THEN 'unsent'
        -- History that went elsewhere.
        WHEN {taken} OR EXISTS (SELECT FROM {{schema}}.delivery other
                                WHERE other.seq = e.seq AND other.replay = 0 OFFSET 0) THEN 'sent'
        WHEN (SELECT dismissed_at FROM {{schema}}.unrouted WHERE seq = e.seq) IS NULL
            THEN 'unrouted'
        ELSE 'discarded' END AS state
    FROM {{schema}}.{table} e
    -- OFFSET 0 forces a probe: on stale statistics a join can scan `delivery` for each event.
    LEFT JOIN LATERAL (
        SELECT state FROM {{schema}}.delivery
        WHERE seq = e.seq AND destination = %(destination)s AND replay = 0 OFFSET 0) v ON true
    WHERE e.created_at <= %(as_of)s AND {condition} OFFSET 0
)
SELECT seq, state FROM judged WHERE state = ANY (%(states)s) OR state = 'unsent'
"""
_TAKES = "{schema}.takes(route, e.seq, e.lane, e.topic, e.created_at)"


def replay_candidates(where: Filter, destination: RecordedDestination, as_of: datetime) -> Sql:
    """A query for (seq, state). Events in the state 'unsent' match, but must be left out: their
    first delivery is still to come."""
    for state in where.states:
        if state not in _REPLAYABLE:
            raise ConfigError(
                f"What is {state} has not had its first delivery, so it cannot be replayed. "
                "Use `outbox retry` for dead deliveries, and `outbox resolve` for those in doubt."
            )
    if "unrouted" in where.states and not where.destinations:
        raise ConfigError("No route takes unrouted events. Say where to, with --destination NAME.")
    # Someone chose to discard these, so only a choice as deliberate brings them back.
    states = list(where.states or (_REPLAYABLE if where.ids else ("sent", "unrouted")))
    condition, parameters = event_conditions(where)
    text = _CANDIDATES.format(
        by_lane=coverage.by_lane(coverage.OWN_RECEIPTS),
        takes=_TAKES,
        on_route="e.topic LIKE ANY ((SELECT patterns FROM live)::text[])",
        taken=f"EXISTS (SELECT FROM routes WHERE {_TAKES})",
        table="unrouted_event" if states == ["unrouted"] else "event",
        condition=condition,
    )
    off_route = bool(where.destinations) and names_events(where)
    scope = {"destination": destination.id, "as_of": as_of, "off_route": off_route}
    return Sql(text, parameters | scope | {"states": states})
