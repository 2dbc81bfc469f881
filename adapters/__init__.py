"""Adapters send events and report one outcome for each. Subclass `Adapter` to write your own."""

from outbox.adapters.blocking import BlockingAdapter
from outbox.adapters.outcomes import (
    Acknowledged,
    Failure,
    NotSent,
    Outcome,
    Rejected,
    Response,
    Retry,
    Unavailable,
    Unknown,
)
from outbox.adapters.protocol import Adapter, BatchAdapter, Destination, Finding
from outbox.adapters.settings import DestinationSettings
from outbox.schemas.message import Message

__all__ = [
    "Acknowledged",
    "Adapter",
    "BatchAdapter",
    "BlockingAdapter",
    "Destination",
    "DestinationSettings",
    "Failure",
    "Finding",
    "Message",
    "NotSent",
    "Outcome",
    "Rejected",
    "Response",
    "Retry",
    "Unavailable",
    "Unknown",
]
