"""What arrived at one destination, against what was committed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

__all__ = ["Tally", "tally"]


@dataclass(frozen=True)
class Tally:
    arrived: int
    lost: int
    rolled_back: int
    out_of_order: int
    repeats: int

    def is_sound(self, *, may_repeat: bool) -> bool:
        wrong = self.lost + self.rolled_back + self.out_of_order
        return wrong == 0 and (may_repeat or self.repeats == 0)


def tally(customers: Mapping[int, int], arrivals: Sequence[int]) -> Tally:
    """`customers` has each committed order's customer. Order numbers rise with time."""
    firsts = dict.fromkeys(arrivals)
    committed = [order for order in firsts if order in customers]
    latest: dict[int, int] = {}
    out_of_order = 0
    for order in committed:
        if order < latest.get(customers[order], order):
            out_of_order += 1
        else:
            latest[customers[order]] = order
    return Tally(
        arrived=len(committed),
        lost=len(customers) - len(committed),
        rolled_back=len(firsts) - len(committed),
        out_of_order=out_of_order,
        repeats=len(arrivals) - len(firsts),
    )
