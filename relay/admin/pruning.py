"""Retention on demand."""

from dataclasses import dataclass, replace
from datetime import UTC, timedelta
from typing import TYPE_CHECKING

from outbox.relay.admin.changes import ChangeLog, Tally
from outbox.relay.retention import consumers, events, locks, receipts, unrouted
from outbox.relay.retention.periods import Periods

if TYPE_CHECKING:
    from outbox.relay.config import Config

__all__ = ["Pruned", "Pruning"]

_SETTINGS = {"retention", "inbox_retention", "job_retention"}
_RELAYS_PERIODS = "SELECT periods FROM {schema}.housekeeping"


@dataclass
class Pruned:
    events: int = 0
    kept: int = 0
    """Events that are old enough, but that somebody has not finished with."""
    inbox_marks: int = 0
    job_runs: int = 0
    receipts: int = 0
    """Merged away. A dry run does not count them."""


class Pruning(ChangeLog):
    def retention(self, config: "Config", *, older_than: float | None = None) -> Periods:
        """The periods in `config`, or the relays' own if it sets none: a missing file must not
        shorten them. `older_than`, in seconds, replaces the period for events."""
        recorded = None if _SETTINGS & config.model_fields_set else self.scalar(_RELAYS_PERIODS)
        periods = Periods(**recorded) if recorded else Periods.of(config)
        return periods if older_than is None else replace(periods, events=older_than)

    def prune(self, periods: Periods, *, dry_run: bool = False) -> Pruned:
        """Deletes everything that has expired, in the same short batches as a relay."""
        tally = Tally(self, "prune", older_than_seconds=periods.events)
        if dry_run:
            pruned = self._prune_events(periods.events, None)
            pruned.inbox_marks = consumers.count_marks(self, periods.inbox)
            pruned.job_runs = consumers.count_jobs(self, periods.jobs)
            return pruned
        for duty in (unrouted.settle_replayed, unrouted.survey):
            more = True
            while more:
                with self.transaction():
                    locks.hold(self)
                    more = duty(self)
        pruned = self._prune_events(periods.events, tally)
        while count := consumers.prune_marks(self, periods.inbox):
            pruned.inbox_marks += count
            tally.add(count)
        while count := consumers.prune_jobs(self, periods.jobs):
            pruned.job_runs += count
            tally.add(count)
        for merge in (receipts.merge_by_minute, lambda s: receipts.fold_emptied(s, periods.events)):
            more = True
            while more:
                with self.transaction():
                    locks.hold(self)
                    fewer, more = merge(self)
                pruned.receipts += fewer
        return pruned

    def _prune_events(self, period: float, tally: Tally | None) -> Pruned:
        """Without a tally it only counts."""
        cutoff = self.now().astimezone(UTC) - timedelta(seconds=period)
        pruned, place, more = Pruned(), events.Place(), True
        while more:
            with self.transaction():
                if tally:
                    locks.hold(self)
                batch = events.examine(self, place, cutoff)
                if tally:
                    events.delete(self, batch)
                    if batch.finished:
                        tally.add(len(batch.finished))
            pruned.events += len(batch.finished)
            pruned.kept += batch.examined - len(batch.finished)
            place, more = batch.end, batch.more
        return pruned
