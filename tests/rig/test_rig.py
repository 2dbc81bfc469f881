"""The rig does to servers what the other tests believe it does."""

import signal
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
from confluent_kafka import Producer

from tests.rig import wait_until
from tests.rig.docs import code_block
from tests.rig.network import listening
from tests.rig.relays import environment


def test_a_pooled_connection_follows_a_promoted_standby(new_postgres, pgbouncer):
    primary = new_postgres()
    standby = primary.standby(synchronous=True)
    pool = pgbouncer(primary.url())
    with psycopg.connect(pool.url, autocommit=True) as connection:
        connection.execute("CREATE TABLE kept AS SELECT 7 AS n")
        primary.crash()
        standby.promote()
        pool.repoint(standby)
        assert connection.execute("DELETE FROM kept RETURNING n").fetchall() == [(7,)]


def test_a_proxy_holds_replies_and_cuts_links(blank_db, proxy):
    link = proxy(blank_db)
    with psycopg.connect(link.url, autocommit=True) as connection:
        link.freeze(replies_only=True)
        with pytest.raises(psycopg.errors.ConnectionTimeout):
            psycopg.connect(link.url, connect_timeout=2)
        link.restore()
        assert connection.execute("SELECT 1").fetchone() == (1,)
        link.cut()
        with pytest.raises(psycopg.OperationalError):
            connection.execute("SELECT 1")


def test_reading_a_topic_leaves_out_aborted_records(kafka):
    topic = kafka.create_topic(partitions=1)
    producer = Producer({"bootstrap.servers": kafka.bootstrap_servers, "transactional.id": topic})
    producer.init_transactions(60)
    for value, end in [(b"no", producer.abort_transaction), (b"yes", producer.commit_transaction)]:
        producer.begin_transaction()
        producer.produce(topic, value)
        producer.flush(60)
        end(60)
    assert [message.value() for message in kafka.wait_for(topic, 1)] == [b"yes"]
    assert len(kafka.read(topic, isolation="read_uncommitted")) == 2


def test_servers_and_their_files_go_when_the_run_is_killed():
    script = (
        "from tests.rig.postgres import Postgres\n"
        "with Postgres() as server: print(server.port, server.folder); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=environment(), **pipes) as run:
        port, folder = run.stdout.readline().split()
        assert listening(int(port))
        run.send_signal(signal.SIGKILL)
        run.wait()
    wait_until(lambda: not listening(int(port)) and not Path(folder).exists())


def test_the_contributors_example_runs(db, sql, kafka, relays):
    example = {}
    exec(code_block("docs/testing.md", "import outbox"), example)
    example["test_an_event_reaches_kafka"](db, sql, kafka, relays)
