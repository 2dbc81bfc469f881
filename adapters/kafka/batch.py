"""Sends one batch, so that no event overtakes an earlier one of its key.

Records go out in waves, each of which is settled before the next. Usually there is one.

A broker checks a producer's sequence numbers only once it holds a record from that producer.
Until then it would accept a second request after refusing the first, and librdkafka would even take
that as proof that the first had arrived. So a partition that has acknowledged nothing yet gets one
record in a wave. On the others a refusal leaves a gap, behind which the broker accepts nothing,
and it stops the producer. What is left then goes to a new producer, without the culprit.
"""

import asyncio
from collections.abc import Sequence
from operator import attrgetter

from confluent_kafka import KafkaError, KafkaException

from outbox.adapters.kafka.client import Client, Topic
from outbox.adapters.kafka.errors import is_about_topic, topic_problem
from outbox.adapters.kafka.formats import Encoder
from outbox.adapters.kafka.obstacles import Obstacles
from outbox.adapters.kafka.records import Records
from outbox.adapters.kafka.refusals import Refusals
from outbox.adapters.kafka.settings import KafkaSettings
from outbox.adapters.outcomes import Failure, NotSent, Rejected, Retry
from outbox.schemas.message import Message

__all__ = ["Batch"]

_CHUNK = 400
_MISSING_TOPIC_PAUSE = 1.0
_AUTO_CREATION_WAITS = (0.02, 0.05, 0.1, 0.2)


