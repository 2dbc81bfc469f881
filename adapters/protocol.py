"""What the relay asks of an adapter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar
from uuid import UUID, uuid5

from outbox.adapters.outcomes import Failure, NotSent, Outcome, Unknown
from outbox.adapters.settings import DestinationSettings
from outbox.schemas.message import Message

__all__ = ["Adapter", "BatchAdapter", "Destination", "Finding"]

SettingsT = TypeVar("SettingsT", bound=DestinationSettings)


@dataclass(frozen=True, slots=True)
class Destination:
    name: str
    identity: UUID
    """Stored in the database, and kept through a rename."""
    source: str
    """The CloudEvents source."""

    def idempotency_key(self, message: Message) -> str:
        """The same on every resend of this event to this destination."""
        return str(uuid5(self.identity, message.id))


@dataclass(frozen=True, slots=True)
class Finding:
    """Something that `outbox doctor` found wrong."""

    problem: str
    remedy: str


class Adapter(Generic[SettingsT]):
    """Sends one event at a time. Only `send` must be written.

    The relay calls it for many keys at once, and for one key strictly in turn. The constructor
    must not touch the network.
    """

    Settings: ClassVar[type[DestinationSettings]] = DestinationSettings

    key_window: float | None = None
    """For calls that must not happen twice: the seconds for which the provider remembers an
    idempotency key, or 0 if it has none. None means that a duplicate is harmless."""

    obeys_timeout: bool = False
    """True if `send` always returns within `timeout`, which saves the relay a timer."""

    def __init__(self, settings: SettingsT, destination: Destination) -> None:
        self.settings = settings
        self.destination = destination

    async def open(self) -> None:
        """Runs before the first send. It should succeed while the destination is down."""

    async def close(self) -> None:
        """Drops whatever is in flight, promptly. `open` may follow."""

    async def send(self, message: Message) -> Outcome:
        """An exception, or overrunning `timeout`, counts as `Unknown`."""
        raise NotImplementedError

    async def reconcile(self, message: Message) -> Outcome:
        """Asks whether a call that is about to be put in doubt had its effect.

        `Acknowledged` means that it had, and `Retry` that it had not and may be made again.
        """
        return Unknown("no way to ask the provider")

    async def check(self) -> list[Finding]:
        """Looks for what would stop delivery, without sending an event. Runs while open."""
        return []


class BatchAdapter(Adapter[SettingsT]):
    """Sends thousands of events at once, to a broker that keeps their order."""

    exactly_once: bool = False

    async def send_batch(
        self, messages: Sequence[Message], token: str | None = None
    ) -> Mapping[int, Failure | NotSent]:
        """Returns, by index, every event that was not acknowledged.

        No event may arrive unless each earlier one with its topic and key has. The relay makes one
        call at a time, and cancels it only before `close`. The call must bound its own waits.

        A `token` is given under `exactly_once`. Either every event is then committed together with
        the token, or none is. If the commit's outcome cannot be learnt, raise.
        """
        raise NotImplementedError

    async def take_over(self) -> None:
        """Settles and fences every earlier exactly-once sender. Raises if it cannot."""
        raise NotImplementedError

    async def committed_token(self) -> str | None:
        """After `take_over`: the last token committed, or None if the broker remembers none."""
        raise NotImplementedError

    async def commit_token(self, token: str) -> None:
        """After `take_over`: commits a token with no events."""
        raise NotImplementedError
