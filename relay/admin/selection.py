"""Turns a `Filter` into SQL that reads no more of the log than the filter needs.

The `event_state` view costs a few index probes a row. So a cheap query first finds candidates,
a superset of the matching `seq`s, and the view is asked only about those.
"""

from typing import Any, NamedTuple

from outbox.relay.admin.filters import Filter
from outbox.relay.admin.store import Store

__all__ = ["Sql", "event_conditions", "selection"]

_CONDITIONS = {
    "ids": "e.id = ANY (%(ids)s::uuid[])",
    "keys": "e.key = ANY (%(keys)s::text[])",
    "topics": "e.topic LIKE ANY (%(topics)s::text[])",
    "types": "e.type LIKE ANY (%(types)s::text[])",
    "since": "e.created_at >= %(since)s",
    "until": "e.created_at < %(until)s",
}
_LIKE = str.maketrans({"\\": "\\\\", "%": "\\%", "_": "\\_", "*": "%"})


class Sql(NamedTuple):
    """Text that still has `{schema}` in it, and its named parameters."""

    text: str
    parameters: dict[str, Any]


def event_conditions(where: Filter) -> Sql:
    """A condition on the event `e`: every field of the filter but `destinations` and `states`."""
    values = {
        "ids": list(where.ids),
        "keys": list(where.keys),
        "topics": [topic.translate(_LIKE) for topic in where.topics],
        "types": [type_.translate(_LIKE) for type_ in where.types],
        "since": where.since,
        "until": where.until,
    }
    given = {name: value for name, value in values.items() if value}
    return Sql(" AND ".join(_CONDITIONS[name] for name in given) or "true", given)


def selection(store: Store, where: Filter) -> Sql:
    """A query for the matching rows of `event_state`, in no order."""
    text, parameters = event_conditions(where)
    if where.states:
        text += " AND e.state = ANY (%(states)s)"
        parameters["states"] = list(where.states)
    if where.destinations:
        text += " AND e.destination_id = ANY (%(destinations)s)"
        parameters["destinations"] = [store.destination(name).id for name in where.destinations]
    return Sql(f"SELECT e.* FROM {{schema}}.event_state e WHERE {text}", parameters)
