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
    from outbox.relay.admin.store import RecordedDestination

_PAYLOAD_SHOWN = 4_000
_ANSWER_SHOWN = 400
_ATTEMPTS_SHOWN = 10
_REMEDIES = {
    "dead": "Fix the cause and run `outbox retry --id {id}`, or give up with `outbox discard`.",
    "in_doubt": "Ask the provider whether it happened, then run `outbox resolve --id {id}` "
    "with --happened or --send-again.",
    "unrouted": "No destination takes its topic. Add a route, or run `outbox discard --id {id}`.",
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
        recorded = {destination.name: destination for destination in admin.destinations()}
        for delivery in story.deliveries:
            say()
            show(_headline(delivery))
            destination = recorded.get(delivery.destination or "")
            if details := list(_details(story, delivery, destination)):
                show(table(["", ""], ((f"  {label}", text) for label, text in details)))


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


def _details(
    story: "Story", delivery: "Delivery", destination: "RecordedDestination | None"
) -> Iterator[tuple[str, str]]:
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
    if remedy := _REMEDIES.get(delivery.state):
        yield "Next", remedy.format(id=story.id)
    elif destination and destination.paused_at and delivery.state not in ("sent", "discarded"):
        yield "Next", f"The destination is paused. Run `outbox resume {destination.name}`."


def _answer(status: int | None, body: bytes | None) -> str:
    return f"{status or ''} {_text(body or b'', _ANSWER_SHOWN)}".strip()
