import shlex
import uuid

import psycopg
import pytest

import outbox
from outbox.migrations import require_current
from tests.rig import wait_until
from tests.rig.docs import code_block
from tests.rig.postgres import database_name
from tests.rig.relays import cli
from tests.writer.apps import stored


@pytest.fixture(scope="module")
def roles(shared_db, postgres):
    """The writer's URL and the relay's, set up as the manual says."""
    url, sql = shared_db
    name = f"shop_{uuid.uuid4().hex}"
    sql.execute(code_block("docs/migrations.md", "CREATE ROLE").replace("shop", name))
    command = code_block("docs/migrations.md", "--grant-writer").replace("shop", name)
    cli(*shlex.split(command)[1:], "--database-url", url, check=True)
    return [postgres.url(database_name(url), role) for role in (name, f"{name}_relay")]


def refused(url, statements):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(statement)


def test_a_writer_can_emit_claim_and_run_jobs_and_no_more(roles, connect, sql):
    app = connect("psycopg", roles[0])
    require_current(app.tx, "outbox")
    app.emit("a", {}, key="k", idempotency_key="k", lock_key=True)
    app.emit_many([outbox.Event("a", {})] * 2)
    app.emit_many([outbox.Event("a", {})] * 20)
    app.execute("SELECT outbox.emit('a', '1')")
    assert app.claim("billing", "1")
    assert outbox.inbox.claim_many(app.tx, "billing", ["1", "2"]) == ["2"]
    app.commit()
    outbox.once(roles[0], "job", 1, lambda run: str(outbox.emit(run.session, "a", {})))
    assert len(stored(sql)) == 25
    refused(
        roles[0],
        [
            "SELECT payload FROM outbox.event",
            "SELECT * FROM outbox.event_state",
            "DELETE FROM outbox.event",
            "UPDATE outbox.event SET topic = 'b'",
            "INSERT INTO outbox.event (created_at) VALUES (now())",
            "SELECT setval('outbox.event_seq_seq', 1)",
            "DELETE FROM outbox.receipt",
            "DELETE FROM outbox.inbox",
        ],
    )


def test_a_relay_can_read_everything_and_forge_no_event(roles, sql):
    relations = """SELECT relname FROM pg_class c WHERE relnamespace = 'outbox'::regnamespace
        AND relkind IN ('r', 'v', 'S') AND NOT has_table_privilege(c.oid, 'SELECT')
        AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = c.oid AND deptype = 'i'
                        AND relkind = 'S')"""
    with psycopg.connect(roles[1], autocommit=True) as relay:
        assert relay.execute(relations).fetchall() == [], "add these to migrations/grants.py"
        relay.execute("SELECT setval('outbox.event_seq_seq', last_value) FROM outbox.event_seq_seq")
    refused(
        roles[1],
        [
            "SELECT outbox.emit('a', '1')",
            "UPDATE outbox.event SET payload = NULL",
            "UPDATE outbox.outbox_version SET version_num = '9'",
            "CREATE TABLE outbox.other ()",
        ],
    )


def test_a_relay_can_send_replay_and_prune(roles, connect, sql, kafka, relays):
    topic = kafka.create_topic()
    stream = {"type": "kafka", "topics": [topic], "bootstrap_servers": kafka.bootstrap_servers}
    config = {"database_url": roles[1], "destinations": {"stream": stream}}
    app = connect("psycopg", roles[0])
    app.emit(topic, {}, key="k")
    app.emit(topic, {}, deliver_at=sql.execute("SELECT now() + '1 day'").fetchone()[0])
    app.claim("billing", "1")
    app.commit()
    relays.drain(config)
    admin = ["--config", relays.write_config(config)]
    cli("replay", "--destination", "stream", "--key", "k", "--yes", *admin, check=True)
    cli("discard", "--state", "scheduled", "--yes", *admin, check=True)

    relay = relays.start(config | {"retention": "1s", "inbox_retention": "1s"})
    assert len(kafka.wait_for(topic, 2)) == 2
    left = "SELECT FROM outbox.event UNION ALL SELECT FROM outbox.inbox"
    wait_until(lambda: not sql.execute(left).fetchall(), 60)
    assert relay.term() == 0
    assert "permission denied" not in relays.logs()
