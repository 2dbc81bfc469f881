"""A batch's events as Kafka records: where each goes, and how large it is."""

from collections.abc import Sequence

from outbox.adapters.kafka.client import Topic
from outbox.adapters.kafka.formats import Encoder
from outbox.adapters.kafka.settings import KafkaSettings
from outbox.schemas.message import Message

__all__ = ["Records"]


class Records:
    def __init__(
        self, messages: Sequence[Message], settings: KafkaSettings, encode: Encoder
    ) -> None:
        self.messages = messages
        self.encode = encode
        self.partitioner = settings.partitioner
        self.compressed = settings.properties().get("compression.type", "none") != "none"
        self.topics: dict[str, Topic] = {}
        """Kafka topics by event topic. One that takes no records has no partitions."""

    def topic(self, index: int) -> Topic:
        return self.topics[self.messages[index].topic]

    def is_keyless(self, index: int) -> bool:
        return self.messages[index].key is None

    def place(self, index: int) -> tuple[str, int]:
        message, topic = self.messages[index], self.topic(index)
        key = message.id if message.key is None else message.key
        return topic.name, self.partitioner(key.encode(), topic.partitions)

    def size(self, index: int) -> int:
        """The uncompressed size on the wire, less a few bytes that every record has."""
        message = self.messages[index]
        value, headers = self.encode(message)
        texts = [message.key or "", *headers, *headers.values()]
        fields = [value or b"", *map(str.encode, texts)]
        # Each field follows its length, as a signed varint.
        return sum(len(field) + len(field).bit_length() // 7 + 1 for field in fields)
