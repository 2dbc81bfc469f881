"""Naming a database and a schema, connecting with safe defaults, and running statements."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from outbox.errors import ConfigError

if TYPE_CHECKING:
    import psycopg
    from psycopg.rows import RowFactory

__all__ = ["DEFAULT_SCHEMA", "connect", "connection_options", "execute", "quote_schema", "sqlstate"]

DEFAULT_SCHEMA = "outbox"

_CONNECTION_DEFAULTS = {
    "connect_timeout": 5,
    "fallback_application_name": "outbox",
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
}


def quote_schema(schema: str) -> str:
    """The schema as an SQL identifier, free of every driver's placeholder characters."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,62}", schema):
        raise ConfigError(
            f"{schema!r} cannot be the outbox schema. Use up to 63 letters, digits, "
            "underscores and hyphens, starting with a letter or an underscore."
        )
    return f'"{schema}"'


def connection_options(url: str) -> dict[str, Any]:
    """Arguments for psycopg's `connect`, from a libpq or a SQLAlchemy spelling of the address."""
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    # libpq would take the start of such a password for the port, and quote it in its error.
    if re.match(r"\s*[\w+]+://[^/@]*:[^/@]*/[^?]*@", url):
        raise ConfigError(
            "The database URL is ambiguous. Percent-encode any / in the password as %2F, "
            "and any @ in the database's name as %40."
        )
    try:
        given = conninfo_to_dict(re.sub(r"^(postgres(?:ql)?)\+\w+://", r"\1://", url.strip()))
    except ProgrammingError:
        given = {}  # libpq's message quotes the address, password included.
    if not given or "@" in str(given.get("host", "")).lstrip("@"):
        raise ConfigError(
            "The database URL cannot be read. Write it as "
            "postgresql://user:password@host:5432/database, with only libpq's parameters after "
            "the `?`, and percent-encode any @, / or % in the password."
        )
    # Prepared statements are off because a transaction pooler may not carry them.
    fixed = {"client_encoding": "utf8", "autocommit": True, "prepare_threshold": None}
    return _CONNECTION_DEFAULTS | given | fixed


def connect(url: str) -> "psycopg.Connection[Any]":
    """An autocommit connection whose `transaction()` blocks are READ COMMITTED."""
    import psycopg

    connection = psycopg.connect(**connection_options(url))
    connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
    return connection


def execute(
    connection: "psycopg.Connection[Any]",
    schema: str,
    statement: str,
    params: Mapping[str, Any] | Sequence[Any] | None = None,
    *,
    rows: "RowFactory[Any] | None" = None,
) -> "psycopg.Cursor[Any]":
    """Runs a statement that names the schema as `{schema}`."""
    cursor = connection.cursor(row_factory=rows or connection.row_factory)
    return cursor.execute(statement.format(schema=quote_schema(schema)).encode(), params)


def sqlstate(error: BaseException) -> str | None:
    """PostgreSQL's code for an error from any driver, bare or wrapped by SQLAlchemy or Django."""
    cause = getattr(error, "orig", None) or error.__cause__ or error
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
