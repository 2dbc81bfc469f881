"""Kafka transactions that carry a token, by which a successor learns whether they committed.

The token is the metadata of one consumer offset, in a group that nobody consumes with.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from confluent_kafka import (
    Consumer,
    KafkaError,
    KafkaException,
    TopicPartition,
)

from outbox.adapters.kafka.client import Client
from outbox.adapters.kafka.errors import Diagnosis
from outbox.adapters.kafka.settings import KafkaSettings
from outbox.adapters.protocol import Destination
from outbox.adapters.threads import in_thread

__all__ = ["Transactions", "read_token", "transactional_id"]

_PAUSE = 0.05


def transactional_id(destination: Destination) -> str:
    """Also the name of the token's group."""
    return f"outbox-{destination.identity}"


class Transactions:
    """Each method raises `KafkaUnavailableError` if it fails."""

    def __init__(self, client: Client, group: str, timeout: float) -> None:
        self.client = client
        self._timeout = timeout
        # It has no brokers. Only a consumer can make this object.
        consumer = Consumer({"group.id": group, "log_level": 0})
        self._group = consumer.consumer_group_metadata()
        in_thread(consumer.close)

    async def fence(self) -> None:
        """Ends the open transaction of any earlier producer with this id, and bars its next."""
        await self._call("start transactions", self.client.producer.init_transactions)

    def begin(self) -> None:
        try:
            self.client.producer.begin_transaction()
        except KafkaException as error:
            raise self._failure("begin a transaction", error) from None

    async def add_token(self, topic: str, token: str) -> None:
        # The time tells the latest token, should an earlier one remain on another topic.
        offsets = [TopicPartition(topic, 0, int(time.time()), token)]
        send = self.client.producer.send_offsets_to_transaction
        await self._call(f"store a token on the topic {topic}", send, offsets, self._group)

    async def commit(self) -> None:
        await self._call("commit a transaction", self.client.producer.commit_transaction)

    async def abort(self) -> None:
        await self._call("abort a transaction", self.client.producer.abort_transaction)

    async def _call(self, what: str, call: Callable[..., None], *arguments: Any) -> None:
        try:
            # librdkafka overruns its timeout for good once it has given up finding a coordinator.
            await asyncio.wait_for(in_thread(call, *arguments, self._timeout), self._timeout + 1)
        except KafkaException as error:
            raise self._failure(what, error) from None
        except TimeoutError:
            raise self.client.diagnosis.unavailable(f"did not {what} in time") from None

    def _failure(self, what: str, error: KafkaException) -> Exception:
        self.client.poll()
        return self.client.diagnosis.unavailable(f"did not {what} ({error.args[0].str()})")


def read_token(settings: KafkaSettings, group: str) -> tuple[str, str] | None:
    """The topic and the token last committed. Blocks until no transaction could change them."""
    diagnosis = Diagnosis(settings)
    # Not the admin client: librdkafka's crashes the process on "not the coordinator".
    group_settings = {
        "group.id": group,
        "enable.auto.commit": False,
        "isolation.level": "read_committed",
    }
    deadline = time.monotonic() + settings.timeout
    with closing(Consumer(diagnosis.properties() | group_settings)) as consumer:
        while True:
            try:
                return _fetch_token(consumer, max(deadline - time.monotonic(), _PAUSE))
            except KafkaException as failure:
                error = failure.args[0]
            # The coordinator may be moving or loading.
            time.sleep(_PAUSE)
            if error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED or time.monotonic() > deadline:
                consumer.poll(0)
                raise diagnosis.unavailable(f"did not give the offsets of {group} ({error.str()})")


def _fetch_token(consumer: Consumer, timeout: float) -> tuple[str, str] | None:
    # Every topic, since the token's may no longer be routed here.
    places = [TopicPartition(topic, 0) for topic in consumer.list_topics(timeout=timeout).topics]
    tokens = []
    for offset in consumer.committed(places, timeout) if places else ():
        if offset.error:
            raise KafkaException(offset.error)
        if offset.metadata:
            tokens.append((offset.offset, offset.topic, offset.metadata))
    return max(tokens)[1:] if tokens else None
