"""Runs the revisions with Alembic.

There is no env.py, and revisions are handed what they need as arguments. Alembic's `op` and
`context` are global, and belong to the application when its own revision calls us.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alembic.runtime.migration import MigrationContext, MigrationStep
from alembic.script import ScriptDirectory
from psycopg.errors import LockNotAvailable
from sqlalchemy import Connection, NullPool, create_engine
from sqlalchemy.exc import DBAPIError

from outbox.database import connection_options, quote_schema
from outbox.errors import ConfigError, OutboxError
from outbox.migrations import VERSION_TABLE
from outbox.migrations.grants import grant_statements

__all__ = ["Plan", "run", "run_on_url", "script"]

HOME = Path(__file__).parent
MIGRATOR_WAIT_SECONDS = 60

# A migrator that froze or lost its network must not keep its locks.
END_IF_ABANDONED = "SET LOCAL idle_in_transaction_session_timeout = '30s'"
SET_LOCK_TIMEOUT = "SET LOCAL lock_timeout = '{timeout}'"
WAIT_FOR_OTHER_MIGRATORS = "SELECT pg_advisory_xact_lock(hashtext('outbox'), hashtext('{name}'))"
# IF NOT EXISTS would ask for CREATE on the database even when the schema is there.
CREATE_SCHEMA = """DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{name}') THEN
        CREATE SCHEMA {schema};
    END IF;
END $$"""
# asyncpg takes one statement at a time, and this makes one of a whole file.
AS_ONE_STATEMENT = "DO $do$ BEGIN EXECUTE $script${script}$script$; END $do$"

Execute = Callable[[str], object]


@dataclass(frozen=True)
class Plan:
    schema: str
    writers: tuple[str, ...]
    relays: tuple[str, ...]
    lock_timeout: float

    def __post_init__(self) -> None:
        quote_schema(self.schema)
        if not 0.001 <= self.lock_timeout <= 3_600:
            raise ConfigError("The lock timeout must be from 1ms to 1h.")


def run_on_url(url: str, plan: Plan) -> str | None:
    engine = create_engine(
        "postgresql+psycopg://",
        connect_args=connection_options(url) | {"autocommit": False},
        isolation_level="READ COMMITTED",
        poolclass=NullPool,
    )
    try:
        with engine.begin() as connection:
            connection.exec_driver_sql(END_IF_ABANDONED)
            return run(connection, plan)
    except DBAPIError as error:
        if isinstance(error.orig, LockNotAvailable):
            raise OutboxError(
                "The migration gave up waiting for a lock, and changed nothing. An open "
                "transaction or another migration holds it: see pg_stat_activity, and try again."
            ) from error
        raise


def run(connection: Connection, plan: Plan) -> str | None:
    """Migrates inside the connection's transaction, and returns the earlier revision."""

    def execute(sql: str) -> Any:
        return connection.exec_driver_sql(sql, execution_options={"no_parameters": True})

    callers_timeout = execute("SHOW lock_timeout").scalar_one()
    _prepare(execute, plan)
    context = MigrationContext.configure(connection, opts=_options(plan))
    found = context.get_current_revision()
    context.run_migrations(
        execute=lambda sql: execute(AS_ONE_STATEMENT.format(script=sql)),
        schema=quote_schema(plan.schema),
    )
    for statement in grant_statements(plan.schema, plan.writers, plan.relays):
        execute(statement)
    execute(SET_LOCK_TIMEOUT.format(timeout=callers_timeout))
    return found


def script(plan: Plan) -> str:
    output = io.StringIO()

    def execute(sql: str) -> None:
        output.write(sql.strip().removesuffix(";") + ";\n\n")

    _prepare(execute, plan)
    offline = {"as_sql": True, "output_buffer": output, "transactional_ddl": False}
    context = MigrationContext.configure(dialect_name="postgresql", opts=_options(plan) | offline)
    context.run_migrations(execute=execute, schema=quote_schema(plan.schema))
    for statement in grant_statements(plan.schema, plan.writers, plan.relays):
        execute(statement)
    execute("SET LOCAL lock_timeout TO DEFAULT")
    return output.getvalue()


def _prepare(execute: Execute, plan: Plan) -> None:
    execute(SET_LOCK_TIMEOUT.format(timeout=f"{MIGRATOR_WAIT_SECONDS}s"))
    execute(WAIT_FOR_OTHER_MIGRATORS.format(name=plan.schema))
    # Writers queue behind DDL that waits for a table, so that wait is the short one.
    execute(SET_LOCK_TIMEOUT.format(timeout=f"{round(plan.lock_timeout * 1_000)}ms"))
    execute(CREATE_SCHEMA.format(name=plan.schema, schema=quote_schema(plan.schema)))


def _options(plan: Plan) -> dict[str, Any]:
    revisions = ScriptDirectory(str(HOME))

    def steps(heads: tuple[str, ...], context: MigrationContext) -> list[MigrationStep]:
        # A schema from a later release needs none: the release before it must still deploy.
        return [
            MigrationStep.upgrade_from_script(revisions.revision_map, revision)
            for revision in reversed(list(revisions.walk_revisions()))
            if revision.revision > max(heads, default="")
        ]

    return {"fn": steps, "version_table": VERSION_TABLE, "version_table_schema": plan.schema}
