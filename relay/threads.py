"""Runs the rare jobs that need a blocking connection, without holding up the loop or the exit."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from psycopg import Connection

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

    def run(future: Future[T]) -> None:
        future.set_running_or_notify_cancel()
        try:
            with connect(config.database_url.get_secret_value()) as connection:
                result = job(connection)
            future.set_result(result)
        except Exception as error:
            future.set_exception(error)

    reported = None
    while True:
        future: Future[T] = Future()
        threading.Thread(target=run, args=[future], daemon=True).start()
        try:
            return await asyncio.wrap_future(future)
        except TRANSIENT as error:
            problem = first_line(error)
            if not patient or any(words in problem for words in _WRONG_ADDRESS):
                raise
            if problem != reported:
                log.warning("PostgreSQL is unavailable, retrying: %s", reported := problem)
            await asyncio.sleep(0.5)
