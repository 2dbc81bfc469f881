"""Waiting on a condition instead of sleeping."""

import time


def wait_until(condition, timeout=30, *, matches=bool, what=None, interval=0.02):
    """Call `condition` until its value `matches` (by default, is true), and return that value.

    `wait_until(count_rows, matches=lambda n: n == 3)` shows the last count when it fails.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not matches(value := condition()):
        if time.monotonic() > deadline:
            what = what or getattr(condition, "__qualname__", condition)
            raise AssertionError(f"Waited {timeout} s for {what}; the last value was {value!r}")
        time.sleep(interval)
    return value
