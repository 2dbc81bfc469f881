"""What `outbox doctor` asks of PostgreSQL."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from outbox.migrations.grants import RELAY_GRANTS
from outbox.relay.admin.store import Store
from outbox.relay.preflight import DRAWN_IN_ORDER

__all__ = ["Check", "check_privileges", "check_sequence", "check_server", "check_writers"]

LONG_OPEN_SECONDS = 60

_SERVER = """
SELECT current_setting('server_version_num')::integer AS number,
       split_part(current_setting('server_version'), ' ', 1) AS version,
       pg_is_in_recovery() AS standby, current_setting('fsync')::boolean AS fsync,
       current_setting('default_transaction_read_only')::boolean AS read_only,
       current_setting('synchronous_commit') AS synchronous_commit
"""
# What does not exist is left to the check of the schema's version.
_MISSING_PRIVILEGES = """
SELECT privilege || ' on ' || name AS what
FROM unnest(%(names)s::text[], %(privileges)s::text[], %(columns)s::text[])
    AS needed (name, privilege, "column")
JOIN pg_class c ON c.relname = name
JOIN pg_namespace n ON n.oid = c.relnamespace AND n.nspname = %(schema)s
WHERE NOT CASE WHEN c.relkind = 'S' THEN has_sequence_privilege(c.oid, privilege)
               WHEN "column" = '' THEN has_table_privilege(c.oid, privilege)
               ELSE has_column_privilege(c.oid, "column", privilege) END
UNION ALL
SELECT 'USAGE on the schema' FROM pg_namespace
WHERE nspname = %(schema)s AND NOT has_schema_privilege(oid, 'USAGE')
"""
_SEQUENCE = f"""
SELECT seqrelid::regclass::text AS name,
       {DRAWN_IN_ORDER} AS one_at_a_time,
       greatest(
           (SELECT max(seq) FROM {{schema}}.event),
           (SELECT max(upper(seqs)) - 1 FROM {{schema}}.receipt), 0) AS highest
FROM pg_sequence WHERE seqrelid = pg_get_serial_sequence('{{schema}}.event', 'seq')::regclass
"""
_LAST_DRAWN = "SELECT coalesce(pg_sequence_last_value(%(name)s::regclass), 0)"
_OPEN_WRITERS = """
SELECT l.pid, p.gid, quote_literal(p.gid) AS quoted_gid,
       extract(epoch FROM clock_timestamp() - coalesce(a.xact_start, p.prepared))::float AS seconds
FROM pg_locks l
LEFT JOIN pg_stat_activity a ON a.pid = l.pid
LEFT JOIN pg_locks own ON l.pid IS NULL AND own.virtualtransaction = l.virtualtransaction
    AND own.locktype = 'transactionid'
LEFT JOIN pg_prepared_xacts p ON p.transaction = own.transactionid
WHERE l.locktype = 'relation' AND l.mode = 'RowExclusiveLock' AND l.granted
  AND l.relation = '{schema}.event'::regclass
  AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
  AND (l.pid IS NOT NULL OR p.gid IS NOT NULL)
ORDER BY seconds DESC
"""


@dataclass(frozen=True)
class Check:
    subject: str
    result: Literal["ok", "warning", "error"]
    finding: str
    remedy: str | None = None


def check_server(store: Store) -> Iterator[Check]:
    server = store.execute(_SERVER).fetchall()[0]
    if server.number < 140_000:
        yield Check("database", "error", f"PostgreSQL {server.version}.", "Upgrade to 14 or later.")
    elif server.standby or server.read_only:
        finding = "The server is a standby, or read-only for this role."
        yield Check("database", "error", finding, "Point the database URL at the primary.")
    else:
        yield Check("database", "ok", f"PostgreSQL {server.version}, primary.")
    if not server.fsync or server.synchronous_commit == "off":
        setting = "synchronous_commit" if server.fsync else "fsync"
        finding = f"{setting} is off, so a crash can erase a commit after its event went out."
        yield Check("durability", "warning", finding, f"Set {setting} = on in production.")


def check_privileges(store: Store) -> Check:
    needed = [
        (name, privilege, column)
        for granted, names in RELAY_GRANTS.items()
        for name in names.split()
        for privilege, column in re.findall(r"([A-Z]+)(?: \((\w+)\))?", granted)
    ]
    names, privileges, columns = map(list, zip(*needed, strict=True))
    parameters = {"names": names, "privileges": privileges, "columns": columns}
    rows = store.execute(_MISSING_PRIVILEGES, parameters | {"schema": store.schema})
    if not (missing := [row.what for row in rows]):
        return Check("privileges", "ok", "This role can run a relay.")
    role = store.scalar("SELECT current_user")
    more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
    command = ["outbox", "migrate", "--schema", store.schema, "--grant-relay", role]
    return Check(
        "privileges",
        "error",
        f"For a relay, the role {role} lacks {', '.join(missing[:3])}{more}.",
        f"As the tables' owner, run: {shlex.join(command)}",
    )


def check_sequence(store: Store) -> Iterator[Check]:
    sequence = store.execute(_SEQUENCE).fetchall()[0]
    # Read second, so that it is at least every value that the first statement saw.
    drawn = store.scalar(_LAST_DRAWN, {"name": sequence.name})
    recovering = [found.name for found in store.destinations() if found.needs_recovery]
    if not sequence.one_at_a_time:
        yield Check(
            "sequence",
            "error",
            "The event sequence does not hand out values one at a time, in order.",
            f"Run: ALTER SEQUENCE {sequence.name} CACHE 1 INCREMENT 1 NO CYCLE;",
        )
    elif drawn < sequence.highest:
        yield Check(
            "sequence",
            "error",
            f"The event sequence was rewound: it is at {drawn}, and {sequence.highest} was used.",
            f"Stop the writers, and run: SELECT setval('{sequence.name}', {sequence.highest});",
        )
    elif recovering:
        yield Check(
            "sequence",
            "error",
            f"Events for {', '.join(recovering)} were written after the sequence was rewound.",
            "Start `outbox relay`, which finds and sends them. Retention keeps them until then.",
        )
    else:
        yield Check("sequence", "ok", "The event sequence is ahead of everything sent.")


def check_writers(store: Store, long_open: float = LONG_OPEN_SECONDS) -> Iterator[Check]:
    writers = store.execute(_OPEN_WRITERS).fetchall()
    old = [writer for writer in writers if (writer.seconds or 0) > long_open]
    for writer in old:
        if writer.gid is None:
            who = f"Backend {writer.pid}"
            remedy = f"Let it commit, or undo it: SELECT pg_terminate_backend({writer.pid});"
        else:
            who = f"The prepared transaction {writer.quoted_gid}"
            remedy = f"Run COMMIT PREPARED {writer.quoted_gid}; or ROLLBACK PREPARED."
        finding = f"{who} has emitted and been open for {writer.seconds:,.0f} s. Its events wait."
        yield Check("writers", "warning", finding, remedy)
    if hidden := [str(writer.pid) for writer in writers if writer.seconds is None]:
        finding = f"The age of the open writers {', '.join(hidden)} is hidden from this role."
        yield Check("writers", "ok", finding, "To see it, grant this role pg_read_all_stats.")
    elif not old:
        yield Check("writers", "ok", f"None has been open for over {long_open:g} s.")
