"""Calls an adapter without a relay."""

import asyncio
import json
from contextlib import asynccontextmanager
from uuid import UUID, uuid4

import uvloop

from outbox.adapters import Destination, Message
from outbox.adapters.registry import adapter_class

DESTINATION = Destination("test", UUID(int=7), "/shop")


def message(payload=None, *, headers=None, **fields):
    """Bytes are taken as JSON text, unless `content_type` says otherwise."""
    payload = payload if isinstance(payload, bytes) else json.dumps(payload or {"n": 1}).encode()
    defaults = {
        "seq": 1,
        "lane": 0,
        "topic": "orders",
        "key": "7",
        "id": str(uuid4()),
        "type": "order.placed",
        "time": "2027-01-02T03:04:05.000006Z",
        "payload": payload,
        "content_type": "application/json",
        "headers_json": headers and json.dumps(headers),
    }
    return Message(**defaults | fields)


def tombstone(**fields):
    return message(**fields)._replace(payload=None, content_type=None)


def build(table):
    kind = adapter_class(table["type"])
    return kind(kind.Settings.model_validate(table), DESTINATION)


@asynccontextmanager
async def opened(table):
    adapter = build(table)
    await adapter.open()
    try:
        yield adapter
    finally:
        await adapter.close()


def run(table, use):
    """Awaits `use(adapter)` on the event loop that the relay uses."""

    async def main():
        async with opened(table) as adapter:
            return await use(adapter)

    return uvloop.run(main())


def send_all(table, *messages):
    async def in_turn(adapter):
        # The relay allows no longer than this.
        limit = adapter.settings.timeout
        return [await asyncio.wait_for(adapter.send(each), limit) for each in messages]

    return run(table, in_turn)


def send(table, one=None):
    return send_all(table, one or message())[0]


def check(table):
    return run(table, lambda adapter: adapter.check())
