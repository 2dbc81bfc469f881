"""The SQL of docs/moving.md."""

import re
import tomllib
from concurrent.futures import ThreadPoolExecutor

import psycopg

import outbox
from outbox.relay.config import load_config
from tests.rig import wait_until
from tests.rig.docs import code_block

PAGE = "docs/moving.md"
ROUTER_TABLE = """CREATE TABLE outbox (
    id uuid PRIMARY KEY, aggregatetype varchar(255), aggregateid varchar(255), type varchar(255),
    payload jsonb)"""
ROUTER_INSERT = """INSERT INTO outbox VALUES (
    gen_random_uuid(), 'orders', '7', 'placed', jsonb_build_object('n', %s::int)) RETURNING id"""
OWN_TABLE = """CREATE TABLE outbox (
    id bigserial PRIMARY KEY, topic text, key text, type text, payload jsonb,
    sent_at timestamptz)"""
OWN_INSERT = """INSERT INTO outbox (topic, key, type, payload)
    VALUES ('orders', '7', 'placed', jsonb_build_object('n', %s::int))"""
READ_SLOT = """SELECT data FROM pg_logical_slot_get_binary_changes(
    'debezium', NULL, NULL, 'proto_version', '1', 'publication_names', 'dbz_publication')"""
EVENTS = """SELECT (convert_from(payload, 'UTF8')::json ->> 'n')::int, headers ->> 'legacy-id'
    FROM outbox.event WHERE (topic, key, type) = ('orders', '7', 'placed') ORDER BY seq"""


def cut_beside_a_writer(url, sql, script, insert, n):
    """Event `n` is written before the cut starts, and commits while the cut waits for its lock."""
    waiting = """SELECT FROM pg_stat_activity
                 WHERE datname = current_database() AND wait_event_type = 'Lock'"""
    with (
        ThreadPoolExecutor() as threads,
        psycopg.connect(url, autocommit=True) as operator,
        psycopg.connect(url) as writer,
    ):
        writer.execute(insert, [n])
        cut = threads.submit(operator.execute, script)
        wait_until(lambda: sql.execute(waiting).fetchall() or cut.done())
        writer.commit()
        cut.result()


def emit(sql, n):
    with sql.transaction():
        outbox.emit(sql, "orders", {"n": n}, key="7", type="placed")


def test_each_event_goes_to_either_debezium_or_the_relay(new_postgres):
    url = new_postgres({"wal_level": "logical"}).create_database()
    with psycopg.connect(url, autocommit=True) as sql:
        sql.execute(f"{ROUTER_TABLE}; CREATE PUBLICATION dbz_publication FOR ALL TABLES")
        sql.execute("SELECT pg_create_logical_replication_slot('debezium', 'pgoutput')")
        outbox.migrations.migrate(url, schema="outbox")
        sql.execute(ROUTER_INSERT, [1])
        cut_beside_a_writer(url, sql, code_block(PAGE, "CREATE PUBLICATION"), ROUTER_INSERT, 2)
        (old_id,) = sql.execute(ROUTER_INSERT, [3]).fetchone()
        emit(sql, 4)

        finished = code_block(PAGE, "confirmed_flush_lsn")
        assert sql.execute(finished).fetchone() == (False,)
        published = b"".join(data for (data,) in sql.execute(READ_SLOT))
        assert re.findall(rb'"n": ?(\d)', published) == [b"1", b"2"]
        assert b"cutover" in published.rpartition(b'"n"')[2]
        assert sql.execute(finished).fetchone() == (True,)
        assert sql.execute(EVENTS).fetchall() == [(3, str(old_id)), (4, None)]

        sql.execute(code_block(PAGE, "pg_drop_replication_slot"))
        assert sql.execute("SELECT FROM pg_replication_slots").fetchall() == []


def test_unsent_rows_of_a_hand_written_table_come_first(db, sql):
    sql.execute(OWN_TABLE)
    for n in 1, 2, 3:
        sql.execute(OWN_INSERT, [n])
    sql.execute("UPDATE outbox SET sent_at = now() WHERE id = 1")
    # A failed attempt moves a row behind its successors on disk.
    sql.execute("UPDATE outbox SET sent_at = NULL WHERE id = 2")
    cut_beside_a_writer(db, sql, code_block(PAGE, "DECLARE unsent"), OWN_INSERT, 4)
    sql.execute(OWN_INSERT, [5])
    emit(sql, 6)

    assert sql.execute(EVENTS).fetchall() == [(2, "2"), (3, "3"), (4, "4"), (5, "5"), (6, None)]
    assert sql.execute("SELECT id FROM outbox WHERE sent_at IS NULL").fetchall() == []


def test_the_configuration_loads(relays, monkeypatch):
    monkeypatch.setenv("KAFKA_SERVERS", "127.0.0.1:9092")
    path = relays.write_config(tomllib.loads(code_block(PAGE, "destinations", "toml")))
    config = load_config(path, database_url="postgresql:///shop")
    assert config.destinations["stream"].format == "debezium"
