"""Turns a `Filter` into SQL that reads no more of the log than the filter needs.

The `event_state` view costs a few index probes a row. So a cheap query first finds candidates,
a superset of the matching `seq`s, and the view is asked only about those.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from outbox.relay.admin.backlog import ALL_SEQS, unread
from outbox.relay.admin.filters import Filter
from outbox.relay.admin.store import Store
from outbox.relay.patterns import for_like

__all__ = ["Sql", "candidates", "event_conditions", "selection", "state_conditions"]

_CONDITIONS = {
    "ids": "e.id = ANY (%(ids)s::uuid[])",
    "keys": "e.key = ANY (%(keys)s::text[])",
    "topics": "e.topic LIKE ANY (%(topics)s::text[])",
    "types": "e.type LIKE ANY (%(types)s::text[])",
    "since": "e.created_at >= %(since)s",
    "until": "e.created_at < %(until)s",
}
_FIRST_BATCH, _LARGEST_BATCH = 256, 131_072

_BOUNDS = "e.seq >= %(low)s AND e.seq < %(high)s"
_FROM_TABLE = "SELECT e.seq FROM {{schema}}.{table} e WHERE {bounds} AND {condition} {page}"
# The row comparisons leave the planner no order to use but that of `event_by_key`.
_BY_KEY = """
SELECT e.seq FROM (SELECT DISTINCT unnest(%(keys)s::text[]) AS key) wanted
CROSS JOIN LATERAL (
    SELECT e.seq FROM (
        SELECT * FROM {{schema}}.event e
        WHERE e.key IS NOT NULL AND (e.key, e.seq) >= (wanted.key, %(low)s)
          AND (e.key, e.seq) < (wanted.key, %(high)s)
        ORDER BY e.key {direction}, e.seq {direction} OFFSET 0
    ) e WHERE {condition} LIMIT %(batch)s
) e
"""
_BY_TIME = """
SELECT e.seq, e.created_at FROM {{schema}}.event e
WHERE {condition} AND (%(after_seq)s::bigint IS NULL
                       OR (e.created_at, e.seq) {beyond} (%(after_time)s, %(after_seq)s))
ORDER BY e.created_at {direction}, e.seq {direction} LIMIT %(batch)s
"""
_OFF_THE_FAST_PATH = """
SELECT v.seq FROM {{schema}}.delivery v
WHERE v.destination = {destination} AND v.state = '{state}'
  AND v.seq >= %(low)s AND v.seq < %(high)s
  AND EXISTS (SELECT FROM {{schema}}.event e WHERE e.seq = v.seq AND {condition})
{page}
"""
_DISMISSED = """
SELECT e.seq FROM {{schema}}.unrouted u JOIN {{schema}}.event e ON e.seq = u.seq
WHERE u.dismissed_at IS NOT NULL AND {bounds} AND {condition} {page}
"""
_ROUTED_THERE = """
e.topic LIKE ANY (ARRAY(
    SELECT like_pattern FROM {schema}.route WHERE destination = ANY (%(destinations)s)))
"""
_STATES_OF_CANDIDATES = """
SELECT e.* FROM (SELECT DISTINCT seq FROM ({candidates}) found) candidate
CROSS JOIN LATERAL (SELECT * FROM {{schema}}.event_state WHERE seq = candidate.seq OFFSET 0) e
WHERE {condition}
"""


class Sql(NamedTuple):
    """Text that still has `{schema}` in it, and its named parameters."""

    text: str
    parameters: dict[str, Any]


def event_conditions(where: Filter) -> Sql:
    """A condition on the event `e`: every field of the filter but `destinations` and `states`."""
    values = {
        "ids": list(where.ids),
        "keys": list(where.keys),
        "topics": for_like(where.topics),
        "types": for_like(where.types),
        "since": where.since,
        "until": where.until,
    }
    given = {name: value for name, value in values.items() if value}
    return Sql(" AND ".join(_CONDITIONS[name] for name in given) or "true", given)


def state_conditions(store: Store, where: Filter) -> Sql:
    """A condition on the row `e` of `event_state`: the filter's `destinations` and `states`."""
    conditions = ["true"]
    parameters: dict[str, Any] = {}
    if where.states:
        conditions.append("e.state = ANY (%(states)s)")
        parameters["states"] = list(where.states)
    if where.destinations:
        conditions.append("e.destination_id = ANY (%(destinations)s)")
        parameters["destinations"] = [store.destination(name).id for name in where.destinations]
    return Sql(" AND ".join(conditions), parameters)


