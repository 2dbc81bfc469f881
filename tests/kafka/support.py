"""Drives the adapter directly, and makes its messages."""

import asyncio
import itertools
import uuid
from collections import defaultdict, namedtuple

from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

import outbox
from outbox.adapters import Destination, Message
from outbox.adapters.kafka import KafkaAdapter, KafkaSettings
from tests.rig import wait_until

Emitted = namedtuple("Emitted", "key id")
_seqs = itertools.count(1)


def message(topic, key="k", payload=b"{}", **fields):
    defaults = {
        "seq": next(_seqs),
        "lane": 0,
        "id": str(uuid.uuid4()),
        "type": None,
        "time": "2026-01-02T03:04:05.000006Z",
        "content_type": "application/json",
    }
    return Message(topic=topic, key=key, payload=payload, **defaults | fields)


def settings(address="127.0.0.1:9", **options):
    required = {"type": "kafka", "topics": ["*"], "bootstrap_servers": address}
    return KafkaSettings.model_validate(required | options)


class Driver:
    """An open adapter, whose coroutines are called as plain methods."""

    def __init__(self, address, *, identity=None, **options):
        destination = Destination("stream", identity or uuid.uuid4(), "/shop")
        self.adapter = KafkaAdapter(settings(address, **options), destination)
        self._runner = asyncio.Runner()

    def __enter__(self):
        self.open()
        return self

    def __exit__(self, *_):
        self.close()
        self._runner.close()

    def __getattr__(self, name):
        return lambda *arguments: self._runner.run(getattr(self.adapter, name)(*arguments))


def headers(record):
    return {name: value.decode() for name, value in record.headers()}


def arrived(records):
    """Return each key's event ids, in the order of the records."""
    return _by_key((r.key() and r.key().decode(), headers(r)["ce_id"]) for r in records)


def expected(messages):
    return _by_key((m.key, m.id) for m in messages)


def first_arrivals(records):
    return {key: list(dict.fromkeys(ids)) for key, ids in arrived(records).items()}


def _by_key(pairs):
    ids = defaultdict(list)
    for key, id in pairs:
        ids[key].append(id)
    return {key: sorted(each) if key is None else each for key, each in ids.items()}


def relay_config(db, address, *topics, lease="2s", **options):
    stream = {"type": "kafka", "topics": list(topics), "bootstrap_servers": address}
    retry = {"initial_delay": "100ms", "max_delay": "500ms"}
    destinations = {"stream": stream | {"retry": retry} | options}
    return {"database_url": db, "source": "/shop", "lease": lease, "destinations": destinations}


def emit(sql, topic, key, payload=None, **options):
    """Commit one event, and return its key and id."""
    with sql.transaction():
        return Emitted(key, str(outbox.emit(sql, topic, payload or {}, key=key, **options)))


def emit_series(sql, topic, count, keys=5):
    with sql.transaction():
        return [emit(sql, topic, f"key-{number % keys}") for number in range(count)]


def states(sql):
    return dict(sql.execute("SELECT state, count(*) FROM outbox.event_state GROUP BY 1"))


def wait_for_states(sql, **counts):
    wait_until(lambda: states(sql), 60, matches=counts.__eq__, what=counts, interval=0.05)


def set_topic_config(kafka, topic, name, value):
    resource = ConfigResource(ConfigResource.Type.TOPIC, topic)
    change = ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
    resource.add_incremental_config(change)
    kafka.admin.incremental_alter_configs([resource])[resource].result()
    wait_until(
        lambda: kafka.admin.describe_configs([resource])[resource].result()[name].value,
        matches=str(value).__eq__,
    )
