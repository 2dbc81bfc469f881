"""The locks under which "everyone has finished with this event" stays true.

Each batch of housekeeping holds them, and so does whoever creates a replay. They come
before the lock on a destination's queues, end with the transaction, and hold up no application.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from outbox.relay.admin.store import Store

__all__ = ["LIMIT_IDLING", "hold", "try_to_hold"]

# A client that freezes in mid-transaction must not keep its locks.
LIMIT_IDLING = "SET LOCAL idle_in_transaction_session_timeout = '10s'"

_KEY = "'{schema}.housekeeping'::regclass::oid::integer, 0"
_LOCK = f"SELECT pg_advisory_xact_lock({_KEY})"
_TRY_LOCK = f"SELECT pg_try_advisory_xact_lock({_KEY})"
# Routes change under an EXCLUSIVE lock, which this excludes.
_HOLD_ROUTES = "LOCK TABLE {schema}.route IN ROW SHARE MODE"


def hold(store: "Store") -> None:
    for statement in (LIMIT_IDLING, _LOCK, _HOLD_ROUTES):
        store.execute(statement)


def try_to_hold(store: "Store") -> bool:
    """Gives way to whoever has them or is waiting for them."""
    store.execute(LIMIT_IDLING)
    if not store.scalar(_TRY_LOCK):
        return False
    store.execute(_HOLD_ROUTES)
    return True
