import tomllib

import pytest
from pydantic import ValidationError

from outbox.adapters.kafka import KafkaSettings
from outbox.errors import ConfigError
from tests.kafka.support import Driver, settings
from tests.rig.docs import code_block


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("acks", 1),
        ("topic.acks", 1),
        ("request.required.acks", "0"),
        ("enable.idempotence", False),
        ("enable.gapless.guarantee", "false"),
        ("retries", 3),
        ("delivery.timeout.ms", 120_000),
        ("topic.message.timeout.ms", 5),
        ("partitioner", "random"),
        ("transactional.id", "mine"),
        ("test.mock.num.brokers", 1),
        ("on_delivery", "print"),
        ("lingr.ms", 5),
        ("compression.type", "zip"),
    ],
)
def test_a_property_that_is_wrong_or_breaks_a_guarantee_is_refused(name, value):
    with pytest.raises(ValidationError, match=name.partition(".")[0]):
        settings(producer={name: value})


def test_properties_may_be_unquoted_or_restate_what_is_required():
    table = tomllib.loads('linger.ms = 7\nacks = "all"\nenable.idempotence = true')
    assert settings(producer=table).properties()["linger.ms"] == "7"


@pytest.mark.parametrize("address", ["", "kafka 9092", "user:hunter2@kafka:9092", "a:1,,b:2", []])
def test_a_malformed_address_is_refused_without_being_repeated(address):
    with pytest.raises(ValidationError, match="host:port") as refusal:
        settings(address)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "option", [{"topic_template": "prod/{topic}"}, {"topic_map": {"users.*": "users"}}]
)
def test_a_mapping_that_gives_no_topic_is_refused(option):
    with pytest.raises(ValidationError, match="use letters"):
        settings(**option)


def test_the_documented_mapping_renames_topics():
    table = tomllib.loads(code_block("docs/kafka.md", "topic_map"))["destinations"]["renamed"]
    renamed = KafkaSettings.model_validate(table)
    assert renamed.kafka_topic("orders") == "shop-orders"
    assert renamed.kafka_topic("users.created") == "prod.users.created"
    assert renamed.bootstrap_servers == "kafka-1:9092,kafka-2:9092"


def test_secrets_stay_out_of_reprs_and_reasons():
    secure = settings(producer={"sasl.password": "hunter2"})
    assert "hunter2" not in f"{secure!r} {secure.model_dump()} {secure.redact('for hunter2')}"


def test_an_unreadable_certificate_is_a_configuration_error(tmp_path):
    producer = {"security.protocol": "SSL", "ssl.ca.location": str(tmp_path / "absent.pem")}
    with pytest.raises(ConfigError, match=r"ssl\.ca\.location"):
        Driver("127.0.0.1:9", producer=producer).open()
