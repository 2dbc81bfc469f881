"""SQLAlchemy sessions and connections, on psycopg, psycopg2 or asyncpg."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from outbox.drivers import deferred
from outbox.drivers.base import Transaction, render, returns_rows
from outbox.errors import TransactionError
from outbox.rows import Row

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
    from sqlalchemy.orm import Session, scoped_session

__all__ = ["AlchemyTransaction", "from_session"]

_DRIVERS = ("psycopg", "psycopg2", "asyncpg")


class AlchemyTransaction(Transaction):
    __slots__ = ("_connection", "_defers")

    def __init__(self, connection: Connection, *, defers: bool = False) -> None:
        if (dialect := connection.dialect).driver not in _DRIVERS:
            raise TransactionError(
                f"The outbox cannot write through {dialect.name}+{dialect.driver}. "
                "Use PostgreSQL with psycopg, psycopg2 or asyncpg."
            )
        self._connection = connection
        self._defers = defers

    def require_open(self) -> None:
        if cast(Any, self._connection.connection.dbapi_connection).autocommit:
            raise TransactionError(
                "The connection's isolation level is AUTOCOMMIT, so this write would commit apart "
                "from your changes. Use an engine or a connection with another isolation level."
            )
        if not self._connection.in_transaction():
            self._connection.begin()

    def defer(self, schema: str, row: Row) -> bool:
        if self._defers:
            deferred.add(self._connection, schema, row, AlchemyTransaction)
        return self._defers

    def write_deferred(self) -> None:
        deferred.write(self._connection)

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        with self._connection.begin_nested():
            yield

    @property
    def can_copy(self) -> bool:
        return self._connection.dialect.driver == "psycopg" and self._psycopg().can_copy

    def _execute(self, sql: str, schema: str, parameters: tuple[Any, ...]) -> Sequence[Any]:
        numbered = self._connection.dialect.driver == "asyncpg"
        # In a list, or a first parameter that is an array would be taken for a set of parameters.
        result = self._connection.exec_driver_sql(
            render(sql, schema, numbered=numbered), [parameters]
        )
        return result.all() if returns_rows(sql) else ()

    def _copy(self, sql: str, types: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        driver_error = self._connection.dialect.loaded_dbapi.Error
        try:
            self._psycopg()._copy(sql, types, rows)
        except driver_error as error:
            raise DBAPIError.instance(sql, None, error, driver_error) from error

    def _psycopg(self) -> Transaction:
        from outbox.drivers.plain import PsycopgTransaction
        from outbox.drivers.plain_async import AsyncPsycopgTransaction

        kind = AsyncPsycopgTransaction if self._connection.dialect.is_async else PsycopgTransaction
        return kind(cast(Any, self._connection.connection.driver_connection))


def from_session(session: "Session") -> Transaction:
    # SQLAlchemy 2.0 keeps `binds` private.
    by_table = vars(session).get("binds") or vars(session).get("_Session__binds") or {}
    binds = {*by_table.values(), session.bind} - {None}
    if len(binds) > 1:
        raise TransactionError(
            "The Session has several binds, so the event could commit apart from your changes. "
            "Pass their connection instead: session.connection(bind_arguments={'mapper': Order})."
        )
    bind = binds.pop() if by_table else session.get_bind()
    connection = session.connection({"bind": bind})
    # Whoever lent the Session a connection may commit it without SQLAlchemy's knowledge.
    return AlchemyTransaction(connection, defers=not isinstance(bind, Connection))


def from_scoped_session(registry: "scoped_session[Any]") -> Transaction:
    return from_session(registry())


def from_async_session(session: "AsyncSession") -> Transaction:
    return from_session(session.sync_session)


def from_async_scoped_session(registry: "async_scoped_session[Any]") -> Transaction:
    return from_async_session(registry())


def from_async_connection(connection: "AsyncConnection") -> Transaction:
    if connection.sync_connection is None:
        raise TransactionError("The connection is not open. Use `async with engine.begin()`.")
    return AlchemyTransaction(connection.sync_connection)
