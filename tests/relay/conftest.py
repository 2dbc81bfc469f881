import psycopg
import pytest

from tests.http.fakes import Receiver


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def other():
    """A second receiver."""
    with Receiver() as server:
        yield server


@pytest.fixture
def writer(db):
    """Opens connections whose transactions the test commits by hand."""
    opened = []

    def connect(url=db):
        opened.append(psycopg.connect(url))
        return opened[-1]

    yield connect
    for connection in opened:
        connection.close()
