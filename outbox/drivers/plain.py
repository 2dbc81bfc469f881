"""A psycopg connection, by itself or under Django."""

from collections.abc import Iterable, Sequence
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from outbox.drivers.base import Transaction, render, returns_rows
from outbox.errors import TransactionError

__all__ = ["PsycopgTransaction", "from_django", "require_transaction"]


class PsycopgTransaction(Transaction):
    __slots__ = ("_connection",)

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        require_transaction(connection, "`with connection.transaction():`")
        self._connection = connection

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


def from_django(wrapper: Any) -> Transaction:
    wrapper.ensure_connection()
    if not isinstance(wrapper.connection, psycopg.Connection):
        raise TransactionError(
            "This Django database does not use PostgreSQL through psycopg 3. "
            "Pass connections[alias] for the one that does."
        )
    wrapper.validate_no_broken_transaction()
    require_transaction(wrapper.connection, "`with transaction.atomic():`")
    return PsycopgTransaction(wrapper.connection)


def require_transaction(connection: psycopg.BaseConnection[Any], block: str) -> None:
    if connection.autocommit and connection.pgconn.transaction_status == TransactionStatus.IDLE:
        raise TransactionError(
            "The connection is in autocommit mode with no transaction open, so this write would "
            f"commit apart from your changes. Put both inside {block}."
        )
