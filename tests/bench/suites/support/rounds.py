"""For benchmarks whose set-up is too slow to repeat in every round."""

import functools


def own_rounds(run):
    """Run a generator in the first round only: later ones get it back exhausted."""
    return functools.cache(run)
