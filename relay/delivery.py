"""An event that has left the fast path: a row of `delivery`, while a relay works on it."""

from dataclasses import dataclass
from typing import Literal

from outbox.adapters import Response
from outbox.schemas.message import Message

State = Literal[
    "pending", "sending", "retrying", "waiting", "scheduled", "dead", "in_doubt", "sent"
]
Queue = tuple[str, str | None]
"""A topic and a key: the unit of order."""


def queue_of(message: Message) -> Queue:
    return message.topic, message.key


@dataclass(slots=True)
class Delivery:
    message: Message
    state: State = "pending"
    queued: bool = False
    """It has a place in its key's queue."""
    first_attempt_at: float | None = None
    first_failure_at: float | None = None
    tries: int = 0
    attempts: int = 0
    crashes: int = 0
    uncertain: bool = False
    error: str | None = None
    due_at: float | None = None
    response: Response | None = None
    watched: bool = False
    """Should the relay die during this send, that counts against the event."""
