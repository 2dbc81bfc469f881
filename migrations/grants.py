"""The least privileges that an application and a relay need.

Tables are listed by name because the schema may hold the application's own tables too.
"""

from collections.abc import Iterable, Iterator

from psycopg.sql import Identifier

from outbox.database import quote_schema
from outbox.errors import ConfigError

__all__ = ["RELAY_GRANTS", "grant_statements"]

_CHANGE = "SELECT, INSERT, UPDATE, DELETE"

WRITER_GRANTS = {
    # Not `seq` or `created_at`: the relay trusts both to come from the database.
    "INSERT (id, lane, topic, key, type, content_type, dataschema, traceparent, tracestate, "
    "headers, deliver_at, payload), SELECT (id)": "event",
    "SELECT, INSERT": "inbox",
    _CHANGE: "job job_run job_lease job_step",
    "SELECT": "outbox_version",
}

RELAY_GRANTS = {
    _CHANGE: "attempt change delivery destination housekeeping intent lane lease receipt replay "
    "replay_part replay_request route unrouted",
    # Retention locks the rows that it deletes, which takes UPDATE on some column.
    "SELECT, DELETE, UPDATE (deliver_at)": "event",
    "SELECT, UPDATE, DELETE": "inbox job job_run job_lease job_step",
    "SELECT": "event_state outbox_version survey unrouted_event",
    # Sequences. The relay moves the events' one forward when it finds it rewound.
    "SELECT, UPDATE": "event_seq_seq delivery_position",
}


def grant_statements(schema: str, writers: Iterable[str], relays: Iterable[str]) -> Iterator[str]:
    quoted = quote_schema(schema)
    for roles, grants in ((writers, WRITER_GRANTS), (relays, RELAY_GRANTS)):
        for role in map(_quote_role, roles):
            yield f"GRANT USAGE ON SCHEMA {quoted} TO {role}"
            for privileges, names in grants.items():
                objects = ", ".join(f"{quoted}.{name}" for name in names.split())
                yield f"GRANT {privileges} ON {objects} TO {role}"


def _quote_role(role: str) -> str:
    # PostgreSQL would cut a longer name short, and grant to whoever has the shorter one.
    if not role.isprintable() or not 0 < len(role.encode()) <= 63:
        raise ConfigError(f"{role!r:.80} cannot be a role's name, which has 1 to 63 bytes.")
    return Identifier(role).as_string()
