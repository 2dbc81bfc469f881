"""`outbox show`."""

import base64
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outbox.relay.cli.options import Json, admin_command
from outbox.relay.cli.output import STATE_STYLES, cell, plural, print_json, say, show, table
from outbox.relay.cli.times import format_time

if TYPE_CHECKING:
    from rich.text import Text

    from outbox.relay.admin import Admin, Delivery, Story

_PAYLOAD_SHOWN = 4_000
_ANSWER_SHOWN = 400
_ATTEMPTS_SHOWN = 10
# Each command has a line of its own, so that it can be copied.
_REMEDIES = {
    "dead": (
        "Fix the cause and retry it, or give up on it:",
        "  outbox retry {this}",
        "  outbox discard {this}",
    ),
    "in_doubt": (
        "Ask the provider whether it happened, then run one of:",
        "  outbox resolve {this} --happened",
        "  outbox resolve {this} --send-again",
    ),
    "unrouted": ("Add its topic to a destination, or give up on it:", "  outbox discard {this}"),
}


@admin_command
def show_event(
    admin: "Admin",
    event_id: Annotated[str, typer.Argument(metavar="ID", help="The event's UUID.")],
    payload: Annotated[
        bool, typer.Option("--payload", help="Print only the payload: its exact bytes, if piped.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Tell one event's story."""
    story = admin.show(event_id)
    if payload and not sys.stdout.isatty():
        sys.stdout.buffer.write(story.payload or b"")
    elif payload:
        say(_text(story.payload or b""))
    elif as_json:
        print_json(vars(story) | _payload_as_json(story.payload))
    else:
        show(table(["", ""], ((cell(k, "bold"), v) for k, v in _facts(story) if v is not None)))
        paused = {found.name for found in admin.destinations() if found.paused_at}
        for delivery in story.deliveries:
            say()
            show(_headline(delivery))
            if details := list(_details(delivery)):
                show(table(["", ""], ((f"  {label}", text) for label, text in details)))
            for line in _next_steps(story, delivery, paused):
                say(f"  {line}")


def _payload_as_json(payload: bytes | None) -> dict[str, Any]:
    """The parsed payload for reading, and its bytes for whoever needs them exact."""
    if payload is None:
        return {"payload": None, "payload_base64": None}
    try:
        parsed = json.loads(payload)
        json.dumps(parsed, allow_nan=False)
    except (ValueError, RecursionError):
        parsed = None
    return {"payload": parsed, "payload_base64": base64.b64encode(payload).decode()}


def _text(data: bytes, limit: int | None = None) -> str:
    shown = data[:limit].decode(errors="backslashreplace")
    return shown if limit is None or len(data) <= limit else f"{shown}... ({len(data):,} bytes)"


def _facts(story: "Story") -> Iterator[tuple[str, object]]:
    yield "Event", story.id
    yield "Topic", story.topic
    yield "Key", story.key
    yield "Type", story.type
    yield "Written", story.created_at
    yield "Deliver at", story.deliver_at
    yield "Schema", story.dataschema
    yield "Trace", story.traceparent
    for name, value in story.headers.items():
        yield "Header", f"{name}: {value}"
    if story.payload is None:
        yield "Payload", "none (a tombstone)"
    else:
        yield "Payload", _text(story.payload, _PAYLOAD_SHOWN)


def _headline(delivery: "Delivery") -> "Text":
    name = delivery.destination or "No destination"
    state = str(delivery.state)
    if delivery.sent_at:
        state += f" at {format_time(delivery.sent_at)}"
    elif delivery.due_at and delivery.state in ("retrying", "scheduled"):
        state += f", due at {format_time(delivery.due_at)}"
    replay = f" (replay {delivery.replay})" if delivery.replay else ""
    return cell(f"{name}{replay}: ", "bold").append(cell(state, STATE_STYLES[delivery.state]))


def _details(delivery: "Delivery") -> Iterator[tuple[str, str]]:
    attempts = delivery.attempts[-_ATTEMPTS_SHOWN:]
    if hidden := len(delivery.attempts) - len(attempts):
        yield "Earlier", f"{plural(hidden, 'attempt')}, which --json lists"
    answers = set()
    for number, attempt in enumerate(attempts, hidden + 1):
        reason = f": {attempt.reason}" if attempt.reason else ""
        yield f"Attempt {number}", f"{format_time(attempt.at)} {attempt.outcome}{reason}"
        if answer := _answer(attempt.response_status, attempt.response_body):
            answers.add(answer)
            yield "", answer
    if delivery.error and delivery.error not in (attempt.reason for attempt in attempts):
        yield "Last error", delivery.error
    answer = _answer(delivery.response_status, delivery.response_body)
    if answer and answer not in answers:
        yield "Answer", answer
    if head := delivery.waits_behind:
        reason = f": {head.error}" if head.error else ""
        yield "Waits behind", f"{head.id}, which is {head.state}{reason}"


def _next_steps(story: "Story", delivery: "Delivery", paused: set[str]) -> Iterator[str]:
    this = f"--id {story.id}"
    if sum(other.state in _REMEDIES for other in story.deliveries) > 1:
        this += f" --destination {delivery.destination}"
    for line in _REMEDIES.get(delivery.state, ()):
        yield line.format(this=this)
    if delivery.destination in paused and delivery.state not in ("sent", "discarded"):
        yield f"The destination is paused. Run `outbox resume {delivery.destination}`."


def _answer(status: int | None, body: bytes | None) -> str:
    return f"{status or ''} {_text(body or b'', _ANSWER_SHOWN)}".strip()
