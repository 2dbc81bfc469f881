"""A psycopg connection, by itself or under Django."""

from collections.abc import Iterable, Sequence
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from outbox.drivers.base import Transaction, render, returns_rows
from outbox.errors import TransactionError

__all__ = ["DjangoTransaction", "PsycopgTransaction", "require_transaction"]


class PsycopgTransaction(Transaction):
    __slots__ = ("_connection",)

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection

    def require_open(self) -> None:
        require_transaction(self._connection, "`with connection.transaction():`")

    @property
    def can_copy(self) -> bool:
        return not self._connection.pgconn.pipeline_status

    def _execute(self, sql: str, schema: str, parameters: tuple[Any, ...]) -> Sequence[Any]:
        # A cursor of our own, whatever cursor and row factories the application has set.
        cursor = psycopg.RawCursor(self._connection, row_factory=tuple_row)
        cursor.execute(render(sql, schema, numbered=True), parameters)
        return cursor.fetchall() if returns_rows(sql) else ()

    def _copy(self, sql: str, types: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        with psycopg.Cursor(self._connection).copy(sql.encode()) as copy:
            copy.set_types(types)
            for row in rows:
                copy.write_row(row)


class DjangoTransaction(PsycopgTransaction):
    __slots__ = ("_wrapper",)

    def __init__(self, wrapper: Any) -> None:
        wrapper.ensure_connection()
        wrapper.validate_no_broken_transaction()
        if not isinstance(wrapper.connection, psycopg.Connection):
            raise TransactionError(
                "This Django database does not use PostgreSQL through psycopg 3. "
                "Pass connections[alias] for the one that does."
            )
        super().__init__(wrapper.connection)
        self._wrapper = wrapper

    def require_open(self) -> None:
        require_transaction(self._connection, "`with transaction.atomic():`")

    def _execute(self, sql: str, schema: str, parameters: tuple[Any, ...]) -> Sequence[Any]:
        with self._wrapper.wrap_database_errors:
            return super()._execute(sql, schema, parameters)

    def _copy(self, sql: str, types: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        with self._wrapper.wrap_database_errors:
            super()._copy(sql, types, rows)


def require_transaction(connection: psycopg.BaseConnection[Any], block: str) -> None:
    if connection.autocommit and connection.pgconn.transaction_status == TransactionStatus.IDLE:
        raise TransactionError(
            "The connection is in autocommit mode with no transaction open, so this write would "
            f"commit apart from your changes. Put both inside {block}."
        )
