"""What an adapter can report about one event. The relay decides what follows.

A `reason` is stored and shown to operators, so it must hold no secret.
"""

from dataclasses import KW_ONLY, dataclass

__all__ = [
    "Acknowledged",
    "Failure",
    "NotSent",
    "Outcome",
    "Rejected",
    "Response",
    "Retry",
    "Unavailable",
    "Unknown",
]


@dataclass(frozen=True, slots=True)
class Response:
    """The destination's answer, kept for the application and the operator."""

    status: int | None
    body: bytes


@dataclass(frozen=True, slots=True)
class Acknowledged:
    """The destination has this very event."""

    response: Response | None = None


@dataclass(frozen=True, slots=True)
class Failure:
    reason: str
    _: KW_ONLY
    response: Response | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Retry(Failure):
    """This send had no effect, and a later one may succeed."""

    after: float | None = None
    """Seconds to wait, in place of the backoff."""
    blameless: bool = False
    """Neither the event nor the whole destination is at fault, as with a missing topic."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Rejected(Failure):
    """The destination will never take this event as it is."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Unknown(Failure):
    """The send may or may not have had its effect."""

    after: float | None = None
    repeatable: bool = True
    """False when the same key can only bring the same answer, as with a stored 500."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Unavailable(Failure):
    """The destination takes nothing for now. With a `key_window`, the call surely had no effect."""

    after: float | None = None
    pause: bool = False
    """It asked for no more: stop until an operator resumes it."""


@dataclass(frozen=True, slots=True)
class NotSent:
    """A batch stopped short of this event. Nothing is held against it."""


Outcome = Acknowledged | Retry | Rejected | Unknown | Unavailable
