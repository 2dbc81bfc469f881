"""Checking what users pass in, and what the ledger stores of results and errors."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from outbox.errors import ConfigError, InvalidEventError
from outbox.jobs.errors import RunError
from outbox.schemas.event import Key
from outbox.schemas.payload import encode_payload
from outbox.schemas.units import parse_duration

__all__ = [
    "DEFAULT_LEASE",
    "Duration",
    "Limits",
    "checked_name",
    "describe",
    "encode_result",
    "seconds",
]

Duration = str | timedelta

DEFAULT_LEASE = "60s"
_MAX_NAME_BYTES = 1_000
_MAX_RESULT_BYTES = 1 << 20
_MAX_ERROR_LENGTH = 500
_MAX_SECONDS = 366 * 86_400


def checked_name(value: object, what: str) -> str:
    # Other types may print differently next time, and None would make every key the same.
    text = str(value) if isinstance(value, Key) else ""
    if not text or len(text.encode(errors="replace")) > _MAX_NAME_BYTES:
        raise ConfigError(
            f"A {what} must be text of 1 to {_MAX_NAME_BYTES} bytes, an integer or a UUID; "
            f"got {value!r:.60}."
        )
    if re.search("[\0\ud800-\udfff]", text):
        raise ConfigError(f"The {what} {text!r} has a character that PostgreSQL cannot store.")
    return text


def seconds(value: Duration, what: str, *, least: float = 0) -> float:
    try:
        amount = value.total_seconds() if isinstance(value, timedelta) else parse_duration(value)
    except ValueError as error:
        raise ConfigError(f"{what}: {error}.") from None
    if not least <= amount <= _MAX_SECONDS:
        raise ConfigError(f"{what} must be between {least:g}s and 366d; got {value}.")
    return amount


@dataclass(frozen=True)
class Limits:
    lease: float
    timeout: float | None
    # None waits just long enough to tell a live holder from a dead one.
    wait: float | None

    @classmethod
    def of(cls, lease: Duration, timeout: Duration | None, wait: Duration | None) -> Self:
        return cls(
            seconds(lease, "lease", least=1),
            None if timeout is None else seconds(timeout, "timeout", least=0.001),
            None if wait is None else seconds(wait, "wait"),
        )


def encode_result(result: Any) -> str:
    try:
        # In a list, None and bytes get no special treatment as payloads.
        listed, _ = encode_payload([result])
    except InvalidEventError as error:
        raise RunError("The result cannot be stored. Return what JSON can hold.") from error
    assert listed
    if len(encoded := listed[1:-1]) > _MAX_RESULT_BYTES:
        raise RunError("The result is over 1 MiB. Store it in a table, and return its id.")
    return encoded.decode()


def describe(error: BaseException) -> str:
    """The first line only: later ones hold SQL parameters and row values."""
    message = str(error).strip().partition("\n")[0][: 4 * _MAX_ERROR_LENGTH]
    # A URL's user, path and query can each be a secret.
    message = re.sub(r"(://)(?:\S*@)?([^\s/?#]*)\S*", r"\1\2", message)
    line = f"{type(error).__name__}: {message}".removesuffix(": ")[:_MAX_ERROR_LENGTH]
    return line.replace("\0", "").encode(errors="replace").decode()
