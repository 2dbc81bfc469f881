"""Creates and upgrades the outbox tables. Only the calls that change them import Alembic."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from outbox.database import DEFAULT_SCHEMA, quote_schema
from outbox.errors import NotMigratedError

if TYPE_CHECKING:
    import psycopg
    from alembic.operations import Operations

__all__ = ["HEAD", "current_revision", "migrate", "migration_sql", "require_current", "upgrade"]

# Revisions are numbered, so a release can tell one from its future from one in its past.
HEAD = "0001"
VERSION_TABLE = "outbox_version"
DEFAULT_LOCK_TIMEOUT = 5.0


def migrate(
    url: str,
    *,
    schema: str = DEFAULT_SCHEMA,
    writers: Iterable[str] = (),
    relays: Iterable[str] = (),
    lock_timeout: float = DEFAULT_LOCK_TIMEOUT,
) -> str | None:
    """Brings `schema` up to date in one transaction, and returns the revision that it had.

    The roles in `writers` and `relays` are granted what an application and a relay need.
    """
    from outbox.migrations.runner import Plan, run_on_url

    return run_on_url(url, Plan(schema, tuple(writers), tuple(relays), lock_timeout))


def migration_sql(
    *,
    schema: str = DEFAULT_SCHEMA,
    writers: Iterable[str] = (),
    relays: Iterable[str] = (),
    lock_timeout: float = DEFAULT_LOCK_TIMEOUT,
) -> str:
    """What `migrate` would run on a database without the tables, as a script."""
    from outbox.migrations.runner import Plan, script

    plan = Plan(schema, tuple(writers), tuple(relays), lock_timeout)
    return f"BEGIN;\n\n{script(plan)}COMMIT;\n"


def upgrade(
    op: "Operations | Any",
    *,
    schema: str = DEFAULT_SCHEMA,
    writers: Iterable[str] = (),
    relays: Iterable[str] = (),
    lock_timeout: float = DEFAULT_LOCK_TIMEOUT,
) -> None:
    """`migrate` inside the application's own Alembic revision, given its `op`."""
    from outbox.migrations.runner import Plan, run, script

    plan = Plan(schema, tuple(writers), tuple(relays), lock_timeout)
    context = op.get_context()
    if context.as_sql:
        context.impl.static_output(script(plan))
    else:
        run(op.get_bind(), plan)


def current_revision(connection: "psycopg.Connection[Any]", schema: str) -> str | None:
    """The revision that `schema` is at, or None if it has no outbox."""
    from psycopg.rows import scalar_row

    table = f"{quote_schema(schema)}.{VERSION_TABLE}"
    with connection.cursor(row_factory=scalar_row) as cursor:
        if cursor.execute("SELECT to_regclass(%s)", [table]).fetchone() is None:
            return None
        return cursor.execute(f"SELECT max(version_num) FROM {table}".encode()).fetchone()


def require_current(connection: "psycopg.Connection[Any]", schema: str) -> None:
    """Raises NotMigratedError unless the schema is at this version's revision or later."""
    if (current_revision(connection, schema) or "") < HEAD:
        raise NotMigratedError(schema)
