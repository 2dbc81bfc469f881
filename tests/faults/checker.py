"""Compares what was committed with what arrived. It imports nothing of the product."""

from collections import defaultdict
from typing import NamedTuple

import orjson

LOST = "lost"
UNCOMMITTED = "sent but never committed"
MISROUTED = "sent to the wrong destination"
OUT_OF_ORDER = "first arrival out of order"
WRONG_ID = "id changed or shared"
WRONG_BYTES = "key or bytes changed"
TWICE = "happened twice"


class Arrival(NamedTuple):
    id: str | None  # The event's id or its idempotency key, if the destination is given one.
    body: bytes
    key: str | None = None
    effect: bool = True  # False when an API recognised the idempotency key.


class Promise(NamedTuple):
    """What one destination is owed."""

    topics: list[str]
    once: bool = False
    keyed: bool = False  # It is told the event's key.
    event_ids: bool = True


class Violations(defaultdict):
    """Examples, by destination and kind."""

    def __init__(self):
        super().__init__(list)

    def __str__(self):
        return "\n".join(
            f"{where}: {kind} ({len(examples)}), such as {examples[:3]}"
            for (where, kind), examples in self.items()
        )


def identify(body):
    payload = orjson.loads(body)
    return payload["nonce"], payload["number"]


def check(entries, promise, arrivals):
    """Yield `(kind, example)` for each violation. `arrivals` are in order within each key."""
    entries = {entry.nonce: entry for entry in entries}
    first_ids, owners, effects, latest = {}, {}, set(), {}
    for arrival in arrivals:
        event = nonce, number = identify(arrival.body)
        entry = entries.get(nonce)
        if entry is None or number not in entry.numbers:
            yield UNCOMMITTED, event
            continue
        if entry.topic not in promise.topics:
            yield MISROUTED, event
        key = entry.key(number)
        if arrival.body != orjson.dumps(entry.payload(number)) or (
            promise.keyed and arrival.key != key
        ):
            yield WRONG_BYTES, (event, arrival)

        emitted_id = entry.id if promise.event_ids else None
        if arrival.id != first_ids.setdefault(event, emitted_id or arrival.id) or (
            arrival.id and owners.setdefault(arrival.id, event) != event
        ):
            yield WRONG_ID, (event, arrival.id)

        if not arrival.effect:
            continue
        if event in effects:
            if promise.once:
                yield TWICE, (event, entry.kind, arrival.id)
        elif entry.kind == "ordered":
            if number < latest.get((entry.topic, key), -1):
                yield OUT_OF_ORDER, (event, entry.topic, key)
            else:
                latest[entry.topic, key] = number
        effects.add(event)

    for entry in entries.values():
        if entry.topic in promise.topics:
            missing = (n for n in entry.numbers if (entry.nonce, n) not in effects)
            yield from ((LOST, (entry, number)) for number in missing)
