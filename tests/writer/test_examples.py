"""The manual's examples and recipes, run as they are written."""

import asyncio
import subprocess
import sys
from contextlib import ExitStack

import httpx
import psycopg
from confluent_kafka import Producer
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from outbox.relay.demo.process import Child, reserve_port
from outbox.schemas.webhooks import standard_body
from outbox.testing import emitted
from tests.rig import wait_until
from tests.rig.docs import ROOT, code_block, code_blocks
from tests.rig.relays import environment
from tests.writer.apps import engine_for, stored
from tests.writer.test_received import MESSAGE, SECRET, record, signed
from tests.writer.test_session import Base, Order

SHOP = ROOT / "docs/examples/shop"


def test_the_shop_counts_each_committed_order_once(blank_db, kafka, relays, cli, tmp_path):
    topic, port = kafka.create_topic(name="shop.orders"), reserve_port()
    env = {"DATABASE_URL": blank_db, "KAFKA_SERVERS": kafka.bootstrap_servers}
    with ExitStack() as stack:
        sql = stack.enter_context(psycopg.connect(blank_db, autocommit=True))

        def start(name, *arguments):
            command = [sys.executable, "-B", *map(str, arguments)]
            child = Child(command, tmp_path / name, env=environment(env), cwd=SHOP)
            stack.callback(child.kill)
            return child

        def order(product, quantity):
            body = {"product": product, "quantity": quantity}
            return httpx.post(
                f"http://127.0.0.1:{port}/orders", json=body, timeout=30, trust_env=False
            ).status_code

        sql.execute((SHOP / "tables.sql").read_text())
        cli("migrate", env=env, cwd=SHOP, check=True)
        shop = start("shop", "-m", "uvicorn", "shop:app", "--port", port)
        sales = start("sales", "sales.py")
        relays.start(SHOP / "outbox.toml", env=env)
        wait_until(lambda: shop.log, 60, matches=lambda log: "running on" in log)
        orders = [("tea", 2), ("tea", 9), ("coffee", 1), ("tea", 3)]
        assert [order(*each) for each in orders] == [201, 409, 201, 201]

        again = Producer({"bootstrap.servers": kafka.bootstrap_servers})
        for message in kafka.wait_for(topic, 3):
            assert dict(message.headers())["ce_dataschema"] == b"urn:outbox:schema:order.placed:1"
            again.produce(topic, message.value(), message.key(), headers=message.headers())
        assert again.flush(30) == 0
        wait_until(lambda: sales.log, 60, matches=lambda log: log.count("skipped") == 3)
        assert dict(sql.execute("TABLE sales").fetchall()) == {"tea": 5, "coffee": 1}
        assert len(kafka.read(topic)) == 6


def test_django(blank_db):
    command = [sys.executable, "-m", "tests.writer.django_shop", blank_db]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_trigger(sql):
    sql.execute("CREATE TABLE customers (id int PRIMARY KEY, name text)")
    sql.execute(code_block("docs/recipes.md", "CREATE TRIGGER"))
    sql.execute("INSERT INTO customers VALUES (1, 'é')")
    with sql.transaction(force_rollback=True):
        sql.execute("UPDATE customers SET name = 'undone'")
    sql.execute("UPDATE customers SET id = 2; DELETE FROM customers")
    assert [(event.key, event.type, event.json()) for event in emitted(sql)] == [
        ("1", "customer.saved", {"id": 1, "name": "é"}),
        ("1", "customer.deleted", None),
        ("2", "customer.saved", {"id": 2, "name": "é"}),
        ("2", "customer.deleted", None),
    ]


def test_writing(db, sql):
    Base.metadata.create_all(engine := engine_for(db))
    names = {"Session": Session, "engine": engine, "order": Order(id=7, state="new")}
    for block in code_blocks("docs/writing.md", "python"):
        exec(block, names)
    sql.execute(code_block("docs/writing.md", "SELECT"))
    assert stored(sql) == ["orders", "scans", *["prices"] * names["count"], "orders"]


def test_the_kafka_handler(db):
    invoices = []
    names = {
        "Session": Session,
        "engine": engine_for(db),
        "add_invoice": lambda _, order: invoices.append(order),
    }
    exec(code_block("docs/consuming.md", "from_kafka"), names)
    for _ in range(2):
        names["handle"](record(b'{"id": 7}', [("ce_id", b"1")]))
    assert invoices == [{"id": 7}]


def test_the_webhook_receiver(db):
    contacts = []

    async def add_contact(session, contact):
        contacts.append(contact)

    engine = engine_for(db, "asyncpg", create=create_async_engine)
    names = {
        "AsyncSession": AsyncSession,
        "engine": engine,
        "SECRET": SECRET,
        "add_contact": add_contact,
    }
    exec(code_block("docs/consuming.md", "from_webhook"), names)
    body = standard_body(MESSAGE)

    async def post(headers):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(names["app"])) as client:
            return (
                await client.post("http://crm/hooks", content=body, headers=headers)
            ).status_code

    assert [asyncio.run(post(h)) for h in ({}, signed(body), signed(body))] == [401, 200, 200]
    assert contacts == [{}]
