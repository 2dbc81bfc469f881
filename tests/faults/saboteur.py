"""The `outbox` command with traps, and perhaps a bug, patched in from outside.

`python -m tests.faults.saboteur ORDERS relay ...`. To set a trap, write its step, signal and
destination type to the file `ORDERS["trap"]`. The first relay to reach such a step renames the file
to `trap.PID` and signals itself.
"""

import asyncio
import functools
import json
import math
import os
import signal
import sys
import time
import uuid
from pathlib import Path

from outbox.adapters import Acknowledged
from outbox.adapters.api import ApiAdapter
from outbox.adapters.kafka import KafkaAdapter
from outbox.adapters.protocol import Destination
from outbox.adapters.webhook import WebhookAdapter
from outbox.relay import cli
from outbox.relay.db import Database
from outbox.relay.journal import Journal
from outbox.relay.journal_sql import FENCE
from outbox.relay.lease import Lease
from outbox.relay.pages import LEASE_HOLDS
from outbox.relay.progress import Progress
from outbox.relay.tenure import Tenure


def around(owner, name):
    """Replace a method by the decorated function, which gets the original first."""

    def replace(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: wrapper(original, *args, **options))

    return replace


def set_traps(trap, spared):
    def reach(step, destination=None):
        try:
            order = json.loads(trap.read_text())
            wanted = order["step"] == step and destination in (None, *order["destinations"])
            if wanted and (order["signal"] == signal.SIGSTOP or not spared):
                trap.rename(trap.with_suffix(f".{os.getpid()}"))
                os.kill(os.getpid(), order["signal"])
        except FileNotFoundError:
            pass

    async def send(original, adapter, *arguments):
        here = functools.partial(reach, destination=adapter.destination.name)
        here("before a send")
        timer = asyncio.get_running_loop().call_later(0.001, here, "during a send")
        try:
            outcome = await original(adapter, *arguments)
        finally:
            timer.cancel()
        if outcome == {} or isinstance(outcome, Acknowledged):
            here("after an ack")
        return outcome

    around(WebhookAdapter, "send")(send)
    around(ApiAdapter, "send")(send)
    around(KafkaAdapter, "send_batch")(send)

    @around(Journal, "flush")
    async def flush(original, journal):
        entries = await original(journal)
        if entries.sent:
            reach("after a receipt")
        return entries


def mark_before_acknowledgement():
    sends = set()

    @around(WebhookAdapter, "send")
    async def send(original, adapter, message):
        sends.add(asyncio.create_task(original(adapter, message)))
        return Acknowledged()


def close_holes_on_a_timeout():
    first_seen = {}

    @around(Progress, "note_writers")
    def note_writers(original, progress, writers, now):
        age = {name: time.time() - first_seen.setdefault(name, time.time()) for name in writers}
        original(progress, {name: xid for name, xid in writers.items() if age[name] < 0.4}, now)


def no_fencing():
    """A relay believes that its lanes are its own for good, and the database takes its word."""
    Lease.valid_until = property(lambda _: math.inf, lambda *_: None)

    @around(Tenure, "_follow")
    async def follow(original, tenure, standing):
        if standing.holds:
            await original(tenure, standing)

    @around(Database, "transact")
    def transact(original, database, statements, params):
        return original(database, [each for each in statements if each != FENCE], params)

    @around(Database, "fetch")
    def fetch(original, database, query, params, **options):
        return original(database, query.replace(LEASE_HOLDS, "true"), params, **options)


def new_key_on_retry():
    Destination.idempotency_key = lambda *_: str(uuid.uuid4())


if __name__ == "__main__":
    orders = json.loads(sys.argv.pop(1))
    if orders["bug"]:
        globals()[orders["bug"]]()
    set_traps(Path(orders["trap"]), orders["spared"])
    cli.main()
