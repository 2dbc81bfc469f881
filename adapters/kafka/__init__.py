"""Delivery to Apache Kafka. See docs/kafka.md."""

from outbox.adapters.kafka.adapter import KafkaAdapter
from outbox.adapters.kafka.settings import KafkaSettings

__all__ = ["KafkaAdapter", "KafkaSettings"]
