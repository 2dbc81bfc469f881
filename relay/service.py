"""The relay: a worker for each destination, and the two loops that they share."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import Coroutine
from typing import Any

from psycopg import Connection

from outbox.migrations import require_current
from outbox.relay.breaker import Breaker
from outbox.relay.config import Config
from outbox.relay.db import Clock, Database
from outbox.relay.drain import until_drained
from outbox.relay.observer import Observer
from outbox.relay.preflight import check_database
from outbox.relay.route_plan import Recorded
from outbox.relay.routes import record_routes
from outbox.relay.sender import Shared
from outbox.relay.standing import read_standings
from outbox.relay.threads import with_connection
from outbox.relay.watcher import Watcher
from outbox.relay.worker import LEAVING_SECONDS, Worker

log = logging.getLogger("outbox.relay")

_TICK = 0.25
_CONNECTIONS = 6
# Bytes of events in hand: for one destination, for all together, and the least that one gets.
_MEMORY_EACH, _MEMORY_ALL, _MEMORY_LEAST = 20_000_000, 80_000_000, 2_000_000


class Relay:
    def __init__(self, config: Config, observer: Observer | None = None) -> None:
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self.workers: dict[str, Worker] = {}
        self._config = config
        self._observer = observer or Observer()
        self._clock = Clock()
        url, schema = config.database_url.get_secret_value(), config.schema_name
        self._db = Database(url, schema, connections=_CONNECTIONS, timeout=config.database_timeout)
        # Renewals never wait behind a slow read.
        timeout = min(config.database_timeout, max(config.lease, 5.0))
        self._leases_db = Database(url, schema, connections=1, timeout=timeout)
        self._watcher = Watcher(self._db, self._wake_workers)
        self._stop = asyncio.Event()
        self._joined = asyncio.Event()
        self._beat_at = time.monotonic()
        self._heard_at: float | None = None

    @property
    def ready(self) -> bool:
        """Its routes are recorded and the database answers. It need not hold any lanes."""
        heard = (
            self._heard_at is not None and time.monotonic() - self._heard_at < self._config.lease
        )
        return heard and not self._stop.is_set()

    def seconds_since_beat(self) -> float:
        return time.monotonic() - self._beat_at

    def stop(self) -> None:
        """Asks `run` to finish the sends in flight, hand over its lanes and return."""
        self._stop.set()

    async def run(self, drain: bool = False) -> None:
        tasks: list[asyncio.Task[Any]] = []

        def start(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
            tasks.append(task := asyncio.create_task(work))
            return task

        try:
            start(self._beat())
            stopped = start(self._stop.wait())
            starting = start(with_connection(self._config, self._start_up, patient=not drain))
            await _first_of([stopped, starting])
            if self._stop.is_set():
                return
            self._create_workers(starting.result())
            log.info(
                "Relay %s is serving %s", self.name, ", ".join(self.workers) or "no destinations"
            )
            loops = [start(self._coordinate()), start(self._watcher.run())]
            working = [start(self._serve(worker)) for worker in self.workers.values()]
            patience = self._config.database_timeout
            goal = [start(until_drained(self._db, self.workers, patience))] if drain else []
            try:
                await _first_of([stopped, *loops, *working, *goal])
            finally:
                await self._wind_down(working)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._db.close()
            await self._leases_db.close()

    def _start_up(self, connection: Connection[Any]) -> dict[str, Recorded]:
        require_current(connection, self._config.schema_name)
        check_database(connection, self._config.schema_name)
        return record_routes(connection, self._config)

    def _create_workers(self, records: dict[str, Recorded]) -> None:
        suspects = asyncio.Lock()
        for name, record in records.items():
            adapter = self._config.adapter(name, record.identity)
            breaker = Breaker(name, adapter.settings.retry, self._clock)
            memory = max(min(_MEMORY_EACH, _MEMORY_ALL // len(records)), _MEMORY_LEAST)
            shared = Shared(adapter, breaker, self._clock, self._observer, suspects, memory)
            self.workers[name] = Worker(self._config, shared, self._db, record.id)

    async def _serve(self, worker: Worker) -> None:
        await worker.run(self.name, self._watcher, self._joined.set)
        await self._stop.wait()  # A forgotten destination does not end the relay.

    async def _wind_down(self, working: list[asyncio.Task[Any]]) -> None:
        self.stop()
        for worker in self.workers.values():
            worker.stop()
        if working:
            grace = self._config.shutdown_timeout
            done, late = await asyncio.wait(
                working, timeout=max(grace - LEAVING_SECONDS, grace / 2)
            )
            if late:
                log.warning("Stopping without an answer to every send. They will be taken over")
            for task in done:
                task.result()

    async def _coordinate(self) -> None:
        while True:
            self._joined.clear()
            tenures = {
                w.tenure.lease.token: (w.tenure, w) for w in self.workers.values() if w.tenure
            }
            leases = {token: (t.lease, w.shared.breaker) for token, (t, w) in tenures.items()}
            standings = await read_standings(
                self._leases_db, self._clock, leases, self._config.lease
            )
            self._heard_at = time.monotonic()
            for token, standing in standings.items():
                tenure, _ = tenures[token]
                tenure.standing = standing
                tenure.wake()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._joined.wait(), min(_TICK, self._config.lease / 5))

    async def _beat(self) -> None:
        while True:
            self._beat_at = time.monotonic()
            await asyncio.sleep(1.0)

    def _wake_workers(self) -> None:
        for worker in self.workers.values():
            if worker.tenure:
                worker.tenure.wake()


async def _first_of(tasks: list[asyncio.Task[Any]]) -> None:
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()
