"""Named benchmarks, and the records that they yield."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tests.bench import suites


@dataclass(frozen=True)
class Result:
    """One run of one row. `figures` are by column heading, with the unit; the first is charted."""

    row: str
    figures: dict[str, float]
    note: str = ""


@dataclass(frozen=True)
class Benchmark:
    name: str
    title: str
    run: Callable[..., Iterable[Result]]
    by_default: bool


_registered = {}


def benchmark(name, *, by_default=True):
    """Register a function from a `Bench` to one round's results. Its docstring is the title."""

    def register(run):
        assert name not in _registered, f"Two benchmarks are named {name}"
        _registered[name] = Benchmark(name, " ".join(run.__doc__.split()), run, by_default)
        return run

    return register


def benchmarks():
    for module in pkgutil.iter_modules(suites.__path__):
        importlib.import_module(f"{suites.__name__}.{module.name}")
    return _registered