def selection(store: Store, where: Filter) -> Sql:
    """A query for the matching rows of `event_state`, in no order."""
    event, state = event_conditions(where), state_conditions(store, where)
    if _has_few_states(where):
        found = _in_states(store, where, event.text, page="")
        text = _STATES_OF_CANDIDATES.format(candidates=found, condition=state.text)
    else:
        text = f"SELECT e.* FROM {{schema}}.event_state e WHERE {event.text} AND {state.text}"
    return Sql(text, event.parameters | state.parameters | ALL_SEQS)


def candidates(store: Store, where: Filter, *, newest_first: bool) -> Iterator[list[int]]:
    """Batches of the `seq`s that may match, in order. No transaction stays open between them."""
    condition, parameters = event_conditions(where)
    parameters |= state_conditions(store, where).parameters | ALL_SEQS
    parameters |= {"after_time": None, "after_seq": None, "batch": _FIRST_BATCH}
    direction = "DESC" if newest_first else "ASC"
    page = f"ORDER BY seq {direction} LIMIT %(batch)s"
    by_time = False
    if _has_few_states(where):
        found = _in_states(store, where, condition, page)
    else:
        if where.destinations:
            condition += f" AND {_ROUTED_THERE}"
        parts = {"bounds": _BOUNDS, "condition": condition, "direction": direction}
        if where.keys and not where.ids:
            found = _BY_KEY.format(**parts)
        elif by_time := bool(where.since or where.until) and not where.ids:
            found = _BY_TIME.format(beyond="<" if newest_first else ">", **parts)
        else:
            found = _FROM_TABLE.format(table="event", page=page, **parts)
    query = found if by_time else f"SELECT DISTINCT seq FROM ({found}) found {page}"
    walks_the_log = not (_has_few_states(where) or where.ids)

    def next_batch() -> list[Any]:
        with store.transaction():
            # On a poor estimate the planner would rather sort the whole log than walk an index.
            store.execute(f"SET LOCAL enable_sort = {not walks_the_log}")
            rows = store.execute(query, parameters).fetchall()
            store.execute("SET LOCAL enable_sort = DEFAULT")
        return rows

    while rows := next_batch():
        yield [row.seq for row in rows]
        if len(rows) < parameters["batch"]:
            return
        last = rows[-1]
        if by_time:
            parameters |= {"after_time": last.created_at, "after_seq": last.seq}
        else:
            parameters |= {"high": last.seq} if newest_first else {"low": last.seq + 1}
        parameters["batch"] = min(parameters["batch"] * 8, _LARGEST_BATCH)


def _has_few_states(where: Filter) -> bool:
    """Every state but `sent` can be found without walking the log."""
    return bool(where.states) and "sent" not in where.states and not where.ids


def _in_states(store: Store, where: Filter, condition: str, page: str) -> str:
    states = set(where.states)
    stored = states - {"unrouted"} | ({"sending"} if "pending" in states else set())
    parts = {"bounds": _BOUNDS, "condition": condition, "page": page}
    queries = []
    for destination in _destination_ids(store, where):
        queries += [
            _OFF_THE_FAST_PATH.format(destination=destination, state=state, **parts)
            for state in sorted(stored)
        ]
        if states & {"pending", "scheduled"}:
            later = "" if "pending" in states else " AND e.deliver_at > now()"
            in_the_log = unread(destination, condition + later, page)
            queries.append(f"SELECT seq FROM ({in_the_log}) unread {page}")
    if "unrouted" in states and not where.destinations:
        queries.append(_FROM_TABLE.format(table="unrouted_event", **parts))
    if "discarded" in states and not where.destinations:
        queries.append(_DISMISSED.format(**parts))
    nothing = "SELECT 0::bigint AS seq WHERE false"
    return " UNION ALL ".join(f"({query})" for query in queries) or nothing


def _destination_ids(store: Store, where: Filter) -> list[int]:
    if where.destinations:
        return [store.destination(name).id for name in where.destinations]
    if "discarded" in where.states:  # All that a forgotten destination leaves unsent.
        return [row.id for row in store.execute("SELECT id FROM {schema}.destination")]
    return [destination.id for destination in store.destinations()]
