"""Runs blocking calls away from the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

__all__ = ["in_thread"]

P = ParamSpec("P")
T = TypeVar("T")


def in_thread(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> "asyncio.Future[T]":
    """Unlike a pool's thread, this one neither delays exit nor others' work during an outage."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(call(*args, **kwargs))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="blocking-call", daemon=True).start()
    return asyncio.wrap_future(result)
