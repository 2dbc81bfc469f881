"""How long things are kept."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from outbox.relay.config import Config

__all__ = ["Periods"]

_MONTH = 30 * 86_400.0
# Longer than this is forever, and would leave PostgreSQL's calendar when subtracted from today.
_FOREVER = 1_000 * 365 * 86_400.0


@dataclass(frozen=True)
class Periods:
    """In seconds."""

    events: float
    inbox: float
    jobs: float

    def __post_init__(self) -> None:
        for name, seconds in vars(self).items():
            object.__setattr__(self, name, min(seconds, _FOREVER))

    @classmethod
    def of(cls, config: "Config") -> Self:
        # A mark must outlive its event, or a replay would be handled a second time.
        inbox = config.inbox_retention or max(_MONTH, 2 * config.retention)
        return cls(config.retention, inbox, config.job_retention)
