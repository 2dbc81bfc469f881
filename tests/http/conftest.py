from contextlib import ExitStack

import pytest

from tests.http.fakes import Provider, Receiver
from tests.http.relayed import Relayed


@pytest.fixture
def serve():
    """Starts a fake, and stops it after the test."""
    with ExitStack() as started:
        yield started.enter_context


@pytest.fixture
def receiver(serve):
    return serve(Receiver())


@pytest.fixture
def provider(serve):
    return lambda name, *args, **options: serve(Provider(name, *args, **options))


@pytest.fixture
def relayed(db, sql, relays):
    return Relayed(db, sql, relays)
