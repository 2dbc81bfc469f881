from confluent_kafka import murmur2

from tests.kafka.support import (
    emit_series,
    expected,
    first_arrivals,
    relay_config,
    states,
    wait_for_states,
)
from tests.rig import wait_until


def test_a_partition_without_a_leader_holds_back_its_own_keys_only(db, sql, relays, new_kafka):
    kafka = new_kafka(brokers=3)
    topic = kafka.create_topic(partitions=3, replicas=1, config={"min.insync.replicas": 1})
    leaders = kafka.leaders(topic)
    relays.start(relay_config(db, kafka.bootstrap_servers, topic, lease="10s", timeout="2s"))
    events = emit_series(sql, topic, 30, keys=30)
    wait_for_states(sql, sent=30)

    lost = kafka.brokers[leaders[0]]
    lost.kill()
    later = emit_series(sql, topic, 90, keys=30)
    stuck = sum(leaders[murmur2(event.key.encode(), 3)] == lost.id for event in later)
    assert 0 < stuck < 90
    wait_until(lambda: states(sql), 90, matches=lambda now: now["sent"] == 120 - stuck)
    assert sql.execute("SELECT FROM outbox.delivery WHERE attempts > 0").fetchall() == []

    lost.start()
    wait_for_states(sql, sent=120)
    assert first_arrivals(kafka.read(topic)) == expected(events + later)
