import json
import re
import socket
from pathlib import Path
from uuid import uuid4

import psycopg
import pytest
import tomli_w
from psycopg.conninfo import make_conninfo

import outbox
from outbox.relay.admin.doctor import diagnose
from outbox.relay.demo.process import reserve_port

SECRET = "whsec_" + "c2VjcmV0" * 4


def configure(db, **destinations):
    config = {"database_url": db, "destinations": destinations}
    Path("outbox.toml").write_text(tomli_w.dumps(config))
    return config


def webhook(port, *topics):
    url = f"http://127.0.0.1:{port}/hooks"
    return {"type": "webhook", "topics": list(topics), "url": url, "secrets": [SECRET]}


def found(result, **options):
    return {check.subject: check for check in diagnose(**options) if check.result == result}


def apply(sql, remedy):
    sql.execute(remedy.partition("un: ")[2])


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def test_a_working_relay_is_seen_by_every_command_and_doctor_sends_nothing(
    cli, db, sql, kafka, relays
):
    topic = kafka.create_topic("orders")
    stream = {"type": "kafka", "topics": [topic], "bootstrap_servers": kafka.bootstrap_servers}
    config = configure(db, stream=stream)
    with sql.transaction():
        event_id = outbox.emit(sql, topic, {"id": 7}, key="7")

    assert "0 errors" in cli("doctor", check=True).stdout
    assert sql.execute("SELECT count(*) FROM outbox.destination").fetchone() == (0,)
    assert kafka.read(topic) == []

    relays.drain(config)
    with sql.transaction():
        outbox.emit(sql, topic, {"id": 8})
    status = json.loads(cli("status", "--json", check=True).stdout)["destinations"]["stream"]
    assert status["pending"] == 1 and status["last_sent_at"]
    assert "stream: sent at" in cli("show", event_id, check=True).stdout

    configure(db, stream=stream | {"topics": [topic, "no-such-topic"]})
    assert "no-such-topic" in found("error")["stream"].finding


def test_each_finding_has_a_remedy_and_one_does_not_hide_the_next(cli, db, shop):
    shop.destination("old", "users")
    shop.destination("crm", "orders", "refunds", paused_at=shop.now())
    shop.event("odrers")
    configure(db, crm=webhook(reserve_port(), "orders"))
    result = cli("doctor", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (1, False) and SECRET not in result.stdout
    problems = [check for check in report["checks"] if check["result"] != "ok"]
    assert all(check["remedy"] for check in problems)
    assert {check["subject"] for check in problems if check["result"] == "error"} == {
        "routes",
        "crm",
    }
    for remedy in ("forget old", "forget crm --topic", "resume crm", "--state unrouted"):
        assert remedy in result.stdout


def test_a_broken_configuration_exits_2_and_the_database_is_still_checked(cli, blank_db):
    configure(blank_db, crm=webhook(1, "orders") | {"timout": "1s"})
    result = cli("doctor")
    text = " ".join(result.stdout.split())
    assert result.returncode == 2 and max(map(len, result.stdout.splitlines())) <= 80
    assert "Did you mean timeout?" in text and "outbox migrate" in text


def test_destinations_are_checked_while_the_database_is_down(port):
    configure("postgresql://u:hunter2@127.0.0.1:1/x", crm=webhook(port, "orders"))
    assert list(found("error")) == ["database"] and "crm" in found("ok")


def test_the_offered_grants_are_enough(db, sql, run):
    role = f"relay_{uuid4().hex}"
    sql.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'test'")
    url = make_conninfo(db, user=role, password="test")
    remedy = found("error", database_url=url)["privileges"].remedy
    run(*remedy.partition("run: outbox")[2].split(), check=True)
    assert found("error", database_url=url) == {}
    assert "sequence" in found("ok", database_url=url)
    sql.execute(f"REVOKE DELETE ON outbox.receipt FROM {role}")
    assert "lacks DELETE on receipt." in found("error", database_url=url)["privileges"].finding


@pytest.mark.parametrize("damage", ["RESTART", "CACHE 20"])
def test_a_damaged_sequence_is_found_and_its_remedy_mends_it(db, shop, damage):
    shop.receipt(shop.destination("crm", "orders"), [shop.event(), shop.event()])
    assert found("error", database_url=db) == {}
    shop.sql.execute(f"ALTER SEQUENCE outbox.event_seq_seq {damage}")
    apply(shop.sql, found("error", database_url=db)["sequence"].remedy)
    assert found("error", database_url=db) == {}


def test_long_open_and_prepared_writers_are_named(db):
    with psycopg.connect(db) as writer:
        outbox.emit(writer, "orders", {})
        assert "writers" not in found("warning", database_url=db, long_open=3_600)
        warning = found("warning", database_url=db, long_open=0)["writers"]
        assert re.search(rf"\b{writer.info.backend_pid}\b", warning.remedy)
        name = uuid4().hex
        writer.execute(f"PREPARE TRANSACTION '{name}'")
        warnings = found("warning", database_url=db, long_open=0)
        writer.autocommit = True
        writer.execute(f"ROLLBACK PREPARED '{name}'")
    assert f"COMMIT PREPARED '{name}'" in warnings["writers"].remedy
