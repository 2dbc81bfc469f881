"""Cron slots. All times are in UTC, since local ones compare wrongly when clocks go back."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from outbox.errors import ConfigError

__all__ = ["Schedule", "slot_key"]

_SECOND = timedelta(seconds=1)
_DAY = timedelta(days=1)
_EARLIEST_START = timedelta(seconds=60)
_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


def slot_key(slot: datetime) -> str:
    return slot.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _next_on_the_clock(expression: str, zone: ZoneInfo, moment: datetime) -> datetime:
    """Asks CronSim about one UTC offset at a time: it loses slots at a half-hour clock change."""

    def offset(at: datetime) -> timedelta:
        return at.astimezone(zone).utcoffset() or timedelta()

    while True:
        current = offset(moment + _SECOND)
        slot = next(CronSim(expression, moment + current)) - current
        horizon = min(slot, moment + _DAY)
        if offset(horizon) != current:
            # Go to the last second before the change.
            while (span := (horizon - moment) // _SECOND) > 1:
                middle = moment + span // 2 * _SECOND
                moment, horizon = (
                    (middle, horizon) if offset(middle) == current else (moment, middle)
                )
        elif horizon == slot:
            return slot
        else:
            moment = max(horizon, slot - _DAY)


@dataclass(frozen=True)
class Schedule:
    cron: str
    tz: str = "UTC"

    def __post_init__(self) -> None:
        try:
            ZoneInfo(self.tz)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ConfigError(
                f"{self.tz!r} is not a time zone. Use an IANA name, such as Europe/Berlin."
            ) from None
        try:
            self.after(datetime.now(UTC))
        except (CronSimError, StopIteration, ValueError) as error:
            raise ConfigError(
                f"{self.cron!r} is not a usable cron expression ({str(error) or 'never due'}). "
                'Write minute, hour, day, month and weekday, such as "30 2 * * MON-FRI".'
            ) from None

    def slots_after(self, moment: datetime) -> Iterator[datetime]:
        while True:
            yield (moment := self.after(moment))

    def after(self, moment: datetime) -> datetime:
        moment, zone = moment.astimezone(UTC).replace(microsecond=0), ZoneInfo(self.tz)
        # Kubernetes takes `?` for `*`.
        expression = _NICKNAMES.get(self.cron.strip(), self.cron).replace("?", "*")
        series = CronSim(expression, moment.astimezone(zone))
        if not series.fixup_tz:
            return _next_on_the_clock(expression, zone, moment)
        # A fixed time of day. Inside a repeated hour, CronSim offers one from the first pass.
        return next(slot for local in series if (slot := local.astimezone(UTC)) > moment)

    def latest(self, moment: datetime) -> datetime:
        """The last slot at or before `moment`."""
        # Bisects on `after`: CronSim's reverse mode misses slots that a clock change moved.
        high = moment.astimezone(UTC).replace(microsecond=0)
        span = _SECOND
        while self.after(high - span) > high:
            span *= 2
        low = high - span
        while span > _SECOND:
            span /= 2
            if self.after(low + span) <= high:
                low += span
        return self.after(low)

    def slot_for(self, start: datetime) -> datetime:
        """The slot that a start belongs to: the next if it is nearly due, or else the last."""
        last, following = self.latest(start), self.after(start)
        early = min(_EARLIEST_START, (following - last) / 6)
        return following if following - start <= early else last

    def choose(self, named: datetime | None, *, now: datetime) -> datetime:
        """The slot to run now: the current one, unless the user named another."""
        current = self.slot_for(now)
        if named is None:
            return current
        # Running a future slot would make schedulers pass over every one before it.
        if named.tzinfo is None or named > current or self.latest(named) != named.astimezone(UTC):
            raise ConfigError(
                f"{named.isoformat()} is not a past or current slot of {self.cron!r} in {self.tz}. "
                f"Give one with its UTC offset, such as {slot_key(current)}."
            )
        return named.astimezone(UTC)
