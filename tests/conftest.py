"""Fixtures over the servers in tests/rig. See docs/testing.md."""

import signal
from contextlib import ExitStack

import psycopg
import pytest

import outbox.migrations
from tests.rig import relays as processes
from tests.rig.kafka import KafkaCluster, SharedKafka
from tests.rig.pgbouncer import PgBouncer
from tests.rig.postgres import Postgres, database_name
from tests.rig.proxy import Proxy
from tests.rig.tls import Authority

KAFKA_KEEPER_PORT = pytest.StashKey[int]()


def pytest_configure(config):
    # A run in the background inherits an ignored SIGINT, and so would the commands under test.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(config, "workerinput"):
        config.stash[KAFKA_KEEPER_PORT] = config.workerinput["kafka_keeper_port"]
    else:
        keeper = SharedKafka()
        config.add_cleanup(keeper.close)
        config.stash[KAFKA_KEEPER_PORT] = keeper.port


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["kafka_keeper_port"] = node.config.stash[KAFKA_KEEPER_PORT]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (relays := (getattr(item, "funcargs", None) or {}).get("relays")):
        report.sections.append(("Relay logs", relays.logs()))
    return report


@pytest.fixture(scope="session")
def postgres():
    """A cluster that other tests use too. To break one, take `new_postgres`."""
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def kafka(pytestconfig):
    """A broker that other tests use too. To break one, take `new_kafka`."""
    return SharedKafka.ask(pytestconfig.stash[KAFKA_KEEPER_PORT])


@pytest.fixture(scope="session")
def migrated_template(postgres):
    url = postgres.create_database()
    outbox.migrations.migrate(url, schema="outbox")
    return database_name(url)


@pytest.fixture
def blank_db(postgres):
    """The URL of an empty database."""
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture
def db(postgres, migrated_template):
    """The URL of a database with the outbox's tables."""
    url = postgres.create_database(template=migrated_template)
    yield url
    postgres.drop_database(url)


@pytest.fixture
def sql(db):
    """An autocommit connection to `db`."""
    with psycopg.connect(db, autocommit=True) as connection:
        yield connection


def _factory(server):
    @pytest.fixture
    def start_for_this_test():
        with ExitStack() as started:
            yield lambda *args, **options: started.enter_context(server(*args, **options))

    return start_for_this_test


new_postgres = _factory(Postgres)
new_kafka = _factory(KafkaCluster)
pgbouncer = _factory(PgBouncer)
proxy = _factory(Proxy)


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "tls")


@pytest.fixture
def relays(tmp_path):
    with processes.Relays(tmp_path) as started:
        yield started


@pytest.fixture
def cli(tmp_path):
    """Runs `outbox ARGUMENTS` in the test's own folder."""
    return lambda *arguments, **options: processes.cli(*arguments, **{"cwd": tmp_path} | options)
