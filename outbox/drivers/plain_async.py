"""An async psycopg connection, used from the greenlet that `run_async` starts, or without one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import psycopg
from psycopg.rows import tuple_row
from sqlalchemy.util import await_only

from outbox.drivers.base import Transaction, explain, render, returns_rows
from outbox.drivers.plain import require_transaction

__all__ = ["AsyncPsycopgTransaction"]

T = TypeVar("T")


class AsyncPsycopgTransaction(Transaction):
    __slots__ = ("_connection",)

    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        self._connection = connection

    @staticmethod
    async def run_unread(
        connection: psycopg.AsyncConnection[Any], work: Callable[[Transaction], T]
    ) -> T:
        """Runs `work`, and only then its statements. A greenlet would cost as much as an INSERT."""
        script = _Script(connection)
        script.require_open()
        result = work(script)
        for sql, schema, parameters in script.statements:
            try:
                await script._send(sql, schema, parameters)
            except psycopg.Error as error:
                explain(error, schema)
                raise
        return result

    def require_open(self) -> None:
        require_transaction(self._connection, "`async with connection.transaction():`")

    @property
    def can_copy(self) -> bool:
        return not self._connection.pgconn.pipeline_status

    def _execute(self, sql: str, schema: str, parameters: tuple[Any, ...]) -> Sequence[Any]:
        return await_only(self._send(sql, schema, parameters))

    async def _send(self, sql: str, schema: str, parameters: tuple[Any, ...]) -> Sequence[Any]:
        cursor = psycopg.AsyncRawCursor(self._connection, row_factory=tuple_row)
        await cursor.execute(render(sql, schema, numbered=True), parameters)
        return await cursor.fetchall() if returns_rows(sql) else ()

    def _copy(self, sql: str, types: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        async def write() -> None:
            async with psycopg.AsyncCursor(self._connection).copy(sql.encode()) as copy:
                copy.set_types(types)
                for row in rows:
                    await copy.write_row(row)

        await_only(write())


class _Script(AsyncPsycopgTransaction):
    __slots__ = ("statements",)

    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        super().__init__(connection)
        self.statements: list[tuple[str, str, tuple[Any, ...]]] = []

    def _execute(self, sql: str, schema: str, parameters: tuple[Any, ...]) -> Sequence[Any]:
        self.statements.append((sql, schema, parameters))
        return ()
