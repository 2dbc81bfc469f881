"""Draws docs/status.svg from a real relay's troubles: `python -m tests.cli.picture`."""

import io
import re
import tempfile

import psycopg
from rich.console import Console
from rich.text import Text

import outbox
import outbox.migrations
from outbox.relay.admin import Admin
from tests.cli.terminal import terminal_output
from tests.http.fakes import LOST, Provider, Receiver
from tests.rig import wait_until
from tests.rig.docs import ROOT
from tests.rig.kafka import KafkaCluster
from tests.rig.postgres import Postgres
from tests.rig.relays import Relays


def place_orders(url):
    with psycopg.connect(url) as connection:
        orders = (outbox.Event("orders", {"id": n}, key=n % 500) for n in range(3_000))
        outbox.emit_many(connection, orders)
        charges = (outbox.Event("charges", {"amount": n}, key=n) for n in range(120))
        outbox.emit_many(connection, charges)
        outbox.emit(connection, "odrers", {})


def has_settled(status):
    states = [(d.pending, d.waiting, d.dead + d.in_doubt) for d in status.destinations.values()]
    return states == [(0, 5, 1), (0, 0, 1), (0, 0, 0)]


def real_status():
    with (
        tempfile.TemporaryDirectory() as folder,
        Postgres() as postgres,
        KafkaCluster() as kafka,
        Receiver() as crm,
        Provider("none") as payments,
        Relays(folder) as relays,
    ):
        url = postgres.create_database()
        outbox.migrations.migrate(url)
        kafka.create_topic("orders", name="orders")
        crm.respond = lambda request: 422 if request.json["data"]["id"] == 7 else None
        payments.script(LOST)
        stream = {"type": "kafka", "topics": ["orders"]}
        destinations = {
            "stream": stream | {"bootstrap_servers": kafka.bootstrap_servers},
            "crm": crm.destination(topics=["orders"], retry={"max_attempts": 1}),
            "payments": payments.destination(topics=["charges"]),
        }
        relays.start({"database_url": url, "destinations": destinations})
        place_orders(url)
        with Admin.connect(url) as admin:
            wait_until(admin.status, 90, matches=has_settled)
        return terminal_output("status", env={"OUTBOX_DATABASE_URL": url, "TZ": "UTC"})


def as_svg(output):
    screen = Console(record=True, width=80, file=io.StringIO())
    screen.print(Text.from_ansi(output.rstrip()))
    # Without its web fonts the picture needs nothing from the network.
    return re.sub(
        r"\s*@font-face \{.*?\}", "", screen.export_svg(title="outbox status"), flags=re.S
    )


if __name__ == "__main__":
    (ROOT / "docs/status.svg").write_text(as_svg(real_status()))
