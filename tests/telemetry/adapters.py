"""A destination whose behaviour each event's key chooses."""

import time
from pathlib import Path

from outbox.adapters import Acknowledged, Adapter, Rejected, Unknown


class Scripted(Adapter):
    key_window = 0

    async def send(self, message):
        match message.key.split(":"):
            case ["reject"]:
                return Rejected("never")
            case ["doubt"]:
                return Unknown("no answer")
            case ["block", until]:
                while not Path(until).exists():  # noqa: ASYNC240
                    time.sleep(0.02)  # noqa: ASYNC251
        return Acknowledged()
