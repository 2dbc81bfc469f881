"""The relay's connections: bounded waits, endless reconnection, and no open transactions.

Every call is one message to the server, so a relay that is paused at any moment holds no lock.
A call may run twice after a lost connection, so each statement must be safe to repeat. What makes
it safe to carry on afterwards is the lease: a crash, restart or failover voids it.
"""

import asyncio
import contextlib
import functools
import logging
import os
import socket
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import psycopg
from psycopg import AsyncClientCursor, AsyncConnection, errors
from psycopg.rows import AsyncRowFactory, tuple_row

from outbox.database import connection_options, quote_schema

log = logging.getLogger("outbox.relay")
T = TypeVar("T")
Params = Mapping[str, Any]

# These tables swing between empty and huge faster than their statistics do.
_PLANNER = {"enable_seqscan": "off", "enable_bitmapscan": "off", "jit": "off"}
_SET_SESSION = "".join(f"SET {name} = {value};" for name, value in _PLANNER.items())
_SET_LOCAL = "SELECT " + ", ".join(
    f"set_config('{name}', '{value}', true)" for name, value in _PLANNER.items()
)
_BEGIN_SCRIPT = ["SET TRANSACTION ISOLATION LEVEL READ COMMITTED", _SET_LOCAL]

# The last two are what a standby says.
TRANSIENT = (psycopg.OperationalError, errors.ReadOnlySqlTransaction, errors.FeatureNotSupported)


class LeaseLostError(Exception):
    """Another relay may own the lanes, or this is no longer the server that was read from."""


@functools.lru_cache(maxsize=256)
def _with_schema(query: str, schema: str) -> bytes:
    return query.format(schema=schema).encode()


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


class Clock:
    """The database's time in Unix seconds, never ahead of it, read without a query."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        return time.monotonic() + self._offset

    def adjust(self, database_time: float, asked_at: float) -> None:
        answered_at = time.monotonic()
        # Left alone while it is plausible, so that two readings compare truly.
        if not asked_at - 0.005 <= database_time - self._offset <= answered_at + 0.005:
            self._offset = database_time - answered_at


class Database:
    def __init__(self, url: str, schema: str, *, connections: int, timeout: float) -> None:
        self.schema = quote_schema(schema)
        self.failing_since: float | None = None
        self._options = connection_options(url)
        self._timeout = timeout
        self._epoch = 0
        self._slots = asyncio.Semaphore(connections)
        self._idle: list[tuple[AsyncConnection[Any], bool]] = []

    async def fetch(
        self,
        query: str,
        params: Params,
        *,
        rows: AsyncRowFactory[Any] = tuple_row,
        prepare: bool = False,
    ) -> list[Any]:
        """Runs one statement. `prepare` is for those whose plan suits tables of any size."""
        statement = _with_schema(query, self.schema)

        async def run(connection: AsyncConnection[Any], direct: bool) -> list[Any]:
            cursor = connection.cursor(binary=True, row_factory=rows)
            if direct:
                await cursor.execute(statement, params, prepare=prepare)
            else:
                async with connection.pipeline():
                    await connection.execute(_SET_LOCAL.encode())
                    await cursor.execute(statement, params)
            return await cursor.fetchall()

        return await self._until_done(run)

    async def transact(self, statements: Sequence[str], params: Params) -> list[Any]:
        """Runs the statements as one transaction, and returns the last one's rows."""
        script = ";".join([*_BEGIN_SCRIPT, *statements]).format(schema=self.schema).encode()

        async def run(connection: AsyncConnection[Any], direct: bool) -> list[Any]:
            given = {**params, "epoch": self._epoch}
            cursor = await AsyncClientCursor(connection).execute(script, given, prepare=False)
            while cursor.nextset():
                pass
            return await cursor.fetchall() if cursor.description else []

        return await self._until_done(run)

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop()[0].close()

    async def _until_done(self, run: Callable[[AsyncConnection[Any], bool], Awaitable[T]]) -> T:
        delay = 0.05
        while True:
            try:
                async with self._slots:
                    result = await self._attempt(run)
            except TRANSIENT as error:
                self._epoch += 1  # Lets the fence refuse this attempt, should it arrive late.
                if self.failing_since is None:
                    self.failing_since = time.monotonic()
                    log.warning("PostgreSQL is unavailable, retrying: %s", first_line(error))
                await self.close()
                await asyncio.sleep(delay)
                delay = min(delay * 2, 1.0)
            except psycopg.Error as error:
                if error.sqlstate == "OB001":
                    raise LeaseLostError from None
                raise
            else:
                if self.failing_since is not None:
                    self.failing_since = None
                    log.info("PostgreSQL is available again")
                return result

    async def _attempt(self, run: Callable[[AsyncConnection[Any], bool], Awaitable[T]]) -> T:
        if self._idle:
            connection, direct = self._idle.pop()
        else:
            connection, direct = await AsyncConnection.connect(**self._options), None
        # On a frozen link psycopg answers a cancellation by waiting for the server, so both the
        # timeout and a cancellation cut the socket instead.
        timer = asyncio.get_running_loop().call_later(self._timeout, _cut, connection)

        async def work() -> tuple[T, bool]:
            is_direct = await _set_up(connection) if direct is None else direct
            return await run(connection, is_direct), is_direct

        task = asyncio.ensure_future(work())
        try:
            await asyncio.wait([task])  # Not `shield`, whose failures Python 3.14 logs.
            result, direct = task.result()
        except BaseException:
            _cut(connection)
            await asyncio.gather(task, return_exceptions=True)
            await connection.close()
            raise
        finally:
            timer.cancel()
        self._idle.append((connection, direct))
        return result


async def _set_up(connection: AsyncConnection[Any]) -> bool:
    """Returns whether the session is ours alone. A pooler makes up the process id it announces."""
    # libpq reads 16 kB for each turn of the event loop until one large row has grown its buffer.
    await connection.execute("SELECT repeat(' ', 600000)")
    cursor = await connection.execute("SELECT pg_backend_pid()")
    if await cursor.fetchone() != (connection.info.backend_pid,):
        return False
    await connection.execute(
        f"{_SET_SESSION} SET plan_cache_mode = force_generic_plan;"
        "SET default_transaction_isolation = 'read committed'".encode()
    )
    connection.prepare_threshold = 0
    return True


def _cut(connection: AsyncConnection[Any]) -> None:
    with (
        contextlib.suppress(OSError, psycopg.Error),
        socket.socket(fileno=os.dup(connection.fileno())) as link,
    ):
        link.shutdown(socket.SHUT_RDWR)
