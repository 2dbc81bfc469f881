"""Times as people type and read them."""

import re
from datetime import UTC, datetime, time, timedelta
from itertools import pairwise

from outbox.errors import ConfigError
from outbox.schemas.units import parse_duration

__all__ = ["format_duration", "format_time", "parse_seconds", "parse_time"]

_DAYS_AGO = {"today": 0, "yesterday": 1}
_UNITS = (("d", 86_400), ("h", 3_600), ("m", 60), ("s", 1))


def parse_time(text: str, now: datetime | None = None) -> datetime:
    """Reads "2h", "yesterday", "09:30", "2027-01-02" or ISO 8601. No offset means local time."""
    try:
        moment = _parse(text.strip(), now or datetime.now(UTC))
        earlier, later = (moment.replace(fold=fold).astimezone(UTC) for fold in (0, 1))
    except (ValueError, OverflowError):
        raise ConfigError(
            f"{text!r} is not a time. Write an age such as 2h or 7d, today, yesterday, 09:30, "
            "2027-01-02, or 2027-01-02T09:30+01:00."
        ) from None
    if earlier != later:
        raise ConfigError(
            f"The clocks changed at {text!r}, so it happened twice or never. "
            "Add an offset, as in 2027-01-02T09:30+01:00."
        )
    return earlier


def _parse(text: str, now: datetime) -> datetime:
    lower = text.lower()
    if lower == "now":
        return now
    clock = re.fullmatch(r"(today|yesterday)?\s*(\d\d?:\d\d\S*)?", lower)
    if text and clock:
        day = now.astimezone().date() - timedelta(days=_DAYS_AGO[clock[1] or "today"])
        written = re.sub(r"^\d:", r"0\g<0>", clock[2] or "00:00").upper()
        return datetime.combine(day, time.fromisoformat(written))
    # Python takes any character for the separator, so "2027-01-02+01:00" would be one o'clock.
    if re.match(r"\d{4}-?\d\d-?\d\d([t ]|$)", lower):
        return datetime.fromisoformat(re.sub(r"\s*(UTC|GMT)$", "Z", text.upper()))
    return now - timedelta(seconds=parse_duration(text.removeprefix("-").removesuffix("ago")))


def parse_seconds(text: str, option: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise ConfigError(f"{option}: {error}.") from None


def format_time(moment: datetime | None) -> str:
    """Local time with its offset, in a form that `parse_time` reads back."""
    if moment is None:
        return "-"
    return moment.astimezone().isoformat(" ", "seconds").replace("+00:00", "Z")


def format_duration(seconds: float | None) -> str:
    """The two largest units, such as "3h05m"."""
    if seconds is None:
        return "-"
    whole = max(int(seconds), 0)
    for (unit, size), (next_unit, next_size) in pairwise(_UNITS):
        if whole >= size:
            return f"{whole // size}{unit}{whole % size // next_size:02}{next_unit}"
    return f"{whole}s"
