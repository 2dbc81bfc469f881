"""A refused record fails alone, and nothing of its key overtakes it."""

import random
import uuid

import pytest
from confluent_kafka import Producer

from outbox.adapters import NotSent, Rejected, Retry
from tests.kafka.support import (
    Driver,
    arrived,
    emit,
    emit_series,
    expected,
    message,
    relay_config,
    set_topic_config,
    wait_for_states,
)
from tests.rig import wait_until

LIMIT = {"max.message.bytes": 20_000}
TOO_LARGE = random.Random(1).randbytes(30_000)


def assert_only_culprits_fail(kafka, topic, messages, failures, earlier=()):
    stopped, wanted = set(), {}
    for index, event in enumerate(messages):
        if event.key in stopped:
            wanted[index] = NotSent
        elif event.payload.startswith(TOO_LARGE):
            wanted[index] = Rejected
            stopped |= {event.key} - {None}
    assert {index: type(failure) for index, failure in failures.items()} == wanted
    sent = [event for index, event in enumerate(messages) if index not in wanted]
    assert arrived(kafka.read(topic)) == expected([*earlier, *sent])


@pytest.mark.parametrize("new_producer", [True, False])
def test_a_refused_record_is_not_overtaken(kafka, new_producer):
    """Each record is a request of its own, so the successors are in flight behind the culprit."""
    for _ in range(3):
        topic = kafka.create_topic(partitions=1, config=LIMIT)
        with Driver(kafka.bootstrap_servers, producer={"batch.num.messages": 1}) as driver:
            earlier = [] if new_producer else [message(topic)]
            assert driver.send_batch(earlier) == {}
            messages = [message(topic, "k", TOO_LARGE), *(message(topic, k) for k in "kkkko" * 4)]
            failures = driver.send_batch(messages)
        assert_only_culprits_fail(kafka, topic, messages, failures, earlier)
        assert "max.message.bytes" in failures[0].reason


@pytest.mark.parametrize(("keys", "every"), [(1_000, 15_000), (1, 15_000), (10_000, 100)])
def test_culprits_are_found_among_twenty_thousand_events(kafka, keys, every):
    topic = kafka.create_topic(config=LIMIT)
    messages = [
        message(topic, str(n % keys), b"{}" if n % every else TOO_LARGE) for n in range(1, 20_001)
    ]
    with Driver(kafka.bootstrap_servers, timeout="60s") as driver:
        assert_only_culprits_fail(kafka, topic, messages, driver.send_batch(messages))


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_sizes_and_keys_fails_only_its_culprits(kafka, seed):
    draw = random.Random(seed)
    topic = kafka.create_topic(config=LIMIT)
    payloads = [b"{}", TOO_LARGE[:9_000], TOO_LARGE[:19_000], TOO_LARGE, TOO_LARGE * 2]
    messages = [
        message(topic, draw.choice([None, *"abcdefghijklmnop"]), payload)
        for payload in draw.choices(payloads, [200, 10, 5, 2, 1], k=500)
    ]
    producer = {"compression.type": "lz4" if seed % 2 else "none"}
    with Driver(kafka.bootstrap_servers, producer=producer, timeout="60s") as driver:
        assert_only_culprits_fail(kafka, topic, messages, driver.send_batch(messages))


@pytest.mark.parametrize("position", [0, 700])
def test_a_record_without_a_key_fails_alone_on_a_compacted_topic(kafka, position):
    topic = kafka.create_topic(partitions=1, config={"cleanup.policy": "compact"})
    keyed = [message(topic, str(n % 7)) for n in range(1_000)]
    with Driver(kafka.bootstrap_servers) as driver:
        failures = driver.send_batch([*keyed[:position], message(topic, None), *keyed[position:]])
    assert {index: type(failure) for index, failure in failures.items()} == {position: Rejected}
    assert "compacted" in failures[position].reason
    assert arrived(kafka.read(topic)) == expected(keyed)


def test_thousands_of_records_without_a_key_do_not_each_cost_a_refusal(kafka):
    topic = kafka.create_topic(partitions=1, config={"cleanup.policy": "compact"})
    messages = [message(topic, None if n % 2 else "k") for n in range(4_000)]
    with Driver(kafka.bootstrap_servers) as driver:
        failures = driver.send_batch(messages)
    assert sorted(failures) == list(range(1, 4_000, 2))
    assert {type(failure) for failure in failures.values()} == {Rejected, Retry}
    assert arrived(kafka.read(topic)) == expected(messages[::2])


