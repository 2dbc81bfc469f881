"""What is left to read of the log, and when a gap in it may be given up.

`seq` is drawn at insert, so a gap is either an open transaction or a rollback. A writer locks the
table before it draws a value and keeps the lock until its commit is visible. So a gap can only be
filled by a writer that appears in every listing of lock holders made since a higher value was seen.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from outbox.relay.ranges import END, LaneRanges, Ranges

# Shorter transactions end so soon that reading their gaps is cheaper than setting them aside.
_LONG_OPEN_SECONDS = 0.5


@dataclass(slots=True)
class _Watch:
    below: int
    writers: frozenset[str]


class Progress:
    def __init__(self) -> None:
        self.unread = LaneRanges()
        self.top = 0
        """Every value below this is known to have been drawn."""
        self._watches: list[_Watch] = []
        self._open_since: dict[str, float] = {}
        self._long_open: dict[str, int] = {}
        self._aside: dict[frozenset[int], list[dict[int, Ranges]]] = {}

    @property
    def has_gaps(self) -> bool:
        return any(held.bounds[0] < self.top for held in self.unread.groups.values())

    @property
    def awaited_xids(self) -> list[int]:
        """A read may leave out the gaps set aside only if its snapshot has all of these running."""
        return list(frozenset[int]().union(*self._aside))

    def add_lanes(self, lanes: int, receipts: Mapping[int, Ranges]) -> None:
        """Starts on `lanes`, given what each mask of lanes has receipts for."""
        done = LaneRanges()
        for mask, covered in receipts.items():
            self.top = max(self.top, covered.bounds[-1])
            done.add(mask & lanes, covered)
        for mask, covered in done.groups.items():
            self.unread.add(mask, Ranges.span() - covered)
            lanes &= ~mask
        self.unread.add(lanes, Ranges.span())

    def drop_lanes(self, lanes: int) -> None:
        self._restore(list(self._aside))
        self.unread.drop(lanes)

    def note_writers(self, writers: Mapping[str, int | None], now: float) -> None:
        """Takes a listing of the lock holders, with the xid of each that is still running."""
        self._open_since = {name: self._open_since.get(name, now) for name in writers}
        self._long_open = {
            name: xid
            for name, xid in writers.items()
            if xid is not None and now - self._open_since[name] >= _LONG_OPEN_SECONDS
        }
        # PostgreSQL can rename a prepared transaction, so one of these may be any earlier writer.
        renamed = {name for name in writers if name.startswith("-1/") or name.endswith("/0")}
        reach: dict[frozenset[str], int] = {}
        for watch in [*self._watches, _Watch(self.top, frozenset(writers))]:
            reach[watch.writers.intersection(writers) | renamed] = watch.below
        self._watches = [_Watch(below, names) for names, below in reach.items()]
        running = set(writers.values())
        self._restore([xids for xids in self._aside if not xids <= running])

    def note_read(self, seen: Ranges, end: int = END) -> list[dict[int, Ranges]]:
        """Takes a read that found `seen` among the unread values below `end`.

        Returns what the lanes are thereby done with: `seen`, and the gaps now proven dead.
        """
        if seen:
            self.top = max(self.top, seen.bounds[-1])
        finished = [self.unread.take(seen)]
        for watch in self._watches if self.has_gaps else ():
            gaps = Ranges.span(0, min(watch.below, end))
            if not watch.writers:
                finished.append(self.unread.take(gaps))
            elif watch.writers <= self._long_open.keys() and (aside := self.unread.take(gaps)):
                xids = frozenset(self._long_open[name] for name in watch.writers)
                self._aside.setdefault(xids, []).append(aside)
        return finished

    def _restore(self, awaited: list[frozenset[int]]) -> None:
        parts: dict[int, list[Ranges]] = {}
        for xids in awaited:
            for aside in self._aside.pop(xids):
                for mask, gaps in aside.items():
                    parts.setdefault(mask, []).append(gaps)
        for mask, many in parts.items():
            self.unread.add(mask, Ranges.union(many))
