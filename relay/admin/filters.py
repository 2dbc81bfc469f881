"""Which events a command is about."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, Literal, get_args
from uuid import UUID

from outbox.errors import ConfigError
from outbox.relay.config_file import suggest

__all__ = ["STATES", "Filter", "State", "parse_id"]

State = Literal[
    "pending",
    "retrying",
    "waiting",
    "scheduled",
    "dead",
    "in_doubt",
    "sent",
    "discarded",
    "unrouted",
]
STATES: tuple[State, ...] = get_args(State)


@dataclass(frozen=True, kw_only=True)
class Filter:
    """An event must pass every field that is given, by matching any of that field's values."""

    destinations: Sequence[str] = ()
    topics: Sequence[str] = ()
    """`*` stands for any run of characters."""
    keys: Sequence[str] = ()
    types: Sequence[str] = ()
    """`*` stands for any run of characters."""
    ids: Sequence[UUID] = ()
    states: Sequence[State] = ()
    since: datetime | None = None
    """Written at or after this time."""
    until: datetime | None = None
    """Written before this time."""

    def __post_init__(self) -> None:
        for name, value in self._given().items():
            if isinstance(value, str | UUID):
                raise ConfigError(f"Give {name} as a list, such as {name}=[{value!r}].")
            if isinstance(value, datetime) and value.utcoffset() is None:
                raise ConfigError(f"{name} has no time zone. Give it a tzinfo.")
        for state in self.states:
            if state not in STATES:
                raise ConfigError(f"There is no state {state!r}. {suggest(state, STATES)}")
        if self.since and self.until and self.since >= self.until:
            raise ConfigError("--since is not earlier than --until, so nothing can match.")

    def as_json(self) -> dict[str, Any]:
        """The fields that were given, as JSON values."""
        return {
            name: value.isoformat() if isinstance(value, datetime) else [str(v) for v in value]
            for name, value in self._given().items()
        }

    def _given(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value or value == ""}


def parse_id(value: str | UUID) -> UUID:
    try:
        return UUID(str(value).strip())
    except ValueError:
        raise ConfigError(
            f"{value!r} is not an event id. Give the whole UUID, as `outbox list` shows it."
        ) from None