def test_an_invalid_record_with_a_key_is_found_by_halving(kafka, monkeypatch):
    class LosesOneKey(Producer):
        """Stands in for schema validation: the broker refuses a record that looks like any."""

        def produce(self, topic, value, key, *rest):
            super().produce(topic, value, None if value == TOO_LARGE else key, *rest)

    monkeypatch.setattr("outbox.adapters.kafka.client.Producer", LosesOneKey)
    topic = kafka.create_topic(partitions=1, config={"cleanup.policy": "compact"})
    messages = [message(topic, str(n % 9), TOO_LARGE if n == 333 else b"{}") for n in range(500)]
    with Driver(kafka.bootstrap_servers) as driver:
        assert_only_culprits_fail(kafka, topic, messages, driver.send_batch(messages))


@pytest.mark.parametrize(
    "producer", [{"message.max.bytes": 20_000}, {"queue.buffering.max.kbytes": 20}]
)
def test_a_record_that_the_producer_refuses_stops_its_key(kafka, producer):
    topic = kafka.create_topic()
    messages = [message(topic, "ab"[n % 2], TOO_LARGE if n == 6 else b"{}") for n in range(20)]
    with Driver(kafka.bootstrap_servers, producer=producer) as driver:
        failures = driver.send_batch(messages)
    assert_only_culprits_fail(kafka, topic, messages, failures)
    assert next(iter(producer)) in failures[6].reason


def test_a_full_queue_only_slows_the_batch(kafka):
    topic = kafka.create_topic()
    messages = [message(topic, str(n % 11)) for n in range(1_000)]
    with Driver(kafka.bootstrap_servers, producer={"queue.buffering.max.messages": 30}) as driver:
        assert driver.send_batch(messages) == {}
    assert arrived(kafka.read(topic)) == expected(messages)


def test_a_topic_that_is_deleted_in_use_fails_blamelessly_while_others_flow(kafka):
    good, gone = kafka.create_topic(), kafka.create_topic()
    with Driver(kafka.bootstrap_servers) as driver:
        earlier = message(good)
        assert driver.send_batch([earlier, message(gone)]) == {}
        kafka.admin.delete_topics([gone])[gone].result()
        wait_until(lambda: gone not in kafka.admin.list_topics().topics)
        messages = [message(gone), message(good), message(gone)]
        failures = driver.send_batch(messages)
    assert failures == {
        0: Retry(f"The Kafka topic {gone} does not exist", blameless=True),
        2: NotSent(),
    }
    assert arrived(kafka.read(good)) == expected([earlier, messages[1]])


def test_a_dead_record_holds_its_key_until_it_is_retried(kafka, db, sql, relays, cli):
    topic = kafka.create_topic(config=LIMIT)
    culprit = emit(sql, topic, "key-0", TOO_LARGE)
    others = emit_series(sql, topic, 50)
    relays.start(relay_config(db, kafka.bootstrap_servers, topic))
    wait_for_states(sql, dead=1, waiting=10, sent=40)
    assert arrived(kafka.read(topic)) == expected(e for e in others if e.key != "key-0")

    set_topic_config(kafka, topic, "max.message.bytes", 100_000)
    cli("retry", "--database-url", db, "--id", culprit.id, "--yes", check=True)
    wait_for_states(sql, sent=51)
    assert arrived(kafka.read(topic)) == expected([culprit, *others])


def test_a_missing_topic_holds_back_no_other_and_spends_no_attempts(kafka, db, sql, relays):
    good, late = kafka.create_topic(), f"late-{uuid.uuid4().hex}"
    stuck, flowing = emit_series(sql, late, 20), emit_series(sql, good, 20)
    relays.start(relay_config(db, kafka.bootstrap_servers, good, late))
    wait_for_states(sql, sent=20, retrying=5, waiting=15)
    assert arrived(kafka.read(good)) == expected(flowing)
    retrying = "SELECT DISTINCT attempts, error FROM outbox.event_state WHERE state = 'retrying'"
    assert sql.execute(retrying).fetchall() == [(0, f"The Kafka topic {late} does not exist")]

    kafka.create_topic(name=late)
    wait_for_states(sql, sent=40)
    assert arrived(kafka.read(late)) == expected(stuck)
