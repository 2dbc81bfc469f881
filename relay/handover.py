"""Gets every relay off a destination's lanes, so that its routes or queues can be changed."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

from psycopg import Connection
from psycopg.errors import LockNotAvailable

from outbox.database import execute

# Enough for a call with the default timeout to finish.
_PATIENCE = 20.0

# Renewed while waiting, so that it lapses by itself if this process dies.
_ASK = """
UPDATE {schema}.destination SET handover_until = clock_timestamp() + interval '3 seconds'
WHERE id = ANY (%(destinations)s)
"""
_STILL_HELD = """
SELECT FROM {schema}.lane JOIN {schema}.lease ON token = owner
WHERE lane.destination = ANY (%(destinations)s) AND expires_at > clock_timestamp()
  AND server_started_at = pg_postmaster_start_time()
LIMIT 1
"""
# The update also locks the destinations against relays joining.
_CLEAR = "UPDATE {schema}.destination SET handover_until = NULL WHERE id = ANY (%(destinations)s)"
_LOCK_ROUTES = """
SET LOCAL idle_in_transaction_session_timeout = '30s';
SET LOCAL jit = off;
SET LOCAL lock_timeout = '1s';
LOCK TABLE {schema}.route IN EXCLUSIVE MODE;
SET LOCAL lock_timeout = DEFAULT
"""
_END_LEASES = "DELETE FROM {schema}.lease WHERE destination = ANY (%(destinations)s)"


@contextlib.contextmanager
def handed_over(
    connection: Connection[Any], schema: str, destinations: Sequence[int]
) -> Iterator[None]:
    """A transaction during which no relay works on the destinations, and routes stand still.

    Relays first get time to finish their sends, so nothing is repeated or put in doubt. Any that
    has not let go by then is fenced. All of them start afresh from the database afterwards.
    """
    params = {"destinations": list(destinations)}
    deadline = time.monotonic() + _PATIENCE
    while True:
        execute(connection, schema, _ASK, params)
        with connection.transaction():
            if _lock_routes(connection, schema) and (
                time.monotonic() > deadline
                or execute(connection, schema, _STILL_HELD, params).fetchone() is None
            ):
                fence(connection, schema, destinations)
                yield
                return
        time.sleep(0.05)


def _lock_routes(connection: Connection[Any], schema: str) -> bool:
    """Gives up before the request to relays can lapse."""
    with contextlib.suppress(LockNotAvailable), connection.transaction():
        execute(connection, schema, _LOCK_ROUTES)
        return True
    return False


def fence(connection: Connection[Any], schema: str, destinations: Sequence[int]) -> None:
    params = {"destinations": list(destinations)}
    execute(connection, schema, _CLEAR, params)
    execute(connection, schema, _END_LEASES, params)
