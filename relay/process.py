"""Runs a relay as this process's one job."""

import asyncio
import gc
import signal
import threading

import uvloop

from outbox.relay.config import Config
from outbox.relay.retention import keep_house
from outbox.relay.service import Relay
from outbox.relay.telemetry.wiring import observed_relay

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run_relay(config: Config, *, drain: bool = False) -> None:
    with observed_relay(config) as relay:
        stop = threading.Event()
        housekeeper = threading.Thread(target=keep_house, args=[config, stop], daemon=True)
        housekeeper.start()
        # Events are short-lived tuples without cycles. Looking for cycles every few hundred of
        # them would cost a tenth of the throughput.
        gc.freeze()
        gc.set_threshold(100_000, 10, 10)
        try:
            uvloop.run(_run(relay, drain))
        finally:
            stop.set()
            housekeeper.join(2.0)


async def _run(relay: Relay, drain: bool) -> None:
    loop = asyncio.get_running_loop()

    # Plain handlers outlast the loop, so a second signal cannot spoil the exit.
    def ask_to_stop(*_: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(relay.stop)

    for number in _SIGNALS:
        signal.signal(number, ask_to_stop)
    await relay.run(drain)
