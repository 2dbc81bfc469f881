"""Serves one destination for as long as the relay runs, under one lease after another."""

import asyncio
import contextlib
import gc
import logging
import time
from collections.abc import Callable
from functools import partial

from outbox.adapters import BatchAdapter
from outbox.relay.config import Config
from outbox.relay.db import Database, LeaseLostError
from outbox.relay.lease import Lease
from outbox.relay.policy import storable
from outbox.relay.rewind import RewoundError, recover
from outbox.relay.sender import AdapterError, Shared
from outbox.relay.tenure import Tenure
from outbox.relay.threads import with_connection
from outbox.relay.watcher import Watcher
from outbox.schemas.message import LANES

log = logging.getLogger("outbox.relay")

LEAVING_SECONDS = 2.0


class Worker:
    def __init__(self, config: Config, shared: Shared, db: Database, destination: int) -> None:
        self.shared = shared
        self.destination = destination
        self.tenure: Tenure | None = None
        self.finished = False
        self._config = config
        self._db = db
        self._name = shared.adapter.destination.name
        self._stopping = False

    @property
    def lanes_held(self) -> int:
        lease = self.tenure and self.tenure.lease
        return lease.lanes.bit_count() if lease and lease.valid_until > time.monotonic() else 0

    @property
    def breaker_open(self) -> bool:
        return self.shared.breaker.is_open

    @property
    def _exclusive(self) -> bool:
        """One relay is enough for such limits, and keeps them exactly."""
        adapter = self.shared.adapter
        if adapter.settings.rate_limit:
            return True
        if isinstance(adapter, BatchAdapter):
            return adapter.exactly_once
        return bool(adapter.settings.concurrency < LANES)

    def stop(self) -> None:
        self._stopping = True
        if self.tenure:
            self.tenure.stopping = True
            self.tenure.wake()

    async def run(self, relay: str, watcher: Watcher, on_join: Callable[[], None]) -> None:
        while not (self._stopping or self.finished):
            lease = Lease(self._db, self.destination)
            routes = await lease.join(relay, self._config.lease, exclusive=self._exclusive)
            self.tenure = Tenure(self.shared, lease, routes, watcher)
            self.tenure.stopping = self._stopping
            on_join()
            try:
                await self._serve(self.tenure)
            except RewoundError:
                schema = self._config.schema_name
                await with_connection(self._config, partial(recover, schema, self.destination))
            # Tracebacks tie a tenure's events into cycles, which are otherwise seldom looked for.
            gc.collect()

    async def _serve(self, tenure: Tenure) -> None:
        try:
            await tenure.run()
            self.finished = True
            if tenure.standing and tenure.standing.forgotten:
                log.warning(
                    "Destination %s was forgotten: remove it from the configuration", self._name
                )
        except LeaseLostError:
            if tenure.lease.lanes:
                log.warning("Destination %s: lost the lease, starting afresh", self._name)
        except AdapterError as error:
            self.shared.breaker.failed(storable(str(error)), certain=True)
        finally:
            # A relay that is out of time gives the database only a moment more.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LEAVING_SECONDS if self._stopping else None):
                    await self._leave(tenure)
            self.tenure = None

    async def _leave(self, tenure: Tenure) -> None:
        if tenure.journal.unconfirmed is None:
            with contextlib.suppress(LeaseLostError):
                await tenure.journal.flush()
        await tenure.lease.leave()
        if self.shared.adapter.key_window is not None:
            await tenure.journal.salvage()
