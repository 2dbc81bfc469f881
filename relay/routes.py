"""Records routes in the database, so that old and new relays agree during a rolling deploy."""

import logging
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import UUID

from psycopg import Connection

from outbox.database import execute
from outbox.errors import ConfigError
from outbox.relay import coverage
from outbox.relay.handover import fence, handed_over
from outbox.relay.patterns import covering, for_like
from outbox.relay.queues import ENQUEUE
from outbox.relay.ranges import ALL_LANES, END
from outbox.relay.route_plan import (
    Recorded,
    Wanted,
    match,
    refuse_narrowing,
    refuse_unmarked_rename,
)
from outbox.schemas.message import LANES

if TYPE_CHECKING:
    from outbox.relay.config import Config

log = logging.getLogger("outbox.relay")

_RECORDS = """
SELECT id, identity, name, former_names, type, has_effects, ARRAY(
    SELECT pattern FROM {schema}.route WHERE destination = d.id AND ended_at IS NULL ORDER BY id)
FROM {schema}.destination d WHERE forgotten_at IS NULL ORDER BY id
"""
_HISTORY = """
SELECT coalesce(range_agg(covered), int8multirange())::text
FROM {schema}.receipt, unnest(seqs) covered
"""
_CREATE = f"""
WITH created AS (
    INSERT INTO {{schema}}.destination (name, type, has_effects)
    VALUES (%(name)s, %(type)s, %(has_effects)s) RETURNING id
), lanes AS (
    INSERT INTO {{schema}}.lane (destination, lane)
    SELECT id, generate_series(0, {LANES - 1}) FROM created
), history AS (
    INSERT INTO {{schema}}.receipt (destination, lanes, seqs, at)
    SELECT id, {ALL_LANES}, %(history)s::int8multirange, clock_timestamp() FROM created
    WHERE NOT isempty(%(history)s::int8multirange)
)
SELECT id FROM created
"""
_UPDATE = """
UPDATE {schema}.destination SET
    name = %(name)s, type = %(type)s, has_effects = %(has_effects)s,
    former_names = array_remove(array_append(former_names, name), %(name)s::text)
WHERE id = %(destination)s
"""
# Every gap in the history is included, so an event that commits late is not left unrouted.
_ADD_ROUTE = f"""
INSERT INTO {{schema}}.route (destination, pattern, seqs)
VALUES (%(destination)s, %(pattern)s,
        int8multirange(int8range(0, {END})) - %(history)s::int8multirange)
"""
_COPY_ROUTE = """
INSERT INTO {schema}.route (destination, pattern, seqs, created_at)
SELECT destination, %(pattern)s, seqs, created_at FROM {schema}.route
WHERE destination = %(destination)s AND pattern = %(wider)s AND ended_at IS NULL
"""
_UNROUTED = """
SELECT range_agg(int8range(seq, seq + 1))::text FROM {schema}.unrouted_event e
WHERE seq <@ %(history)s::int8multirange AND topic LIKE ANY (%(patterns)s)
  -- A replay is already taking these there.
  AND NOT EXISTS (
    SELECT FROM {schema}.unrouted u JOIN {schema}.replay ON replay.id = u.replay
    WHERE u.seq = e.seq AND replay.destination = %(destination)s)
"""
_ADOPTED = """
SELECT e.seq, lane, topic, key, deliver_at, e.seq AS rank
FROM unnest(%(seqs)s::int8multirange) adopted
JOIN {schema}.event e ON e.seq >= lower(adopted) AND e.seq < upper(adopted)
"""
_NO_LONGER_UNROUTED = """
DELETE FROM {schema}.unrouted WHERE seq <@ %(seqs)s::int8multirange AND replay IS NULL
"""

# What the lanes had dealt with stays theirs. What they had not is no longer routed here.
_END_ROUTES = f"""
WITH ended AS (
    DELETE FROM {{schema}}.route
    WHERE destination = %(destination)s AND ended_at IS NULL AND pattern = ANY (%(patterns)s)
    RETURNING pattern, seqs, created_at
)
INSERT INTO {{schema}}.route (destination, pattern, lanes, seqs, created_at, ended_at)
SELECT %(destination)s, pattern, done.lanes, ended.seqs * done.seqs, created_at, clock_timestamp()
FROM ended, ({coverage.by_mask(coverage.OWN_RECEIPTS)}) done
"""
_DISCARD_UNROUTED_DELIVERIES = """
UPDATE {schema}.delivery v
SET state = 'discarded', position = NULL, due_at = NULL, updated_at = now()
WHERE destination = %(destination)s AND state NOT IN ('sent', 'discarded')
  AND (%(whole)s OR topic LIKE ANY (%(like_patterns)s))
  AND NOT EXISTS (
    SELECT FROM {schema}.route r
    WHERE r.destination = v.destination AND r.ended_at IS NULL AND v.topic LIKE r.like_pattern)
"""
_FORGET = "UPDATE {schema}.destination SET forgotten_at = now() WHERE id = %(destination)s"


