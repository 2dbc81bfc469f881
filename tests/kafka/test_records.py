"""What a consumer finds in the topic."""

import base64
import json
import random
from pathlib import Path

import pytest

from outbox.schemas import cloudevents
from tests.kafka.support import Driver, emit, headers, message, relay_config, states
from tests.rig.kafka import java

TRACE = {"traceparent": f"00-{'a1' * 16}-{'b2' * 8}-01", "tracestate": "shop=1"}
PASSED_ON = TRACE | {"tenant": "é", "id": "mine", "outbox-replay": "3"}


def full_message(topic, **fields):
    extra = json.dumps({"tenant": "é", "id": "mine"})
    full = {"type": "order.placed", "dataschema": "urn:order:1", "headers_json": extra, "replay": 3}
    return message(topic, "ключ", b'{"total": 0.10}', **full | TRACE | fields)


def deliver(kafka, topic, messages, **options):
    with Driver(kafka.bootstrap_servers, **options) as driver:
        assert driver.send_batch(messages) == {}
    return kafka.read(topic)


def test_the_default_format_is_the_payload_with_cloudevents_headers(kafka):
    topic = kafka.create_topic(partitions=1)
    full, bare = full_message(topic), message(topic, None, None, content_type=None)
    first, second = deliver(kafka, topic, [full, bare])

    assert (first.key(), first.value()) == ("ключ".encode(), full.payload)
    attributes = cloudevents.attributes(full, "/shop")
    names = ["specversion", "id", "source", "type", "time", "dataschema"]
    binary = {f"ce_{name}": attributes[name] for name in names}
    assert headers(first) == binary | PASSED_ON | {"content-type": "application/json"}
    assert (second.key(), second.value()) == (None, None)
    assert headers(second) == {
        "ce_specversion": "1.0",
        "ce_id": bare.id,
        "ce_source": "/shop",
        "ce_type": topic,
        "ce_time": bare.time,
    }


def test_the_structured_format_wraps_everything_but_a_tombstone(kafka):
    topic = kafka.create_topic(partitions=1)
    full = full_message(topic)
    raw = message(topic, payload=b"\0\xff", content_type="application/octet-stream")
    gone = message(topic, payload=None, content_type=None)
    first, second, third = deliver(kafka, topic, [full, raw, gone], format="cloudevents")

    assert headers(first) == PASSED_ON | {"content-type": "application/cloudevents+json"}
    assert full.payload in first.value()
    assert json.loads(first.value()) == TRACE | {
        "specversion": "1.0",
        "id": full.id,
        "source": "/shop",
        "type": "order.placed",
        "time": full.time,
        "datacontenttype": "application/json",
        "dataschema": "urn:order:1",
        "partitionkey": "ключ",
        "data": {"total": 0.1},
    }
    assert base64.b64decode(json.loads(second.value())["data_base64"]) == raw.payload
    assert (third.value(), headers(third)["ce_id"]) == (None, gone.id)


def test_the_debezium_format_has_its_topic_and_id_header(kafka):
    topic = kafka.create_topic("outbox.event.order")
    full = full_message(topic.removeprefix("outbox.event."))
    (record,) = deliver(kafka, topic, [full], format="debezium")
    assert (record.value(), headers(record)) == (full.payload, PASSED_ON | {"id": full.id})


def test_events_without_a_key_are_spread_over_the_partitions(kafka):
    topic = kafka.create_topic()
    records = deliver(kafka, topic, [message(topic, None) for _ in range(200)])
    assert {record.partition() for record in records} == {0, 1, 2}


def test_keys_go_to_the_partitions_that_javas_producer_chooses(kafka, tmp_path):
    topic = kafka.create_topic(partitions=7)
    draw = random.Random(1)
    keys = sorted({"".join(draw.choices("abc012é中🙂", k=n % 23)) for n in range(300)})
    (tmp_path / "keys").write_text("".join(f"{key}\n" for key in keys), encoding="utf-8")
    producer = Path(__file__).with_name("JavaProducer.java")
    java(producer, kafka.bootstrap_servers, topic, tmp_path / "keys")

    records = deliver(kafka, topic, [message(topic, key) for key in keys])
    theirs = {r.key(): r.partition() for r in records if r.value() == b"java"}
    ours = {r.key(): r.partition() for r in records if r.value() != b"java"}
    assert len(ours) == len(keys)
    assert ours == theirs


@pytest.mark.parametrize("exactly_once", [False, True])
def test_the_writers_largest_events_go_through_on_defaults(kafka, db, sql, relays, exactly_once):
    topic = kafka.create_topic()
    payload = random.Random(1).randbytes(1_000_000)
    for _ in range(3):
        emit(sql, topic, "k" * 1024, payload, headers={f"h{n}": "v" * 2000 for n in range(8)})
    relays.drain(relay_config(db, kafka.bootstrap_servers, topic, exactly_once=exactly_once))
    assert [record.value() for record in kafka.read(topic)] == [payload] * 3
    assert states(sql) == {"sent": 3}
