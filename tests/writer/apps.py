"""Every kind of `tx` behind one synchronous interface, so that a test can run on them all."""

import asyncio
import inspect
from contextlib import contextmanager
from contextvars import copy_context

import psycopg
from sqlalchemy import NullPool, create_engine, make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import outbox

KINDS = [
    "psycopg",
    "async psycopg",
    "Session psycopg",
    "Session psycopg2",
    "Connection psycopg",
    "Connection psycopg2",
    "async Session psycopg",
    "async Session asyncpg",
    "async Connection psycopg",
    "async Connection asyncpg",
]


def engine_for(url, driver="psycopg", *, create=create_engine, **options):
    address = make_url(url).set(drivername=f"postgresql+{driver}")
    return create(address, **{"poolclass": NullPool} | options)


class App:
    def __init__(self, kind, url, *, autocommit=False, box=None):
        self.box = box or outbox.Outbox()
        self.is_async = kind.startswith("async")
        self.is_plain = kind.removeprefix("async ") == "psycopg"
        self._loop = asyncio.Runner()
        if self.is_plain:
            connection = psycopg.AsyncConnection if self.is_async else psycopg.Connection
            self.tx = self.wait(connection.connect(url, autocommit=autocommit))
            return
        engine = engine_for(
            url,
            kind.split()[-1],
            create=create_async_engine if self.is_async else create_engine,
            **({"isolation_level": "AUTOCOMMIT"} if autocommit else {}),
        )
        if "Session" in kind:
            self.tx = (AsyncSession if self.is_async else Session)(engine)
        else:
            self.tx = self.wait(engine.connect())

    def wait(self, result):
        async def finish():
            return await result

        return (
            self._loop.run(finish(), context=copy_context())
            if inspect.isawaitable(result)
            else result
        )

    def call(self, owner, name, *arguments, **options):
        """Calls the sync or the async form, whichever suits `tx`."""
        function = getattr(owner, f"a{name}" if self.is_async else name)
        return self.wait(function(self.tx, *arguments, **options))

    def emit(self, *arguments, **options):
        return self.call(self.box, "emit", *arguments, **options)

    def emit_many(self, events):
        return self.call(self.box, "emit_many", events)

    def claim(self, *arguments):
        return self.call(self.box.inbox, "claim", *arguments)

    def execute(self, statement):
        return self.wait(self.tx.execute(statement if self.is_plain else text(statement)))

    def commit(self):
        self.wait(self.tx.commit())

    def rollback(self):
        self.wait(self.tx.rollback())

    def close(self):
        self.wait(self.tx.close())
        self._loop.close()

    @contextmanager
    def savepoint(self, *, keep):
        if self.is_plain:
            self.execute("SAVEPOINT test")
            yield
            if not keep:
                self.execute("ROLLBACK TO test")
            self.execute("RELEASE test")
        else:
            nested = self.wait(self.tx.begin_nested())
            yield
            self.wait(nested.commit() if keep else nested.rollback())


def stored(sql, column="topic"):
    return [value for (value,) in sql.execute(f"SELECT {column} FROM outbox.event ORDER BY seq")]


def waiting_for_locks(sql):
    return sql.execute(
        "SELECT count(*) FROM pg_stat_activity"
        " WHERE datname = current_database() AND wait_event_type = 'Lock'"
    ).fetchone()[0]
