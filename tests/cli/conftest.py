from types import SimpleNamespace

import pytest

from outbox.relay.admin import Admin
from tests.cli.shop import Shop


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("OUTBOX_CONFIG", "OUTBOX_DATABASE_URL", "OUTBOX_SCHEMA", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def shop(sql):
    return Shop(sql)


@pytest.fixture
def admin(db):
    with Admin.connect(db) as connected:
        yield connected


@pytest.fixture
def run(cli, db):
    """Runs a command that knows nothing but the database's URL."""

    def run(*arguments, env=None, **options):
        known = {"OUTBOX_DATABASE_URL": db, "TZ": "UTC"}
        return cli(*arguments, env=known | (env or {}), **options)

    return run


@pytest.fixture
def troubled(shop):
    """One event in each state at `crm`. `stream` has sent them all."""
    crm = shop.destination("crm", "orders")
    stream = shop.destination("stream", "orders", "users.*", type="kafka")
    seqs = SimpleNamespace(
        sent=shop.event(key="1", type="order.placed", created_at=shop.now("-3h")),
        dead=shop.event(key="7", payload=b'{"id": 7}', headers='{"tenant": "acme"}'),
        waiting=shop.event(key="7", created_at=shop.now("-10min")),
        retrying=shop.event(key="8"),
        in_doubt=shop.event(key="9"),
        discarded=shop.event(key="10"),
        scheduled=shop.event(deliver_at=shop.now("1d")),
        pending=shop.event(key="11"),
        unrouted=shop.event("odrers"),
    )
    refusal = {"response_status": 422, "response_body": b"no such customer"}
    shop.delivery(crm, seqs.dead, "dead", error="HTTP 422", attempts=1, **refusal)
    tried = {"seq": seqs.dead, "replay": 0, "at": shop.now(), "destination": crm}
    shop.insert("attempt", **tried, outcome="rejected", reason="HTTP 422", **refusal)
    shop.delivery(crm, seqs.retrying, "retrying", due_at=shop.now("1h"), error="HTTP 500")
    for state in ("waiting", "in_doubt", "discarded"):
        shop.delivery(crm, getattr(seqs, state), state)
    shop.receipt(crm, range(seqs.discarded + 1))
    shop.receipt(stream, range(seqs.unrouted + 1), sent=120, acknowledged_at=shop.now())
    shop.lease(crm, "relay-a", problem="connection refused", failing_since=shop.now("-5min"))
    shop.lease(stream, "relay-a")
    shop.lease(stream, "relay-gone", lasts="-1s")
    ids = {state: shop.ids[seq] for state, seq in vars(seqs).items()}
    return SimpleNamespace(crm=crm, stream=stream, seqs=seqs, ids=ids)
