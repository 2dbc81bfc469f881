"""An async psycopg connection, used from the greenlet that `run_async` starts."""

from collections.abc import Iterable, Sequence
from typing import Any

import psycopg
from psycopg.rows import tuple_row
from sqlalchemy.util import await_only

from outbox.drivers.base import Transaction, render, returns_rows
from outbox.drivers.plain import require_transaction

__all__ = ["AsyncPsycopgTransaction"]


class AsyncPsycopgTransaction(Transaction):
    __slots__ = ("_connection",)

    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        self._connection = connection

    def require_open(self) -> None:
        require_transaction(self._connection, "`async with connection.transaction():`")

    @property
    def can_copy(self) -> bool:
        return not self._connection.pgconn.pipeline_status

    def _execute(self, sql: str, schema: str, parameters: tuple[Any, ...]) -> Sequence[Any]:
        cursor = psycopg.AsyncRawCursor(self._connection, row_factory=tuple_row)
        await_only(cursor.execute(render(sql, schema, numbered=True), parameters))
        return await_only(cursor.fetchall()) if returns_rows(sql) else ()

    def _copy(self, sql: str, types: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        async def write() -> None:
            async with psycopg.AsyncCursor(self._connection).copy(sql.encode()) as copy:
                copy.set_types(types)
                for row in rows:
                    await copy.write_row(row)

        await_only(write())
