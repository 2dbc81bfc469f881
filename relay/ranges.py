"""Sets of `seq` values, alone and per lane."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from outbox.schemas.message import LANES

END = 2**63 - 1
ALL_LANES = 2**LANES - 1


def lanes_in(mask: int) -> list[int]:
    return [lane for lane in range(LANES) if mask >> lane & 1]


@dataclass(frozen=True, slots=True)
class Ranges:
    """Half-open ranges as their ascending bounds: (1, 4, 7, 8) holds 1, 2, 3 and 7."""

    bounds: tuple[int, ...] = ()

    @classmethod
    def span(cls, start: int = 0, end: int = END) -> "Ranges":
        return cls((start, end) if start < end else ())

    @classmethod
    def of(cls, seqs: Sequence[int]) -> "Ranges":
        """From distinct values in ascending order."""
        if seqs and seqs[-1] - seqs[0] + 1 == len(seqs):
            return cls((seqs[0], seqs[-1] + 1))
        bounds: list[int] = []
        for seq in seqs:
            if bounds and bounds[-1] == seq:
                bounds[-1] = seq + 1
            else:
                bounds += (seq, seq + 1)
        return cls(tuple(bounds))

    @classmethod
    def parse(cls, multirange: str) -> "Ranges":
        """From PostgreSQL's text for an int8multirange with no unbounded end."""
        return cls(tuple(map(int, re.findall(r"\d+", multirange))))

    @classmethod
    def union(cls, parts: Iterable["Ranges"]) -> "Ranges":
        bounds: list[int] = []
        for start, end in sorted(pair for part in parts for pair in part):
            if not bounds or start > bounds[-1]:
                bounds += (start, end)
            elif end > bounds[-1]:
                bounds[-1] = end
        return cls(tuple(bounds))

    @property
    def count(self) -> int:
        return sum(self.bounds[1::2]) - sum(self.bounds[::2])

    def __str__(self) -> str:
        return "{" + ",".join([f"[{start},{end})" for start, end in self]) + "}"

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.bounds[::2], self.bounds[1::2], strict=True)

    def __bool__(self) -> bool:
        return bool(self.bounds)

    def __contains__(self, seq: int) -> bool:
        return bisect_right(self.bounds, seq) % 2 == 1

    def __or__(self, other: "Ranges") -> "Ranges":
        return Ranges.union((self, other)) if self and other else self or other

    def __and__(self, other: "Ranges") -> "Ranges":
        return self._within(other)

    def __sub__(self, other: "Ranges") -> "Ranges":
        edges = (0, *other.bounds, END)
        return self._within(zip(edges[::2], edges[1::2], strict=True)) if other else self

    def _within(self, windows: Iterable[tuple[int, int]]) -> "Ranges":
        bounds: list[int] = []
        for start, end in windows:
            if start < end:
                first, last = bisect_right(self.bounds, start), bisect_left(self.bounds, end)
                bounds += (start,) * (first % 2) + self.bounds[first:last] + (end,) * (last % 2)
        return Ranges(tuple(bounds))


class LaneRanges:
    """A `Ranges` for each lane. Lanes with equal ranges share an entry, keyed by their bit mask."""

    def __init__(self) -> None:
        self.groups: dict[int, Ranges] = {}

    def __bool__(self) -> bool:
        return bool(self.groups)

    def add(self, lanes: int, ranges: Ranges) -> None:
        entries = []
        for mask, held in self.groups.items():
            entries.append((mask & ~lanes, held))
            if mask & lanes:
                entries.append((mask & lanes, held | ranges))
            lanes &= ~mask
        self._regroup([*entries, (lanes, ranges)])

    def drop(self, lanes: int) -> None:
        self._regroup([(mask & ~lanes, held) for mask, held in self.groups.items()])

    def take(self, ranges: Ranges) -> dict[int, Ranges]:
        """Removes `ranges` from every lane, and returns what each entry lost."""
        return self.take_each(lambda _: ranges)

    def take_each(self, ranges_for: Callable[[int], Ranges]) -> dict[int, Ranges]:
        """The same, with the ranges that the function gives for each entry's mask."""
        groups = self.groups.items()
        taken = {mask: part for mask, held in groups if (part := held & ranges_for(mask))}
        if taken:
            self._regroup([(mask, held - taken.get(mask, Ranges())) for mask, held in groups])
        return taken

    def of_any_lane(self) -> Ranges:
        first, *others = self.groups.values() or [Ranges()]
        return Ranges.union([first, *others]) if others else first

    def holds(self, lane: int, seq: int) -> bool:
        return any(mask >> lane & 1 and seq in held for mask, held in self.groups.items())

    def _regroup(self, entries: list[tuple[int, Ranges]]) -> None:
        masks: dict[Ranges, int] = {}
        for mask, held in entries:
            if mask and held:
                masks[held] = masks.get(held, 0) | mask
        self.groups = {mask: held for held, mask in masks.items()}
