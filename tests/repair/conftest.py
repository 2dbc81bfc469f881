import pytest

from outbox.relay.admin import Admin
from tests.http.fakes import Server
from tests.repair.shop import Shop
from tests.repair.tables import Tables


@pytest.fixture
def admin(db):
    with Admin.connect(db) as connected:
        yield connected


@pytest.fixture
def tables(sql):
    return Tables(sql)


@pytest.fixture
def shop(db, sql, relays, cli):
    with Server() as crm, Server() as payments:
        yield Shop(db, sql, relays, cli, crm, payments)
