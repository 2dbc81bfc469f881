"""Finds the culprits among a batch's refused records.

A broker refuses a whole request, and the client gives each of its records the same error. So a
record is at fault only if it went alone.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from confluent_kafka import KafkaError

from outbox.adapters.kafka.errors import is_about_topic, topic_problem
from outbox.adapters.kafka.obstacles import Obstacles
from outbox.adapters.kafka.records import Records
from outbox.adapters.outcomes import Failure, Rejected, Retry

__all__ = ["Refusals"]

_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
# Trying a forbidden topic again costs a producer.
_REFUSING_TOPIC_PAUSE = 5.0
_KEYLESS_TRIALS = 3
_NEEDS_KEY = "a compacted topic takes only records with a key"


class Refusals:
    def __init__(self, records: Records, obstacles: Obstacles) -> None:
        self._records = records
        self._obstacles = obstacles
        self._suspects: list[int] = []
        self._keyless_suspect: int | None = None
        # Each refusal costs a producer, so what it shows is applied to the rest of the batch.
        self._smallest_refused: dict[str, int] = {}
        self._keyless_refused: Counter[str] = Counter()

    def blame(self, errors: Mapping[int, KafkaError], batch_size: int) -> dict[int, Failure]:
        """Returns the culprits that these reports prove, and narrows the search for others."""
        oversized, invalid = defaultdict(list), defaultdict(list)
        for index, error in errors.items():
            if error.code() in _TOO_LARGE:
                oversized[self._records.place(index)].append(index)
            elif error.code() == KafkaError.INVALID_RECORD:
                invalid[self._records.place(index)].append(index)
            elif is_about_topic(error):
                topic = self._records.topic(index).name
                self._obstacles.bar(topic, None, topic_problem(topic, error), _REFUSING_TOPIC_PAUSE)
        culprits: dict[int, Failure] = {}
        for (topic, _), indexes in oversized.items():
            culprits |= self._blame_size(topic, indexes, batch_size)
        for (topic, _), indexes in invalid.items():
            if len(indexes) == 1:
                culprits[indexes[0]] = self._invalid(topic, indexes[0])
        self._suspects = sorted(i for group in invalid.values() if len(group) > 1 for i in group)
        self._keyless_suspect = next(filter(self._records.is_keyless, self._suspects), None)
        return culprits

    def foresee(self, index: int) -> Failure | None:
        topic = self._records.topic(index).name
        if topic in self._smallest_refused:
            size = self._records.size(index)
            if size >= self._smallest_refused[topic]:
                return _too_large(topic, size)
        if self._keyless_refused[topic] >= _KEYLESS_TRIALS and self._records.is_keyless(index):
            return Retry(f"The Kafka topic {topic} refused other records like it: {_NEEDS_KEY}")
        return None

    def split(self, unsent: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        """What to send next and what to keep back, so that a refusal halves the suspects."""
        keyless, self._keyless_suspect = self._keyless_suspect, None
        if keyless is not None and keyless in unsent:
            return [keyless], [index for index in unsent if index != keyless]
        if self._suspects:
            self._suspects = sorted(set(self._suspects).intersection(unsent))
        if not self._suspects:
            return unsent, ()
        cut = bisect_right(unsent, self._suspects[(len(self._suspects) - 1) // 2])
        return unsent[:cut], unsent[cut:]

    def _blame_size(self, topic: str, indexes: list[int], batch_size: int) -> dict[int, Failure]:
        sizes = {index: self._records.size(index) for index in indexes}
        alone = {i: size for i, size in sizes.items() if size >= batch_size or len(sizes) == 1}
        if not alone:
            smaller = max(min(batch_size, sum(sizes.values())) // 4, 1)
            self._obstacles.batch_size = min(self._obstacles.batch_size, smaller)
        elif not self._records.compressed:
            smallest = min(alone.values())
            self._smallest_refused[topic] = min(
                smallest, self._smallest_refused.get(topic, smallest)
            )
        return {index: _too_large(topic, size) for index, size in alone.items()}

    def _invalid(self, topic: str, index: int) -> Rejected:
        reason = f"The Kafka topic {topic} refused the record as invalid"
        if not self._records.is_keyless(index):
            return Rejected(f"{reason}: see the broker's log")
        self._keyless_refused[topic] += 1
        return Rejected(f"{reason}: {_NEEDS_KEY}")


def _too_large(topic: str, size: int) -> Rejected:
    return Rejected(
        f"The record's {size:,} bytes are too large for the Kafka topic {topic}: "
        "raise its max.message.bytes"
    )