def check_routes(connection: Connection[Any], config: "Config") -> None:
    """Raises what a relay starting with this configuration would. Changes nothing."""
    plan, abandoned = _plan(connection, config)
    for wanted in plan:
        refuse_narrowing(wanted)
        refuse_unmarked_rename(wanted, abandoned)


def record_routes(connection: Connection[Any], config: "Config") -> dict[str, Recorded]:
    """Brings the record up to the configuration, and returns each destination's."""
    schema = config.schema_name
    plan, _ = _plan(connection, config)
    if any(wanted.unrecorded != wanted.widening for wanted in plan):
        # Recorded even if this relay is refused, so that going from "*" to "orders" by way of
        # `forget` leaves no moment in which "orders" is not routed.
        with handed_over(connection, schema, []):
            for wanted in _plan(connection, config)[0]:
                _record_narrower_patterns(connection, schema, wanted)
    check_routes(connection, config)
    if any(wanted.changes for wanted in plan):
        with handed_over(connection, schema, _widened(plan)):
            check_routes(connection, config)
            _apply(connection, schema, _plan(connection, config)[0])

    plan, abandoned = _plan(connection, config)
    for record in abandoned:
        log.warning(
            "Destination %s is recorded but not configured here. Its events are kept until a "
            "relay sends them or you run `outbox forget`",
            record.name,
        )
    return {wanted.name: wanted.recorded for wanted in plan if wanted.recorded}


def forget(connection: Connection[Any], schema: str, name: str, topic: str | None = None) -> int:
    """Ends a destination, or one of its patterns. Returns how many deliveries that discarded."""
    run = partial(execute, connection, schema)
    record = next((r for r in _records(connection, schema) if r.name == name), None)
    if record is None:
        raise ConfigError(f"There is no destination {name!r}. `outbox status` lists them.")
    if topic is not None and topic not in record.patterns:
        raise ConfigError(
            f"Destination {name!r} has no route {topic!r}. "
            f"Give one exactly as recorded: {', '.join(record.patterns)}."
        )
    with handed_over(connection, schema, [record.id]):
        [record] = (r for r in _records(connection, schema) if r.id == record.id)
        patterns = record.patterns if topic is None else [topic]
        params = {
            "destination": record.id,
            "patterns": patterns,
            "like_patterns": for_like(patterns),
            "whole": topic is None,
        }
        run(_END_ROUTES, params)
        if topic is None:
            run(_FORGET, params)
        return run(_DISCARD_UNROUTED_DELIVERIES, params).rowcount


def _records(connection: Connection[Any], schema: str) -> list[Recorded]:
    return [Recorded(*row) for row in execute(connection, schema, _RECORDS)]


def _plan(connection: Connection[Any], config: "Config") -> tuple[list[Wanted], list[Recorded]]:
    """What is configured, and what is recorded but not configured."""
    records = _records(connection, config.schema_name)
    found = match(config.destinations, records)
    plan = [
        Wanted(
            name,
            settings,
            config.adapter(name, UUID(int=0)).key_window is not None,
            found.get(name),
        )
        for name, settings in config.destinations.items()
    ]
    return plan, [record for record in records if record not in found.values()]


def _widened(plan: list[Wanted]) -> list[int]:
    return [wanted.recorded.id for wanted in plan if wanted.recorded and wanted.widening]


def _record_narrower_patterns(connection: Connection[Any], schema: str, wanted: Wanted) -> None:
    for pattern in wanted.unrecorded:
        if wanted.recorded and (wider := covering(pattern, wanted.recorded.patterns)):
            params = {"destination": wanted.recorded.id, "pattern": pattern, "wider": wider}
            execute(connection, schema, _COPY_ROUTE, params)


def _apply(connection: Connection[Any], schema: str, plan: list[Wanted]) -> None:
    run = partial(execute, connection, schema)
    fence(connection, schema, _widened(plan))
    [(history,)] = run(_HISTORY)
    # All are chosen before any is taken, so two new routes can take the same event.
    adoptions = {}
    for wanted in plan:
        if wanted.widening and history != "{}":
            choice = {
                "history": history,
                "patterns": for_like(wanted.widening),
                "destination": wanted.recorded and wanted.recorded.id,
            }
            [(adoptions[wanted.name],)] = run(_UNROUTED, choice)

    for wanted in plan:
        params: dict[str, Any] = {
            "name": wanted.name,
            "type": wanted.settings.type,
            "has_effects": wanted.has_effects,
            "history": history,
        }
        if wanted.recorded is None:
            [(params["destination"],)] = run(_CREATE, params)
        else:
            params["destination"] = wanted.recorded.id
            run(_UPDATE, params if wanted.renames else params | {"name": wanted.recorded.name})
        for pattern in wanted.widening:
            run(_ADD_ROUTE, params | {"pattern": pattern})
        if seqs := adoptions.get(wanted.name):
            taken = run(ENQUEUE.replace("{events}", _ADOPTED), params | {"seqs": seqs}).rowcount
            run(_NO_LONGER_UNROUTED, {"seqs": seqs})
            log.info("Destination %s takes %d unrouted events", wanted.name, taken)
