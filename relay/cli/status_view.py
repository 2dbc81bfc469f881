"""A `Status` as a table, followed by whatever needs an operator."""

from collections.abc import Iterator
from datetime import datetime

from rich.console import Group
from rich.text import Text

from outbox.relay.admin import DestinationStatus, Status
from outbox.relay.cli.output import STATE_STYLES, cell, plural, table
from outbox.relay.cli.times import format_duration, format_time

__all__ = ["format_rate", "render"]

_COUNTED = ("pending", "retrying", "waiting", "scheduled", "dead", "in_doubt")
_HEADINGS = [f">{state.replace('_', ' ').capitalize()}" for state in _COUNTED]
_RELAYS_NAMED = 5


def render(status: Status) -> Group:
    counts = table(
        ["Destination", *_HEADINGS, ">Oldest", ">Sent/s"],
        (_row(name, destination) for name, destination in status.destinations.items()),
    )
    counts.padding = (0, 1, 0, 0)
    for column in counts.columns[1:]:
        column.no_wrap = True
    notes = [
        Text.assemble(cell(f"{name}: ", "bold"), note)
        for name, destination in status.destinations.items()
        for note in _notes(name, destination, status)
    ]
    if status.unrouted:
        advice = (
            f"No destination takes {plural(status.unrouted, 'event')}. "
            "See `outbox list --state unrouted`."
        )
        notes.append(cell(advice, "yellow"))
    return Group(
        counts if status.destinations else cell("No destinations yet: start `outbox relay`."),
        Group("", *notes) if notes else Group(),
        "",
        _relays(status.relays),
        cell(f"Unrouted: {status.unrouted:,}. As of {format_time(status.at)}.", "dim"),
    )


def format_rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 10 else f"{per_second:.2g}"


def _row(name: str, destination: DestinationStatus) -> list[Text]:
    counts = {state: getattr(destination, state) for state in _COUNTED}
    return [
        cell(name, "bold"),
        *(cell(count, STATE_STYLES[state] if count else "dim") for state, count in counts.items()),
        cell(format_duration(destination.oldest_pending_seconds)),
        cell(format_rate(destination.sent_per_second)),
    ]


def _notes(name: str, destination: DestinationStatus, status: Status) -> Iterator[Text]:
    def lasting(start: datetime | None) -> str:
        return f" for {format_duration((status.at - start).total_seconds())}" if start else ""

    if destination.paused:
        reason = f" ({destination.paused_reason})" if destination.paused_reason else ""
        note = f"Paused{lasting(destination.paused_at)}{reason}. Run `outbox resume {name}`."
        yield cell(note, "yellow")
    if destination.problem:
        yield cell(f"Failing{lasting(destination.failing_since)}: {destination.problem}", "red")
    elif destination.retrying:
        # Too few failures to open the breaker: a quiet destination can be down and show only this.
        note = f"{destination.retrying:,} retrying. `outbox list --state retrying` says why."
        yield cell(note, "yellow")
    if status.relays and not destination.relays and not destination.paused:
        yield cell(f"No live relay serves it. Configure it, or run `outbox forget {name}`.", "red")
    if destination.needs_recovery:
        yield cell("The event sequence was rewound. See `outbox doctor`.", "red")
    if destination.dead:
        note = f"{destination.dead:,} dead. See `outbox list --state dead`, then retry or discard."
        yield cell(note, "red")
    if destination.in_doubt:
        note = (
            f"{destination.in_doubt:,} in doubt. See `outbox list --state in_doubt`, then resolve."
        )
        yield cell(note, "magenta")
    if destination.replaying:
        yield cell(f"Replaying, with {plural(destination.replaying, 'event')} to go.", "cyan")


def _relays(relays: list[str]) -> Text:
    if not relays:
        return cell("No relay is running. Start one with `outbox relay`.", "red")
    more = len(relays) - _RELAYS_NAMED
    names = ", ".join(relays[:_RELAYS_NAMED]) + (f" and {more} more" if more > 0 else "")
    return cell(f"{plural(len(relays), 'live relay')}: {names}", "green")
