import time

import pytest

from outbox.relay.telemetry import gauges
from outbox.relay.telemetry.gauges import DatabaseGauges
from outbox.relay.telemetry.metrics import Metric, group
from tests.rig import wait_until


@pytest.fixture(autouse=True)
def leases(sql):
    sql.execute("""
        INSERT INTO outbox.lease (token, destination, relay, exclusive, joined_at, expires_at)
        SELECT gen_random_uuid(), 1, relay, false, now() + joined, now() + expires
        FROM (VALUES ('crashed', interval '-2h', interval '-1h'), ('old', '-1h', '1h'),
                     ('new', '0', '1h')) leases (relay, joined, expires)
    """)


def test_only_the_relay_with_the_oldest_live_lease_reports(db):
    def reported(relay):
        return DatabaseGauges(db, "outbox", relay)._query()

    assert group(reported("old"))[Metric.UNROUTED][0].value == 0
    assert reported("new") == reported("crashed") == []


def test_many_scrapes_share_one_query(db, monkeypatch):
    connections, connect = [], gauges.connect
    monkeypatch.setattr(gauges, "connect", lambda url: connections.append(url) or connect(url))
    source, started = DatabaseGauges(db, "outbox", "old"), time.monotonic()
    for _ in range(50):
        source.read()
    assert 1 <= len(connections) <= 1 + (time.monotonic() - started) / 5


def test_figures_vanish_rather_than_go_stale_when_the_database_hangs(db, sql, monkeypatch):
    for name in ("_FRESH_SECONDS", "_REST_PER_SECOND_OF_WORK"):
        monkeypatch.setattr(gauges, name, 0)
    monkeypatch.setattr(gauges, "_WAIT_SECONDS", 0.05)
    source = DatabaseGauges(db, "outbox", "old")
    wait_until(source.read)
    with sql.transaction():
        sql.execute("LOCK outbox.lease")
        waiting = "SELECT FROM pg_locks WHERE relation = 'outbox.lease'::regclass AND NOT granted"
        wait_until(lambda: source.read() and sql.execute(waiting).rowcount)
        monkeypatch.setattr(gauges, "_GIVE_UP_SECONDS", 0)
        assert source.read() == []
    wait_until(source.read)
