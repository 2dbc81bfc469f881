"""Places orders, kills the relay midway, and counts what arrived."""

import base64
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import astuple
from pathlib import Path
from typing import Any

import orjson
import psycopg
from rich.console import Console
from rich.table import Table

import outbox
from outbox.database import connect
from outbox.errors import OutboxError
from outbox.migrations import migrate
from outbox.relay.demo.broker import Topic, embedded_topic, real_topic
from outbox.relay.demo.partners import Partners
from outbox.relay.demo.postgres import ThrowawayPostgres
from outbox.relay.demo.process import Child
from outbox.relay.demo.tally import tally

__all__ = ["run_demo"]

_ORDERS = 500
_CUSTOMERS = 20
_ROLL_BACK_EVERY = 10
_UNLUCKY_ORDER = 7
_PATIENCE = 90

_CREATE_ORDERS = "CREATE TABLE orders (id integer PRIMARY KEY, customer integer NOT NULL)"
_INSERT_ORDER = "INSERT INTO orders (id, customer) VALUES (%s, %s)"
_COMMITTED_ORDERS = "SELECT id, customer FROM orders"
_COUNT_UNSENT = "SELECT count(*) FROM outbox.event_state WHERE state <> 'sent'"


def run_demo(kafka: str | None) -> bool:
    """Tell the story on standard output, and return whether the counts bear it out."""
    console = Console(highlight=False, markup=False, soft_wrap=True)
    with ExitStack() as stack:
        topic = stack.enter_context(embedded_topic() if kafka is None else real_topic(kafka))
        postgres = stack.enter_context(ThrowawayPostgres())
        partners = stack.enter_context(
            Partners(stall_at=_ORDERS // 2, lose_reply_for=_UNLUCKY_ORDER)
        )
        migrate(postgres.url())
        database = stack.enter_context(closing(connect(postgres.url())))
        broker = "librdkafka's embedded broker" if kafka is None else f"the topic {topic.name}"
        console.print(f"1. Set up PostgreSQL, {broker}, a webhook and a payment API.")

        customers = _place_orders(database, topic.name)
        console.print(
            f"2. Placed {_ORDERS} orders: {len(customers)} committed, "
            f"{_ORDERS - len(customers)} rolled back."
        )

        first = _start_relay(postgres, topic, partners)
        stack.callback(first.kill)
        _wait_for(partners.midway.is_set, first)
        first.kill()
        partners.carry_on.set()
        console.print(f"3. Killed the relay with SIGKILL, {_unsent(database)} deliveries short.")

        second = _start_relay(postgres, topic, partners)
        stack.callback(second.kill)
        _wait_for(lambda: _unsent(database) == 0, second)
        second.send(signal.SIGTERM)
        second.wait()
        console.print("4. A second relay took over and finished.")

        records = [orjson.loads(value)["order"] for value in topic.read()]
        return _report(console, customers, records, partners)


def _place_orders(database: psycopg.Connection[Any], topic: str) -> dict[int, int]:
    database.execute(_CREATE_ORDERS)
    for order in range(1, _ORDERS + 1):
        customer = order // 3 % _CUSTOMERS
        with database.transaction(force_rollback=order % _ROLL_BACK_EVERY == 0):
            database.execute(_INSERT_ORDER, [order, customer])
            outbox.emit(database, topic, {"order": order}, key=str(customer), type="order.placed")
            outbox.emit(database, "charges", {"order": order, "amount": 1999}, key=str(customer))
    return dict(database.execute(_COMMITTED_ORDERS).fetchall())


def _start_relay(postgres: ThrowawayPostgres, topic: Topic, partners: Partners) -> Child:
    # The user's own settings would point this relay at their database and their collector.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OUTBOX_", "OTEL_"))}
    settings = {
        "DEMO_DATABASE_URL": postgres.url(),
        "DEMO_KAFKA": topic.bootstrap_servers,
        "DEMO_TOPIC": topic.name,
        "DEMO_PARTNERS": partners.url,
        "DEMO_SECRET": f"whsec_{base64.b64encode(os.urandom(24)).decode()}",
        "no_proxy": "127.0.0.1",
    }
    config = Path(__file__).with_name("outbox.toml")
    return Child(
        [sys.executable, "-P", "-m", "outbox", "relay", "--config", config],
        postgres.folder / "relay.log",
        env=inherited | settings,
    )


def _unsent(database: psycopg.Connection[Any]) -> int:
    [(count,)] = database.execute(_COUNT_UNSENT)
    return int(count)


def _wait_for(done: Callable[[], bool], relay: Child) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not done():
        if not relay.running or time.monotonic() > deadline:
            raise OutboxError(f"The relay did not finish. Its log ends:\n{relay.log[-2000:]}")
        time.sleep(0.1)


def _report(
    console: Console, customers: dict[int, int], records: list[int], partners: Partners
) -> bool:
    charged = list(partners.charges.values())
    rows = [
        ("Kafka records", tally(customers, records), True),
        ("Webhooks", tally(customers, partners.webhooks), True),
        ("Charges", tally(customers, charged), False),
    ]
    table = Table("", box=None, padding=(0, 1))
    for heading in ("Arrived", "Lost", "From a rollback", "Out of order", "Repeats"):
        table.add_column(heading, justify="right")
    for name, counts, _ in rows:
        table.add_row(name, *map(str, astuple(counts)))
    console.print()
    console.print(table, soft_wrap=False)
    console.print(
        f"\nThe reply to order {_UNLUCKY_ORDER}'s payment was lost. "
        f"Calls: {partners.payment_calls.count(_UNLUCKY_ORDER)}. "
        f"Charges: {charged.count(_UNLUCKY_ORDER)}.\n"
        "A record or webhook in flight at the kill is sent again, with the same id."
    )
    sound = all(counts.is_sound(may_repeat=may_repeat) for _, counts, may_repeat in rows)
    if sound:
        console.print("Nothing was lost, and nobody was charged twice.", style="bold green")
    else:
        console.print("FAILED: the counts above break a guarantee.", style="bold red")
    return sound
