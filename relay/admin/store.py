"""What every part of the admin API stands on: a connection, a schema and the destinations."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import class_row, namedtuple_row

from outbox.database import DEFAULT_SCHEMA, execute, quote_schema
from outbox.errors import ConfigError, NotMigratedError
from outbox.relay.config_file import suggest

__all__ = ["RecordedDestination", "Store"]

T = TypeVar("T")
Parameters = Mapping[str, Any] | None

# Estimates for ranges of `seq` are wild, and compiling takes longer than any of these queries.
_NO_JIT = "SET LOCAL jit = off"

_DESTINATIONS = """
SELECT id, name, type, has_effects, paused_at, paused_reason, needs_recovery
FROM {schema}.destination WHERE forgotten_at IS NULL ORDER BY name
"""


@dataclass(frozen=True)
class RecordedDestination:
    id: int
    name: str
    type: str
    has_effects: bool
    paused_at: datetime | None
    paused_reason: str | None
    needs_recovery: bool


class Store:
    """Runs statements written with `{schema}` on a connection from `outbox.database.connect`."""

    def __init__(self, connection: psycopg.Connection[Any], schema: str = DEFAULT_SCHEMA) -> None:
        quote_schema(schema)
        self.connection = connection
        self.schema = schema

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Starts a transaction, or joins the one that is open."""
        if self.connection.info.transaction_status == TransactionStatus.INTRANS:
            yield
            return
        try:
            with self.connection.transaction():
                self.connection.execute(_NO_JIT)
                yield
        except (psycopg.errors.UndefinedTable, psycopg.errors.InvalidSchemaName) as error:
            raise NotMigratedError(self.schema) from error

    def execute(self, statement: str, parameters: Parameters = None) -> psycopg.Cursor[Any]:
        """Returns a cursor over named tuples."""
        with self.transaction():
            return execute(self.connection, self.schema, statement, parameters, rows=namedtuple_row)

    def fetch(self, row: type[T], statement: str, parameters: Parameters = None) -> list[T]:
        """Returns a `row` for each row, with the columns as keyword arguments."""
        cursor = self.execute(statement, parameters)
        cursor.row_factory = class_row(row)
        return cursor.fetchall()

    def scalar(self, statement: str, parameters: Parameters = None) -> Any:
        """Returns the first value of the first row, or None."""
        row = self.execute(statement, parameters).fetchone()
        return row[0] if row else None

    def destinations(self) -> list[RecordedDestination]:
        """Those that a relay has recorded and nobody has forgotten, by name."""
        return self.fetch(RecordedDestination, _DESTINATIONS)

    def destination(self, name: str) -> RecordedDestination:
        recorded = {destination.name: destination for destination in self.destinations()}
        if name not in recorded:
            raise ConfigError(
                f"No relay has recorded a destination {name!r}. {suggest(name, recorded)}"
            )
        return recorded[name]
