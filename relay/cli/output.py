"""Printing and asking. Whatever came from the database goes through `safe` on its way out."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any
from uuid import UUID

from outbox.errors import OutboxError
from outbox.relay.cli.times import format_time

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table
    from rich.text import Text

__all__ = [
    "STATE_STYLES",
    "cell",
    "confirm",
    "console",
    "plural",
    "print_json",
    "safe",
    "say",
    "show",
    "table",
]

STATE_STYLES = {
    "pending": "",
    "retrying": "yellow",
    "waiting": "yellow",
    "scheduled": "cyan",
    "dead": "bold red",
    "in_doubt": "bold magenta",
    "sent": "green",
    "discarded": "dim",
    "unrouted": "yellow",
}


def safe(text: object) -> str:
    """One line, with control, direction and other invisible characters spelt as escapes."""
    line = str(text)
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def say(text: object = "", *, err: bool = False) -> None:
    """Prints one line, unwrapped."""
    print(safe(text), file=sys.stderr if err else sys.stdout)


def plural(count: int, noun: str, nouns: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def print_json(value: object) -> None:
    """Prints one line of ASCII. Takes dataclasses, times, UUIDs and bytes as well."""
    print(json.dumps(value, default=_as_json).replace("\x7f", "\\u007f"))


def _as_json(value: object) -> Any:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, UUID):
        return str(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def console(*, err: bool = False) -> "Console":
    """A console that takes no text for markup."""
    from rich.console import Console

    return Console(stderr=err, markup=False, emoji=False, highlight=False)


def show(renderable: "RenderableType", *, err: bool = False) -> None:
    console(err=err).print(renderable)


def cell(value: object, style: str = "") -> "Text":
    """Any value as terminal-safe text."""
    from rich.text import Text

    if isinstance(value, Text):
        return value
    if value is None or isinstance(value, datetime):
        return Text(format_time(value), style)
    return Text(f"{value:,}" if type(value) is int else safe(value), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """Long cells fold rather than lose text. A heading that starts with ">" aligns right."""
    from rich.table import Table

    result = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headings))
    for heading in headings:
        if heading.startswith(">"):
            result.add_column(heading[1:], justify="right", overflow="fold")
        else:
            result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*map(cell, row))
    return result


def confirm(question: str, *, yes: bool) -> None:
    """Returns only on consent. It asks on stderr, so that --json output stays whole."""
    if yes:
        return
    sys.stdout.flush()
    print(f"{safe(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not (answer and sys.stdin.isatty()):
        say(err=True)
    if answer.strip().lower() not in ("y", "yes"):
        raise OutboxError("Nothing was changed. Answer y, or pass --yes, to go ahead.")
