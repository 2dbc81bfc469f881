from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest

from tests.writer.apps import KINDS, App


@pytest.fixture(scope="module")
def shared_db(postgres, migrated_template):
    url = postgres.create_database(template=migrated_template)
    with psycopg.connect(url, autocommit=True) as connection:
        yield url, connection
    postgres.drop_database(url)


@pytest.fixture
def db(shared_db):
    """These tests are many and short, so a module's share one database."""
    url, connection = shared_db
    connection.execute("DELETE FROM outbox.event; DELETE FROM outbox.inbox")
    return url


@pytest.fixture
def sql(db, shared_db):
    return shared_db[1]


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


@pytest.fixture
def connect(db, background):
    with ExitStack() as opened:
        yield lambda kind, url=db, **options: opened.enter_context(
            closing(App(kind, url, **options))
        )


@pytest.fixture
def app(connect, kind):
    return connect(kind)
