"""The loop that each relay runs in a thread. One of them at a time takes a turn."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING

import psycopg
from psycopg.types.json import Jsonb

from outbox.database import connect
from outbox.errors import NotMigratedError
from outbox.relay.admin.store import Store
from outbox.relay.retention import consumers, events, locks, receipts, unrouted
from outbox.relay.retention.periods import Periods

if TYPE_CHECKING:
    from outbox.relay.config import Config

__all__ = ["Housekeeper", "keep_house"]

log = logging.getLogger("outbox.relay")

_LIMIT_WAITS = """
SELECT set_config('lock_timeout', '2s', true) AS lock_timeout,
       set_config('statement_timeout', %(timeout)s, true) AS statement_timeout
"""

# BETWEEN, so that a clock that was set back does not stop the work.
_TAKE_TURN = """
UPDATE {schema}.housekeeping SET worked_at = now(), periods = %(periods)s
WHERE worked_at NOT BETWEEN now() - make_interval(secs => %(interval)s) AND clock_timestamp()
"""
_FOLD_IS_DUE = """
SELECT folded_at NOT BETWEEN now() - make_interval(secs => %(interval)s) AND now()
FROM {schema}.housekeeping
"""
_NOTE_FOLD = "UPDATE {schema}.housekeeping SET folded_at = now()"


def keep_house(config: "Config", stop: threading.Event) -> None:
    """Works until `stop` is set, through any outage of the database."""
    periods = Periods.of(config)
    while not stop.is_set():
        try:
            with connect(config.database_url.get_secret_value()) as connection:
                store = Store(connection, config.schema_name)
                Housekeeper(store, periods, config.database_timeout).run(stop)
        except (psycopg.Error, NotMigratedError) as error:
            log.log(_level(error), "Retention was interrupted and will try again: %s", error)
            stop.wait(_interval(periods))


def _level(error: Exception) -> int:
    """The relay itself reports an outage or missing tables, and a busy lock is no fault."""
    if isinstance(error, psycopg.errors.QueryCanceled):
        return logging.WARNING
    expected = isinstance(error, psycopg.OperationalError | NotMigratedError)
    return logging.DEBUG if expected else logging.WARNING


def _interval(periods: Periods) -> float:
    return min(5.0, max(0.25, min(periods.events, periods.inbox, periods.jobs) / 4))


class Housekeeper:
    def __init__(self, store: Store, periods: Periods, timeout: float) -> None:
        self._store = store
        self._periods = periods
        self._timeout = f"{min(timeout * 1000, 2**31 - 1):.0f}ms"
        self._interval = _interval(periods)

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            if not (self._locked(self._take_turn) and self.work(stop)):
                stop.wait(self._interval)
        # So that a replay finished by `outbox relay --drain` shows in `outbox status` at once.
        while self._locked(self._settle):
            pass

    def work(self, stop: threading.Event) -> bool:
        """Takes batches of each duty in rotation, for one turn. Returns whether any is left."""
        deadline = time.monotonic() + self._interval
        store, periods = self._store, self._periods
        duties: list[Callable[[], bool]] = [
            lambda: self._locked(lambda: events.sweep_kept(store, periods.events)),
            lambda: self._locked(lambda: events.advance_frontier(store, periods.events)),
            lambda: self._locked(lambda: unrouted.survey(store)),
            lambda: self._locked(self._settle),
            lambda: self._locked(lambda: receipts.merge_by_minute(store)[1]),
            lambda: self._locked(self._fold),
            lambda: self._locked(self._prune_marks),
            lambda: consumers.prune_jobs(store, periods.jobs) >= consumers.BATCH_ROWS,
        ]
        while duties:
            duties = [duty for duty in duties if not stop.is_set() and duty()]
            if time.monotonic() > deadline:
                break
        return bool(duties)

    def _locked(self, batch: Callable[[], bool]) -> bool:
        """Runs one batch in a transaction of its own, unless someone else is at work."""
        with self._store.transaction():
            self._store.execute(_LIMIT_WAITS, {"timeout": self._timeout})
            return locks.try_to_hold(self._store) and batch()

    def _take_turn(self) -> bool:
        turn = {"periods": Jsonb(asdict(self._periods)), "interval": self._interval}
        return bool(self._store.execute(_TAKE_TURN, turn).rowcount)

    def _settle(self) -> bool:
        return unrouted.settle_replayed(self._store)

    def _prune_marks(self) -> bool:
        return consumers.prune_marks(self._store, self._periods.inbox) >= consumers.BATCH_ROWS

    def _fold(self) -> bool:
        # Seldom, because it probes every receipt that still covers a kept event.
        interval = min(3_600.0, max(60.0, self._periods.events / 24))
        if not self._store.scalar(_FOLD_IS_DUE, {"interval": interval}):
            return False
        _, more = receipts.fold_emptied(self._store, self._periods.events)
        if not more:
            self._store.execute(_NOTE_FOLD)
        return more
