"""Reaching the database that the user named.

The ledger is written once, as synchronous code. For an async engine that code runs in one of
SQLAlchemy's greenlets, where each wait yields to the event loop.
"""

import asyncio
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from sqlalchemy import Engine, NullPool, create_engine
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, async_sessionmaker
from sqlalchemy.orm import Session, sessionmaker
from sqlalchemy.util import await_only

from outbox.database import connection_options
from outbox.errors import ConfigError

__all__ = ["AsyncDatabase", "Database", "Sessions", "pause", "resolve"]

Database = str | Engine | sessionmaker[Any]
AsyncDatabase = str | AsyncEngine | async_sessionmaker[Any]
Sessions = Callable[[], Session | AsyncSession]


def resolve(
    database: Database | AsyncDatabase, *, is_async: bool, pooled: bool = False
) -> tuple[Engine, Sessions]:
    """With `pooled`, a URL gets an engine of its own, which the caller disposes of."""
    if isinstance(database, str):
        engine = (
            _create_engine(database, is_async, pool_size=1, max_overflow=-1, pool_pre_ping=True)
            if pooled
            else _shared_engine(database, is_async)
        )
        database = AsyncEngine(engine) if is_async else engine
    if isinstance(database, Engine):
        database = sessionmaker(database, expire_on_commit=False)
    elif isinstance(database, AsyncEngine):
        database = async_sessionmaker(database, expire_on_commit=False)
    bind = getattr(database, "kw", {}).get("bind")
    if is_async and isinstance(bind, AsyncEngine):
        return bind.sync_engine, database
    if not is_async and isinstance(bind, Engine):
        return bind, database
    kinds = "an AsyncEngine or async_sessionmaker" if is_async else "an Engine or sessionmaker"
    raise ConfigError(
        f"A run opens its own transactions. For {'an async' if is_async else 'a plain'} function, "
        f"give it a database URL, or {kinds} bound to one database."
    )


@lru_cache(maxsize=32)
def _shared_engine(url: str, is_async: bool) -> Engine:
    # Unpooled, so that it can be shared between event loops and across a fork.
    return _create_engine(url, is_async, poolclass=NullPool)


def _create_engine(url: str, is_async: bool, **pool: Any) -> Engine:
    return create_engine(
        "postgresql+psycopg_async://" if is_async else "postgresql+psycopg://",
        connect_args=connection_options(url) | {"autocommit": False},
        use_native_hstore=False,
        hide_parameters=True,
        **pool,
    )


def pause(engine: Engine, seconds: float) -> None:
    if engine.dialect.is_async:
        await_only(asyncio.sleep(seconds))
    else:
        time.sleep(seconds)