class Batch:
    def __init__(
        self,
        messages: Sequence[Message],
        settings: KafkaSettings,
        encode: Encoder,
        obstacles: Obstacles,
    ) -> None:
        self.unsent: Sequence[int] = range(len(messages))
        """Indexes of the events that are still to be tried, ascending."""
        self.failures: dict[int, Failure] = {}
        self._settings = settings
        self._obstacles = obstacles
        self._records = Records(messages, settings, encode)
        self._refusals = Refusals(self._records, obstacles)
        self._behind_failures: list[int] = []

    async def prepare(self, client: Client) -> None:
        """Finds each topic's partitions, and sets aside the events that are known to fail."""
        topics = set(map(attrgetter("topic"), self._records.messages))
        names = {topic: self._settings.kafka_topic(topic) for topic in topics}
        found = {name: client.known_topic(name) for name in names.values()}
        if unknown := [name for name, topic in found.items() if topic is None]:
            lookups = [asyncio.ensure_future(self._look_up(client, name)) for name in unknown]
            try:
                found.update(zip(unknown, await asyncio.gather(*lookups), strict=True))
            finally:
                for lookup in lookups:
                    lookup.cancel()
        self._records.topics = {
            topic: found[name] or Topic(name, 0, 0.0) for topic, name in names.items()
        }
        await self._screen()

    async def send(self, client: Client) -> bool:
        """Sends `unsent`. False if it stopped at a failure, which has spent this producer."""
        while self.unsent:
            wave, kept_back = self._refusals.split(self.unsent)
            probed: set[tuple[str, int]] = set()
            later = [*await self._produce(client, wave, probed), *kept_back]
            if not await client.settle(self._settings.timeout * 0.8):
                await self._give_up_waiting(client, self._records.topic(wave[0]), later)
            elif client.errors or client.broken:
                self.unsent = sorted([*client.errors, *later])
                self._blame(client)
            else:
                self.unsent = sorted(later) if kept_back else later
                client.mark_warm(probed)
                continue
            await self._screen()
            return False
        return True

    def outcomes(self, unsent: Failure | NotSent) -> dict[int, Failure | NotSent]:
        """Everything that was not acknowledged. Only a key's first such event can be at fault."""
        not_sent = NotSent()
        outcomes = dict.fromkeys(self.unsent, unsent)
        if not self.failures:
            return outcomes
        outcomes |= dict.fromkeys(self._behind_failures, not_sent) | self.failures
        stopped = set()
        for index in sorted(outcomes):
            message = self._records.messages[index]
            if (message.topic, message.key) in stopped and index in self.failures:
                outcomes[index] = not_sent
            if message.key is not None:
                stopped.add((message.topic, message.key))
        return outcomes

    async def _look_up(self, client: Client, name: str) -> Topic | None:
        if None in self._obstacles.reasons(name):
            return None
        # A broker that creates topics on demand says at first that there is none.
        waits = [] if self._obstacles.last_reason(name) else list(_AUTO_CREATION_WAITS)
        while not isinstance(found := await client.look_up(name, self._settings.timeout), Topic):
            if not waits or found.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                self._obstacles.bar(name, None, topic_problem(name, found), _MISSING_TOPIC_PAUSE)
                return None
            await asyncio.sleep(waits.pop(0))
        return found

    async def _screen(self) -> None:
        """Takes out of `unsent` whatever has failed or would, and its key's later events."""
        records, obstacles = self._records, self._obstacles
        barred: dict[str, dict[int | None, str]] = {
            topic.name: obstacles.reasons(topic.name)
            if topic.partitions
            else {None: obstacles.last_reason(topic.name)}
            for topic in records.topics.values()
        }
        if not (self.failures or any(barred.values())):
            return
        stopped = set()
        remaining = []
        for count, index in enumerate(sorted({*self.unsent, *self.failures}), 1):
            message = records.messages[index]
            if index not in self.failures:
                if (message.topic, message.key) in stopped:
                    self._behind_failures.append(index)
                elif (bars := barred[records.topic(index).name]) and (
                    reason := bars.get(None) or bars.get(records.place(index)[1])
                ):
                    self.failures[index] = Retry(reason, blameless=True)
                elif failure := self._refusals.foresee(index):
                    self.failures[index] = failure
                else:
                    remaining.append(index)
            if index in self.failures and message.key is not None:
                stopped.add((message.topic, message.key))
            if count % _CHUNK == 0:
                await asyncio.sleep(0)
        self.unsent = remaining

    async def _produce(
        self, client: Client, wave: Sequence[int], probed: set[tuple[str, int]]
    ) -> list[int]:
        """Returns the indexes that were put off. Adds the cold partitions tried to `probed`."""
        messages, topics = self._records.messages, self._records.topics
        encode, partitioner = self._records.encode, self._records.partitioner
        later: list[int] = []
        for start in range(0, len(wave), _CHUNK):
            if start:
                client.poll()
                await asyncio.sleep(0)
            if client.errors or client.broken:
                return [*later, *wave[start:]]
            chunk = wave[start : start + _CHUNK]
            produce, reports = client.producer.produce, client.reports(chunk[-1] + 1)
            try:
                for index in chunk:
                    message = messages[index]
                    topic = topics[message.topic]
                    if message.key is None:
                        key = None
                        partition = partitioner(message.id.encode(), topic.partitions)
                    else:
                        key = message.key.encode()
                        partition = partitioner(key, topic.partitions)
                    if partition not in topic.warm:
                        if (topic.name, partition) in probed:
                            later.append(index)
                            continue
                        probed.add((topic.name, partition))
                    value, headers = encode(message)
                    # By position: keywords are parsed anew for every record.
                    produce(topic.name, value, key, partition, reports[index], None, 0, headers)  # type: ignore[arg-type]
            except (BufferError, KafkaException) as error:
                probed.discard((topic.name, partition))
                stop = start + chunk.index(index)
                if isinstance(error, BufferError) and stop:
                    return [*later, *wave[stop:]]
                self._refused_by_producer(client, index, error)
                return [*later, *wave[stop + 1 :]]
        return later

    def _refused_by_producer(self, client: Client, index: int, error: Exception) -> None:
        # With nothing queued, a full queue means that this one record is larger than it.
        full = isinstance(error, BufferError)
        client.errors[index] = KafkaError(KafkaError.MSG_SIZE_TOO_LARGE) if full else error.args[0]
        if client.errors[index].code() == KafkaError.MSG_SIZE_TOO_LARGE:
            limit = "queue.buffering.max.kbytes" if full else "message.max.bytes"
            reason = (
                f"The record's {self._records.size(index):,} bytes exceed the producer's {limit}"
            )
            self.failures[index] = Rejected(reason)

    def _blame(self, client: Client) -> None:
        if not any(map(is_about_topic, client.errors.values())):
            client.poll()
            causes = ", ".join(sorted({error.str() for error in client.errors.values()}))
            raise client.diagnosis.unavailable(f"stopped accepting the producer ({causes})")
        errors = {index: e for index, e in client.errors.items() if index not in self.failures}
        self.failures |= self._refusals.blame(errors, client.batch_size)

    async def _give_up_waiting(self, client: Client, topic: Topic, later: list[int]) -> None:
        """Raises in an outage. If the cluster answers, only some partitions are out of order."""
        timeout = self._settings.timeout
        try:
            await client.look_up(topic.name, timeout * 0.15)
            # It may have come back just now.
            await client.settle(timeout * 0.05)
        finally:
            if accounted_for := await client.abandon():
                self.unsent = sorted([*client.errors, *later])
        if not accounted_for:
            raise client.diagnosis.unavailable("acknowledged nothing")
        for name, partition in set(map(self._records.place, client.errors)):
            reason = (
                f"Partition {partition} of the Kafka topic {name} acknowledged nothing "
                f"for {timeout:g} s: check its leader and in-sync replicas"
            )
            self._obstacles.bar(name, partition, reason, timeout * 2)
