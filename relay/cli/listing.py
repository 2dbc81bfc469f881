"""`outbox list`."""

import shutil
import sys
from collections.abc import Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, Annotated

import typer

from outbox.relay.cli.options import Json, admin_command
from outbox.relay.cli.output import print_json, safe, say
from outbox.relay.cli.times import format_time

if TYPE_CHECKING:
    from outbox.relay.admin import Admin, EventState, Filter

_HEADINGS = ("ID", "WRITTEN", "STATE", "DESTINATION", "TOPIC", "KEY", "TYPE", "ERROR")
_ROWS_MEASURED = 100
_WIDEST_COLUMN = 40


@admin_command
def list_events(
    admin: "Admin",
    where: "Filter",
    limit: Annotated[
        int | None,
        typer.Option("--limit", "-n", min=0, max=sys.maxsize, metavar="N", help="Stop after N."),
    ] = None,
    newest_first: Annotated[
        bool, typer.Option("--newest-first", "-r", help="Start from the latest event.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List events, with their state at each destination."""
    events = islice(admin.events(where, newest_first=newest_first), limit)
    if as_json:
        for event in events:
            print_json(event)
    else:
        _print_columns(map(_cells, events))


def _cells(event: "EventState") -> tuple[str, ...]:
    destination = f"{event.destination} (replay {event.replay})" if event.replay else None
    values = (destination or event.destination, event.topic, event.key, event.type)
    return (
        str(event.id),
        format_time(event.created_at),
        event.state,
        *("-" if value is None else safe(value) for value in values),
        safe(event.error) if event.error and event.state != "sent" else "",
    )


def _print_columns(rows: Iterator[tuple[str, ...]]) -> None:
    """One line a row where it fits, as it always does in a pipe. Otherwise details go below."""
    from rich.cells import cell_len, chop_cells

    first = list(islice(rows, _ROWS_MEASURED))
    if not first:
        say("No events match.", err=True)
        return
    widths = [
        min(max(map(cell_len, column)), _WIDEST_COLUMN)
        for column in zip(_HEADINGS, *first, strict=True)
    ]
    screen = shutil.get_terminal_size(fallback=(sys.maxsize, 0)).columns
    stacked = sum(widths) + 2 * len(widths) > screen
    for row in chain([_HEADINGS], first, rows):
        padded = [text + " " * (w - cell_len(text)) for text, w in zip(row, widths, strict=True)]
        lines = ["  ".join(padded)]
        if stacked:
            lines = ["  ".join(padded[:3]), "  ".join(["", *padded[3:-1]]), f"  {row[-1]}"]
        for line in filter(None, map(str.rstrip, lines)):
            print("\n".join(chop_cells(line, screen)) if cell_len(line) > screen else line)
