"""`outbox migrate`."""

from typing import Annotated

import typer

from outbox import migrations
from outbox.database import connect
from outbox.errors import ConfigError
from outbox.relay.cli.options import ConfigPath, DatabaseUrl, Schema
from outbox.relay.cli.output import say
from outbox.relay.cli.times import parse_seconds

Roles = list[str] | None


def migrate(
    config: ConfigPath = None,
    database_url: DatabaseUrl = None,
    schema: Schema = None,
    sql: Annotated[
        bool, typer.Option("--sql", help="Print the SQL for a new install; do not connect.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Change nothing; exit 1 if a migration is needed.")
    ] = False,
    grant_writer: Annotated[
        Roles, typer.Option(metavar="ROLE", help="Let this role emit, claim and run jobs.")
    ] = None,
    grant_relay: Annotated[
        Roles, typer.Option(metavar="ROLE", help="Let this role run the relay and the commands.")
    ] = None,
    lock_timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="Give up after waiting this long for a table.")
    ] = f"{migrations.DEFAULT_LOCK_TIMEOUT:g}s",
) -> None:
    """Create or upgrade the tables."""
    from outbox.relay.config_file import load_database

    writers, relays = grant_writer or (), grant_relay or ()
    if check and (sql or writers or relays):
        raise ConfigError("--check only looks. Leave out --sql, --grant-writer and --grant-relay.")
    seconds = parse_seconds(lock_timeout, "--lock-timeout")
    url, schema = load_database(
        config, database_url="postgresql://unused" if sql else database_url, schema=schema
    )

    if sql:
        script = migrations.migration_sql(
            schema=schema, writers=writers, relays=relays, lock_timeout=seconds
        )
        print(script, end="")
        return
    if check:
        with connect(url) as connection:
            migrations.require_current(connection, schema)
        say(f"Schema {schema} is up to date.")
        return

    found = migrations.migrate(
        url, schema=schema, writers=writers, relays=relays, lock_timeout=seconds
    )
    if found is None:
        say(f"Created the outbox in schema {schema}.")
    elif found < migrations.HEAD:
        say(f"Upgraded schema {schema} from revision {found} to {migrations.HEAD}.")
    else:
        say(f"Schema {schema} is up to date.")
    for kind, roles in (("writer", writers), ("relay", relays)):
        for role in roles:
            say(f"Granted a {kind}'s privileges to {role}.")
