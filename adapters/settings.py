"""Settings that every destination has, and the value types that they are written in."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from outbox.schemas.units import parse_duration, parse_rate

__all__ = ["DestinationSettings", "Duration", "RetrySettings", "Section"]

Duration = Annotated[float, BeforeValidator(parse_duration), Field(gt=0)]
"""Seconds, written as "15s" or "1h30m"."""
Rate = Annotated[float, BeforeValidator(parse_rate), Field(gt=0)]


class Section(BaseModel):
    """A table of the configuration file."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class RetrySettings(Section):
    max_attempts: int = Field(default=10, ge=1)
    initial_delay: Duration = 5.0
    max_delay: Duration = 36_000.0

    @model_validator(mode="after")
    def _check_delays(self) -> "RetrySettings":
        if "initial_delay" in self.model_fields_set and self.initial_delay > self.max_delay:
            raise ValueError("initial_delay is longer than max_delay: swap or change them")
        return self


class DestinationSettings(Section):
    type: str
    topics: list[str] = Field(min_length=1)
    renamed_from: str | None = None
    on_dead: Literal["hold", "skip"] = "hold"
    retry: RetrySettings = RetrySettings()
    timeout: Duration = 15.0
    concurrency: int = Field(default=64, ge=1, le=10_000)
    rate_limit: Rate | None = None

    @field_validator("topics")
    @classmethod
    def _check_patterns(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            if not re.fullmatch(r"[A-Za-z0-9._*-]{1,249}", pattern):
                raise ValueError(
                    f"{pattern!r} can match no topic: give each topic as its own string of "
                    "letters, digits, '.', '_' and '-', with '*' for any run of them"
                )
        return patterns
