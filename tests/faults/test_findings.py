"""Faults that the harness found, each as a small test."""

import subprocess

from outbox.relay.admin import Admin
from outbox.relay.config import load_config
from outbox.relay.routes import record_routes
from tests.kafka.support import relay_config
from tests.relay.support import emit
from tests.rig import wait_until

_EMIT = """
INSERT INTO outbox.event (id, lane, topic)
SELECT gen_random_uuid(), 0, 'orders' FROM generate_series(1, 2000)
"""
_FINISH = """
INSERT INTO outbox.delivery (seq, destination, lane, topic, state)
SELECT seq, %s, lane, topic, 'sent' FROM outbox.event WHERE seq <= %s
"""
_ROWS_READ = """
SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
WHERE oid IN ('outbox.delivery'::regclass, 'outbox.delivery_pkey'::regclass)
"""


def test_status_stays_cheap_when_deliveries_outgrow_their_statistics(db, sql, relays):
    stream = {"type": "kafka", "topics": ["orders"], "bootstrap_servers": "127.0.0.1:9092"}
    config = {"database_url": db, "destinations": {"stream": stream}}
    destination = record_routes(sql, load_config(relays.write_config(config)))["stream"].id
    sql.execute("ALTER TABLE outbox.delivery SET (autovacuum_enabled = off)")
    sql.execute(_EMIT)
    sql.execute(_FINISH, [destination + 1, 500])
    sql.execute("ANALYZE")
    sql.execute(_FINISH, [destination, 1000])

    with Admin.connect(db) as admin, admin.transaction():
        assert admin.status().destinations["stream"].pending == 1000
        assert admin.scalar(_ROWS_READ) < 20_000


def test_a_busy_key_returns_to_the_fast_path_before_its_backlog_ends(db, sql, kafka, relays):
    def config(*topics):
        return relay_config(db, kafka.bootstrap_servers, *topics, lease="10s")

    other, topic = kafka.create_topic(), kafka.create_topic()
    emit(db, range(6_000), topic=topic)
    relays.drain(config(other))
    # The new route queues those, as a failure would. The rest are read from the log.
    emit(db, range(6_000, 100_000), topic=topic)
    relays.drain(config(other, topic))

    assert [int(record.value()) for record in kafka.read(topic)] == list(range(100_000))
    assert 6_000 <= sql.execute("SELECT count(*) FROM outbox.delivery").fetchone()[0] < 30_000


def test_a_lost_lease_leaves_no_events_in_memory(db, sql, kafka, relays):
    def megabytes_after(losses):
        for _ in range(losses):
            wait_until(lambda: sql.execute("SELECT FROM outbox.receipt").fetchone() is not None)
            sql.execute("DELETE FROM outbox.lease; DELETE FROM outbox.receipt")
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(relay.pid)])) // 1024

    topic = kafka.create_topic()
    emit(db, ["x" * 500] * 30_000, topic=topic, keys="k")
    relay = relays.start(relay_config(db, kafka.bootstrap_servers, topic, lease="10s"))
    before = megabytes_after(5)
    assert megabytes_after(15) - before < 50


def test_exactly_once_reports_a_cluster_without_a_group_coordinator(db, new_kafka, relays):
    # Two replicas cannot be had, as on a new cluster in the moment before the topic exists.
    kafka = new_kafka(properties={"offsets.topic.replication.factor": 2})
    stream = {
        "type": "kafka",
        "topics": [kafka.create_topic()],
        "bootstrap_servers": kafka.bootstrap_servers,
        "exactly_once": True,
        "timeout": "5s",
    }
    relay = relays.start({"database_url": db, "destinations": {"stream": stream}})
    relay.wait_for_log("Destination stream is failing", 90)
