"""Runs the rare jobs that need a blocking connection, without holding up the loop or the exit."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, TypeVar

from psycopg import Connection

from outbox.adapters.threads import in_thread
from outbox.database import connect
from outbox.relay.config import Config
from outbox.relay.db import TRANSIENT, first_line

log = logging.getLogger("outbox.relay")
T = TypeVar("T")

# libpq gives a failed connection no code. Waiting cannot mend these.
_WRONG_ADDRESS = ("authentication failed", "does not exist", "no password supplied")


async def with_connection(
    config: Config, job: Callable[[Connection[Any]], T], *, patient: bool = True
) -> T:
    """If `patient`, it waits for as long as PostgreSQL is unavailable."""

    def run() -> T:
        with connect(config.database_url.get_secret_value()) as connection:
            return job(connection)

    reported = None
    while True:
        try:
            return await in_thread(run)
        except TRANSIENT as error:
            problem = first_line(error)
            if not patient or any(words in problem for words in _WRONG_ADDRESS):
                raise
            if problem != reported:
                log.warning("PostgreSQL is unavailable, retrying: %s", reported := problem)
            await asyncio.sleep(0.5)
