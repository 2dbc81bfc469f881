"""Sample calls for mypy. Under --strict, an ignore that is not needed is an error too."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import assert_type
from uuid import UUID

import psycopg
from confluent_kafka import Message
from sqlalchemy import Engine
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

import outbox


@dataclass
class Placed:
    id: int


def write(session: Session, connection: psycopg.Connection[tuple[int]], engine: Engine) -> None:
    outbox.register_schema("order.placed", Placed, version=2)
    assert_type(outbox.emit(session, "orders", Placed(7), key=7, headers={"a": "b"}), UUID)
    assert_type(outbox.emit_many(connection, [outbox.Event("orders", None, key="7")]), int)
    assert_type(outbox.Outbox(schema="other").emit(engine.connect(), "orders", b""), UUID)
    assert_type(outbox.testing.assert_emitted(session, "orders", key=7).id, str)
    outbox.emit(engine, "orders", {})  # type: ignore[arg-type]
    outbox.emit(session, "orders", {}, "7")  # type: ignore[call-arg]
    outbox.emitt(session, "orders", {})  # type: ignore[attr-defined]


async def consume(
    session: AsyncSession, message: Message, events: AsyncIterator[outbox.Event], ids: list[UUID]
) -> None:
    event = outbox.inbox.from_kafka(message)
    assert_type(await outbox.inbox.aclaim(session, "billing", event.id), bool)
    assert_type(await outbox.inbox.aclaim_many(session, "billing", ids), list[UUID])
    assert_type(await outbox.aemit_many(session, events), int)
    outbox.emit(session, "orders", {})  # type: ignore[arg-type]
