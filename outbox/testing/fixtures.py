"""Pytest fixtures. Load them with `pytest_plugins = ["outbox.testing"]`."""

from collections.abc import Iterator

import pytest
from sqlalchemy import Engine
from sqlalchemy.orm import Session

from outbox.testing.recording import RecordingDestination


@pytest.fixture
def outbox_session(outbox_engine: Engine) -> Iterator[Session]:
    """A Session whose commits are undone after the test. Define `outbox_engine` yourself."""
    with (
        outbox_engine.connect() as connection,
        Session(connection, join_transaction_mode="create_savepoint") as session,
    ):
        connection.begin()
        yield session


@pytest.fixture
def outbox_destination() -> RecordingDestination:
    """A destination for `drain` that takes every topic."""
    return RecordingDestination()
