"""Each way to write an event. A form yields `transact(write)`: one order, and `write(tx)`."""

import itertools
import uuid
from contextlib import asynccontextmanager

import orjson
import psycopg
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import outbox
from tests.bench.backlog import TOPIC, TYPE, noise

ORDER = "INSERT INTO orders DEFAULT VALUES"
INSERT = "INSERT INTO outbox (id, topic, key, type, payload) VALUES (%s, %s, %s, %s, %s)"
_FUNCTION = "SELECT outbox.emit(%s, %s::text, key => %s, type => %s)"
_ORDER = sa.text(ORDER)
_INSERT = sa.text(INSERT % (":id", ":topic", ":key", ":type", ":payload"))
_PADDING = noise(234)
_numbers = itertools.count()


class Base(DeclarativeBase):
    pass


class OutboxRow(Base):
    __tablename__ = "outbox"
    seq: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[uuid.UUID]
    topic: Mapped[str]
    key: Mapped[str]
    type: Mapped[str]
    payload: Mapped[bytes]


def _event():
    n = next(_numbers)
    return str(n % 1000), {"n": n, "pad": _PADDING}


def _row():
    key, payload = _event()
    encoded = orjson.dumps(payload)
    return {"id": uuid.uuid4(), "topic": TOPIC, "key": key, "type": TYPE, "payload": encoded}


def _emit(tx, emit=outbox.emit):
    key, payload = _event()
    return emit(tx, TOPIC, payload, key=key, type=TYPE)


def _aemit(tx):
    return _emit(tx, outbox.aemit)


def _call_function(tx):
    key, payload = _event()
    tx.execute(_FUNCTION, [TOPIC, orjson.dumps(payload).decode(), key, TYPE])


def _insert(tx):
    return tx.execute(INSERT, list(_row().values()))


def _insert_with_sqlalchemy(tx):
    return tx.execute(_INSERT, _row())


def _add_row(session):
    session.add(OutboxRow(**_row()))


async def _add_row_async(session):
    _add_row(session)


@asynccontextmanager
async def plain(url):
    with psycopg.connect(url) as connection:

        async def transact(write):
            connection.execute(ORDER)
            if write:
                write(connection)
            connection.commit()

        yield transact


@asynccontextmanager
async def plain_async(url):
    async with await psycopg.AsyncConnection.connect(url) as connection:

        async def transact(write):
            await connection.execute(ORDER)
            if write:
                await write(connection)
            await connection.commit()

        yield transact


def engine_for(url):
    return sa.create_engine(sa.make_url(url).set(drivername="postgresql+psycopg"))


def with_sqlalchemy(open):
    @asynccontextmanager
    async def form(url):
        engine = engine_for(url)

        async def transact(write):
            with open(engine) as tx, tx.begin():
                tx.execute(_ORDER)
                if write:
                    write(tx)

        yield transact
        engine.dispose()

    return form


def with_asyncpg(open):
    @asynccontextmanager
    async def form(url):
        engine = create_async_engine(sa.make_url(url).set(drivername="postgresql+asyncpg"))

        async def transact(write):
            async with open(engine) as tx, tx.begin():
                await tx.execute(_ORDER)
                if write:
                    await write(tx)

        yield transact
        await engine.dispose()

    return form


def _connection(engine):
    return engine.connect()


# The form, its baseline's name, the baseline, and ours.
FORMS = {
    "psycopg": (plain, "an INSERT", _insert, _emit),
    "psycopg, async": (plain_async, "an INSERT", _insert, _aemit),
    "SQL function": (plain, "an INSERT", _insert, _call_function),
    "Connection": (with_sqlalchemy(_connection), "an INSERT", _insert_with_sqlalchemy, _emit),
    "AsyncConnection": (with_asyncpg(_connection), "an INSERT", _insert_with_sqlalchemy, _aemit),
    "Session": (with_sqlalchemy(Session), "an ORM row", _add_row, _emit),
    "AsyncSession": (with_asyncpg(AsyncSession), "an ORM row", _add_row_async, _aemit),
}
