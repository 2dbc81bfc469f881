"""One librdkafka producer, as the event loop sees it."""

import asyncio
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Producer

from outbox.adapters.kafka.errors import Diagnosis
from outbox.adapters.kafka.settings import KafkaSettings
from outbox.adapters.threads import in_thread
from outbox.errors import ConfigError

__all__ = ["Client", "Topic"]

_TOPIC_LIFETIME = 300.0
_LOOKUPS_AT_ONCE = 16
# A waiting thread takes the GIL for each report, so it is used only for the last few.
_FEW_RECORDS = 256

Report = Callable[[KafkaError, object], None]


@dataclass(slots=True)
class Topic:
    name: str
    partitions: int
    expires_at: float
    warm: set[int] = field(default_factory=set)
    """Partitions that have acknowledged this producer, and so check its sequence numbers."""


class Client:
    """Every record gets one report. Only failures call back, so the rest cost no Python."""

    def __init__(
        self, settings: KafkaSettings, batch_size: int, transactional_id: str | None = None
    ) -> None:
        self.batch_size = batch_size
        self.diagnosis = Diagnosis(settings)
        self.errors: dict[int, KafkaError] = {}
        """Failed reports, by the index of their callback."""
        self.broken = False
        """After a fatal error the producer sends nothing more."""
        self._introduced = False
        self._timeout = settings.timeout
        self._reports: list[Report] = []
        self._topics: dict[str, Topic] = {}
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)
        self._waiter = ThreadPoolExecutor(1, "kafka-reports")
        properties = self.diagnosis.properties() | {
            "acks": "all",
            "enable.idempotence": True,
            # A record that expired or was refused would let its successors through.
            "message.timeout.ms": 0,
            "enable.gapless.guarantee": transactional_id is None,
            "delivery.report.only.error": True,
            "batch.size": batch_size,
        }
        if transactional_id:
            properties["transactional.id"] = transactional_id
        try:
            self.producer = Producer(properties)
        except KafkaException as error:
            problem = settings.redact(error.args[0].str())
            raise ConfigError(f"{problem}. Correct the destination's `producer`.") from None

    def reports(self, count: int) -> list[Report]:
        """At least `count` callbacks, each of which files its error under its own index."""
        known = len(self._reports)
        self._reports += (partial(_file, self.errors, index) for index in range(known, count))
        return self._reports

    def known_topic(self, name: str) -> Topic | None:
        topic = self._topics.get(name)
        return topic if topic and topic.expires_at > time.monotonic() else None

    async def look_up(self, name: str, timeout: float) -> Topic | KafkaError:
        """Asks the cluster, which may create the topic. Raises if there is no answer."""
        async with self._lookups:
            self.poll()
            try:
                cluster = await in_thread(self.producer.list_topics, name, timeout)
                if not self._introduced:
                    # librdkafka asks for its producer id on an answer from a known broker, which
                    # the first is not, or else after half a second.
                    self._introduced = True
                    cluster = await in_thread(self.producer.list_topics, name, timeout)
            except KafkaException:
                self.poll()
                raise self.diagnosis.unavailable("did not answer") from None
        self.diagnosis.forget()
        found = cluster.topics[name]
        if found.error or not found.partitions:
            return found.error or KafkaError(KafkaError.LEADER_NOT_AVAILABLE)
        expires_at = time.monotonic() + _TOPIC_LIFETIME
        self._topics[name] = Topic(name, len(found.partitions), expires_at)
        return self._topics[name]

    def mark_warm(self, partitions: Iterable[tuple[str, int]]) -> None:
        for name, partition in partitions:
            self._topics[name].warm.add(partition)

    def poll(self) -> None:
        self._serve(self.producer.poll, 0)

    async def settle(self, patience: float) -> bool:
        """Waits for every report. False if `patience` seconds pass without one."""
        producer, loop = self.producer, asyncio.get_running_loop()
        left, progress_at = len(producer), time.monotonic()
        if left > _FEW_RECORDS:
            # The linger ends only while a flush is running.
            self._serve(producer.flush, 0.001)
        while now_left := len(producer):
            now = time.monotonic()
            if now_left < left:
                left, progress_at = now_left, now
            elif now - progress_at > patience:
                return False
            if self.errors or self.broken:
                producer.purge(in_queue=True, in_flight=False, blocking=False)
            if now_left > _FEW_RECORDS:
                await asyncio.sleep(min(max(0.001, (now - progress_at) / 10), 0.05))
                self.poll()
            else:
                await loop.run_in_executor(self._waiter, self._serve, producer.flush, 0.05)
        return True

    async def abandon(self) -> bool:
        """Fails whatever is unacknowledged. True if every record now has had its report."""
        self.producer.purge(blocking=False)
        return await self.settle(min(self._timeout, 1.0))

    def close(self) -> None:
        self.producer.purge(blocking=False)
        # Destroying a producer waits for its threads, so the last reference is dropped elsewhere.
        last_reference = [self.producer]
        del self.producer
        in_thread(_destroy, self._waiter, last_reference)

    def _serve(self, call: Callable[[float], int], timeout: float) -> None:
        try:
            call(timeout)
        except KafkaException as fatal:
            self.broken = True
            self.diagnosis.note(fatal.args[0])


def _file(errors: dict[int, KafkaError], index: int, error: KafkaError, _: object) -> None:
    errors[index] = error


def _destroy(waiter: ThreadPoolExecutor, last_reference: list[Producer]) -> None:
    waiter.shutdown()
    producer = last_reference.pop()
    # Unserved reports would keep their callbacks alive for ever.
    deadline = time.monotonic() + 1
    while len(producer) and time.monotonic() < deadline:
        try:
            producer.flush(0.1)
        except KafkaException:
            continue
