"""Finds the transaction behind whatever the application passes as `tx`.

A driver's module is imported when its first connection is seen. Async calls run the same code as
sync ones, in a greenlet that awaits at each statement, as SQLAlchemy's own async API does.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, cast

from outbox.drivers.base import Transaction
from outbox.errors import TransactionError

if TYPE_CHECKING:
    import psycopg
    from sqlalchemy import Connection
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
    from sqlalchemy.orm import Session, scoped_session

__all__ = ["AsyncTx", "SyncTx", "Transaction", "run_async", "transaction_of"]

T = TypeVar("T")


class DjangoConnection(Protocol):
    def ensure_connection(self) -> None: ...


SyncTx: TypeAlias = (
    "Session | scoped_session[Any] | Connection | psycopg.Connection[Any] | DjangoConnection"
)
AsyncTx: TypeAlias = (
    "AsyncSession | async_scoped_session[Any] | AsyncConnection | psycopg.AsyncConnection[Any]"
)

# By a class's package and name: the module here, its function, and whether the class is async.
_OPENERS = {
    ("sqlalchemy", "Session"): ("alchemy", "from_session", False),
    ("sqlalchemy", "scoped_session"): ("alchemy", "from_scoped_session", False),
    ("sqlalchemy", "Connection"): ("alchemy", "AlchemyTransaction", False),
    ("sqlalchemy", "AsyncSession"): ("alchemy", "from_async_session", True),
    ("sqlalchemy", "async_scoped_session"): ("alchemy", "from_async_scoped_session", True),
    ("sqlalchemy", "AsyncConnection"): ("alchemy", "from_async_connection", True),
    ("psycopg", "Connection"): ("plain", "PsycopgTransaction", False),
    ("psycopg", "AsyncConnection"): ("plain_async", "AsyncPsycopgTransaction", True),
    ("django", "ConnectionProxy"): ("plain", "DjangoTransaction", False),
    ("django", "BaseDatabaseWrapper"): ("plain", "DjangoTransaction", False),
}


def transaction_of(tx: SyncTx, *, writes: bool = True) -> Transaction:
    return _open(tx, False, writes)


async def run_async(
    tx: AsyncTx, work: Callable[[Transaction], T], *, writes: bool = True, reads: bool = True
) -> T:
    """Without `reads`, `work` only executes statements, and looks at none of their rows."""
    tx_class: type = tx.__class__
    if not reads and (run_unread := getattr(_opener(tx_class, True), "run_unread", None)):
        return cast(T, await run_unread(tx, work))

    from sqlalchemy.util import greenlet_spawn

    return await greenlet_spawn(lambda: work(_open(tx, True, writes)))


def _open(tx: Any, awaited: bool, writes: bool) -> Transaction:
    transaction = _opener(tx.__class__, awaited)(tx)
    if writes:
        transaction.require_open()
    return transaction


@cache
def _opener(tx_class: type, awaited: bool) -> Callable[[Any], Transaction]:
    name = f"{tx_class.__module__.partition('.')[0]}'s {tx_class.__name__}"
    for base in tx_class.__mro__:
        if found := _OPENERS.get((base.__module__.partition(".")[0], base.__name__)):
            break
    else:
        raise TransactionError(
            f"`tx` cannot be {name}. Pass the SQLAlchemy Session or Connection, psycopg 3 "
            "connection or Django connection that holds your transaction."
        )
    module, function, is_async = found
    if is_async and not awaited:
        raise TransactionError(
            f"{name} is async. Await the async form of this call: aemit, aemit_many or aclaim."
        )
    if awaited and not is_async:
        raise TransactionError(
            f"{name} is not async. Use the plain form of this call: emit, emit_many or claim."
        )
    opener: Callable[[Any], Transaction] = getattr(import_module(f"{__name__}.{module}"), function)
    return opener
