"""What the reader has passed and no receipt covers yet."""

from bisect import bisect_right
from collections.abc import Sequence
from operator import attrgetter

from outbox.relay.pages import seq_of
from outbox.relay.ranges import END, LaneRanges, Ranges, lanes_in
from outbox.schemas.message import Message

_lane_of = attrgetter("lane")
_time_of = attrgetter("time")


class PendingReceipts:
    def __init__(self) -> None:
        self.newest = ""
        """When the latest event that was read had been written."""
        self._passed = LaneRanges()
        self._unsettled: dict[int, int] = {}
        """The lane of each event that is neither acknowledged nor in `delivery`, by its `seq`."""
        self._highest_settled: dict[int, int] = {}
        """By lane, since the last receipts."""

    def add(self, lanes: int, ranges: Ranges) -> None:
        self._passed.add(lanes, ranges)

    def withhold(self, messages: Sequence[Message]) -> None:
        self._unsettled.update(zip(map(seq_of, messages), map(_lane_of, messages), strict=True))
        self.newest = max(self.newest, max(map(_time_of, messages), default=""))

    def settle(self, messages: Sequence[Message]) -> None:
        seqs = sorted(self._unsettled.keys() & map(seq_of, messages))
        for lane, seq in dict(zip(map(self._unsettled.pop, seqs), seqs, strict=True)).items():
            self._highest_settled[lane] = max(seq, self._highest_settled.get(lane, 0))

    def drop_lanes(self, lanes: int) -> None:
        self._passed.drop(lanes)
        self._unsettled = {s: lane for s, lane in self._unsettled.items() if not lanes >> lane & 1}

    def take(self) -> dict[int, Ranges]:
        """The ranges for each mask of lanes. They cover every settled event, and no other."""
        receipts = self._passed.take_each(self._coverable)
        self._highest_settled.clear()
        return receipts

    def _coverable(self, lanes: int) -> Ranges:
        if len(self._passed.groups) == 1:
            unsettled = sorted(self._unsettled)
        else:
            unsettled = sorted(s for s, lane in self._unsettled.items() if lanes >> lane & 1)
        highest = max(self._highest_settled.get(lane, 0) for lane in lanes_in(lanes))
        below = bisect_right(unsettled, highest)
        # Past this lie only others' events amid unsettled ones, which would take a range apiece.
        end = unsettled[below] if below < len(unsettled) else END
        return Ranges.span(0, end) - Ranges.of(unsettled[:below])
