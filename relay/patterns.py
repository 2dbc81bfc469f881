"""Patterns of topics and types, in which `*` stands for any run of characters."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

_LIKE = str.maketrans({"\\": "\\\\", "%": "\\%", "_": "\\_", "*": "%"})


def for_like(patterns: Iterable[str]) -> list[str]:
    """The same patterns for SQL's LIKE."""
    return [pattern.translate(_LIKE) for pattern in patterns]


def covering(pattern: str, others: Iterable[str]) -> str | None:
    """One of `others` that matches every topic that `pattern` does."""
    return next((other for other in others if fnmatchcase(pattern, other)), None)


def overlap(first: str, second: str) -> bool:
    if "*" not in first or "*" not in second:
        return fnmatchcase(first, second) or fnmatchcase(second, first)
    starts = sorted((pattern.partition("*")[0] for pattern in (first, second)), key=len)
    ends = sorted((pattern.rpartition("*")[2] for pattern in (first, second)), key=len)
    return starts[1].startswith(starts[0]) and ends[1].endswith(ends[0])
