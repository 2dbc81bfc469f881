"""`outbox status --watch`."""

import math
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta

import psycopg
from rich.console import Group
from rich.live import Live

from outbox.relay.admin import Admin, Status
from outbox.relay.cli import status_view
from outbox.relay.cli.output import cell, console, print_json, say, table
from outbox.relay.cli.times import format_duration
from outbox.relay.explain import explain

__all__ = ["keep_watching"]

_SAMPLES = 20
_BLOCKS, _ASCII_BLOCKS = "▁▂▃▄▅▆▇█", "_.-=*#"


def keep_watching(admin: Admin, interval: float, *, as_json: bool) -> None:
    """Redraws a terminal, and appends to anything else."""
    screen = console()
    blocks = _ASCII_BLOCKS if screen.options.ascii_only else _BLOCKS
    redraws = screen.is_interactive and not as_json
    history: deque[Status] = deque(maxlen=_SAMPLES)
    live = Live(console=screen, auto_refresh=False)
    try:
        with suppress(KeyboardInterrupt):
            for sample in _samples(admin, interval):
                if isinstance(sample, Status):
                    history.append(sample)
                view = [status_view.render(history[-1]), _graphs(history, blocks)]
                if redraws:
                    outage = [cell(sample, "red")] if isinstance(sample, str) else []
                    live.start()
                    live.update(Group(*view, *outage), refresh=True)
                elif isinstance(sample, str):
                    say(sample, err=True)
                elif as_json:
                    print_json(sample)
                else:
                    screen.print(*view, "")
                sys.stdout.flush()
    finally:
        live.stop()


def _samples(admin: Admin, interval: float) -> Iterator[Status | str]:
    """A status first. After that also a sentence, while the database is away."""
    window = timedelta(seconds=max(interval, 5))
    yield admin.status(rate_window=window)
    while True:
        time.sleep(interval)
        try:
            if admin.connection.closed:
                admin.reconnect()
            yield admin.status(rate_window=window)
        except psycopg.OperationalError as error:
            yield f"{explain(error)} Trying again."


def _graphs(history: Sequence[Status], blocks: str) -> Group:
    rows = []
    for name in history[-1].destinations:
        past = [status.destinations[name] for status in history if name in status.destinations]
        rates = [destination.sent_per_second for destination in past]
        lags = [destination.oldest_pending_seconds or 0 for destination in past]
        rows.append(
            [
                cell(name, "bold"),
                cell(_sparkline(rates, blocks), "green"),
                status_view.format_rate(max(rates)),
                cell(_sparkline(lags, blocks), "yellow"),
                format_duration(max(lags)),
            ]
        )
    return Group("", table(["", "Rate", ">Peak", "Lag", ">Peak"], rows)) if rows else Group()


def _sparkline(values: Sequence[float], blocks: str) -> str:
    """Only zero gets the lowest block."""
    peak = max(values) or 1
    heights = (math.ceil(max(value, 0) / peak * (len(blocks) - 1)) for value in values)
    return "".join(blocks[height] for height in heights).ljust(_SAMPLES)
