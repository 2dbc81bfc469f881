"""Adapters that kill the relay on one payload, and append the others to a file."""

import asyncio
import os
import signal

from outbox.adapters import Acknowledged, Adapter, BatchAdapter


def _deliver(messages):
    if any(message.payload == b"13" for message in messages):
        os.kill(os.getpid(), signal.SIGKILL)
    with open("arrived", "ab") as arrived:
        arrived.writelines(message.payload + b"\n" for message in messages)


class Deadly(Adapter):
    async def send(self, message):
        await asyncio.sleep(0.01)
        _deliver([message])
        return Acknowledged()


class DeadlyBatches(BatchAdapter):
    async def send_batch(self, messages, token=None):
        _deliver(messages)
        return {}
