"""A base for adapters built on a library that blocks."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor

from outbox.adapters.outcomes import Outcome, Retry
from outbox.adapters.protocol import Adapter, Destination, SettingsT
from outbox.schemas.message import Message

__all__ = ["BlockingAdapter"]


class BlockingAdapter(Adapter[SettingsT]):
    """Runs `send_blocking` in up to `concurrency` threads.

    A thread cannot be interrupted, so give the library a timeout shorter than `timeout`.
    """

    def __init__(self, settings: SettingsT, destination: Destination) -> None:
        super().__init__(settings, destination)
        self.__threads = ThreadPoolExecutor(settings.concurrency, f"outbox-{destination.name}")
        self.__calls: dict[object, Future[Outcome]] = {}

    def send_blocking(self, message: Message) -> Outcome:
        """An exception, or overrunning `timeout`, counts as `Unknown`."""
        raise NotImplementedError

    async def send(self, message: Message) -> Outcome:
        # A call that the relay gave up on runs on. It must not be overtaken within its key.
        queue = message.id if message.key is None else (message.topic, message.key)
        if queue in self.__calls or len(self.__calls) >= self.settings.concurrency:
            return Retry("an earlier call overran its timeout and is still running", blameless=True)
        call = self.__calls[queue] = self.__threads.submit(self.send_blocking, message)
        call.add_done_callback(lambda _: self.__calls.pop(queue))
        return await asyncio.wrap_future(call)
