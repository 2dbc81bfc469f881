"""API calls, through PostgreSQL and a relay process."""

import json
import os
import threading
import tomllib

import psycopg
import pytest

import outbox.migrations
from outbox.relay.config import load_config
from tests.http.fakes import CUT, LOST, MANNERS, OK, SECRET, Reply
from tests.http.relayed import QUICK, Relayed
from tests.rig import wait_until
from tests.rig.docs import ROOT, code_block, code_blocks

PATIENT = QUICK | {"max_attempts": 1000}


def calls_for(api, n):
    return [request for request in api.requests if str(request.fields["n"]) == str(n)]


def test_a_lost_reply_and_then_in_progress_make_one_charge_whose_id_is_kept(relayed, provider):
    finish = threading.Event()
    api = provider("stripe", lambda request: Reply(until=finish, drop=True))
    event = relayed.emit({"n": 1})
    relayed.start(api.destination(timeout="1s", retry=PATIENT), name="payments")
    wait_until(lambda: relayed.row(event).response_status == 409)
    finish.set()
    assert relayed.wait_for(event, "sent").response_status == 200
    assert api.count("n") == {"1": 1}
    assert len({(each.headers["idempotency-key"], each.body) for each in api.requests}) == 1
    query = code_block("docs/apis.md", "convert_from")
    assert relayed.sql.execute(query, {"event_id": event}).fetchall() == [("pay_1",)]


def test_a_call_is_in_doubt_once_the_provider_may_have_forgotten_its_key(relayed, provider):
    api = provider("stripe", memory=3)
    api.script(LOST)
    api.gate = lambda request: (
        len(api.requests) > 1 and request.fields["n"] == "1" and MANNERS["stripe"].running
    )
    event, successor = relayed.emit({"n": 1}, key="k"), relayed.emit({"n": 2}, key="k")
    relayed.start(api.destination(idempotency={"window": "3s"}, retry=PATIENT))
    relayed.wait_for(event, "in_doubt")
    calls = calls_for(api, 1)
    assert len(calls) > 1 and calls[-1].at - calls[0].at < 3
    api.gate = lambda request: None
    api.forget()
    relayed.let_another_through()
    assert calls_for(api, 1) == calls
    assert api.count("n") == {"1": 1, "other": 1}
    assert relayed.row(successor).state == "waiting"


def test_a_key_that_expires_during_an_outage_is_not_used_again(relayed, provider):
    api = provider("resend", memory=2)
    api.script(LOST)
    api.gate = lambda request: 429 if api.effects and request.at < api.effects[0].at + 2.1 else None
    event = relayed.emit({"n": 1})
    relayed.start(api.destination(idempotency={"window": "2s"}))
    relayed.wait_for(event, "in_doubt")
    relayed.let_another_through()
    assert api.count("n") == {"1": 1, "other": 1}


def test_an_outage_longer_than_the_window_puts_no_unsent_call_in_doubt(relayed, provider):
    api = provider("square")
    api.gate = lambda request: 401 if request.at < api.requests[0].at + 1.5 else None
    event = relayed.emit({"n": 1})
    relayed.start(api.destination(idempotency={"window": "1s"}))
    assert relayed.wait_for(event, "sent").attempts == 0


def test_a_stored_500_is_in_doubt_and_a_declined_card_is_dead(relayed, provider):
    replies = {
        "stored": Reply(500, {"error": {"type": "api_error"}}, acts=True, stored=True),
        "declined": Reply(402, {"error": {"code": "card_declined"}}),
    }
    api = provider("stripe", lambda request: replies[request.fields["n"]])
    stored, declined = (relayed.emit({"n": name}) for name in replies)
    relayed.start(api.destination())
    assert relayed.wait_for(stored, "in_doubt").response_status == 500
    row = relayed.wait_for(declined, "dead")
    assert "card_declined" in row.error and b"card_declined" in row.response_body
    assert api.count("n") == {"stored": 1} and len(calls_for(api, "declined")) == 1


def test_without_keys_a_gateway_error_a_lost_reply_or_a_kill_is_in_doubt(relayed, provider):
    replies = {
        "gateway": Reply(502, acts=True),
        "lost": LOST,
        "cut": CUT,
        "killed": Reply(until=threading.Event()),
    }
    api = provider("none", lambda request: replies.get(request.json["n"], OK))
    for name in replies:
        relayed.emit({"n": name})
    relay = relayed.start(api.destination())
    wait_until(lambda: calls_for(api, "killed") and relayed.states()["in_doubt"] == 3)
    relay.kill()
    relayed.start(api.destination())
    relayed.wait_for_states(in_doubt=4)
    relayed.let_another_through()
    assert sorted(request.json["n"] for request in api.requests) == sorted([*replies, "other"])


def test_without_keys_a_provider_that_is_down_puts_nothing_in_doubt(relayed, provider):
    api = provider("none")
    api.stop()
    for n in range(20):
        relayed.emit({"n": n}, key=n % 4)
    relayed.start(api.destination()).wait_for_log("connection refused")
    api.start()
    relayed.wait_for_states(sent=20)
    assert len(api.requests) == 20


def test_the_record_of_a_call_survives_a_crash_without_synchronous_commit(
    new_postgres, relays, provider
):
    server = new_postgres(settings={"synchronous_commit": "off", "wal_writer_delay": "10s"})
    url = server.create_database()
    outbox.migrations.migrate(url, schema="outbox")
    finish = threading.Event()
    api = provider("none", lambda request: Reply(until=finish))
    with psycopg.connect(url, autocommit=True) as sql:
        relayed = Relayed(url, sql, relays)
        relayed.relays.drain(relayed.config(api.destination()))
        event = relayed.emit({"n": 1})
        sql.execute("CHECKPOINT")
        relay = relayed.start(api.destination())
        wait_until(lambda: api.effects)
    server.crash()
    relay.kill()
    finish.set()
    server.start()
    with psycopg.connect(url, autocommit=True) as relayed.sql:
        relayed.start(api.destination())
        relayed.wait_for(event, "in_doubt")
        relayed.let_another_through()
    assert api.count("n") == {"1": 1, "other": 1}


def test_values_that_fill_a_url_stay_one_segment_or_are_refused(relayed, provider):
    api = provider("none")
    for value in ("../admin", "..", "a?b#c", "user@localhost", "//localhost/x"):
        relayed.emit({"to": value})
    relayed.start(api.destination(url=api.origin + "/{payload.to}/pay"))
    relayed.wait_for_states(sent=3, dead=2)
    assert {request.target for request in api.requests} == {
        "/a%3Fb%23c/pay",
        "/user%40localhost/pay",
        "/%2F%2Flocalhost%2Fx/pay",
    }


RECONCILE = """
from outbox.adapters import Retry
import shop_reconcile

def settle(message, key):
    if b"never arrived" in message.payload:
        return Retry("the provider has no such call")
    if b"broken" in message.payload:
        raise RuntimeError("search is down")
    return shop_reconcile.find_payment(message, key)
"""


def test_reconcile_settles_what_it_can_and_leaves_the_rest_in_doubt(relayed, provider, tmp_path):
    def first_call_fails(request):
        if len(calls_for(api, request.json["n"])) == 1:
            return CUT if request.json["n"] == "never arrived" else LOST
        return OK

    api = provider("none", first_call_fails)
    events = {n: relayed.emit({"n": n}) for n in ("found", "never arrived", "not found", "broken")}
    (tmp_path / "settling.py").write_text(RECONCILE)
    (tmp_path / "shop_reconcile.py").write_text(code_block("docs/apis.md", "def find_payment"))
    (tmp_path / "shop_payments.py").write_text(
        "def search_payments(outbox_event):\n"
        f"    return [b'pay_9'] if outbox_event == '{events['found']}' else []"
    )
    env = {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"}
    relayed.start(api.destination(reconcile="settling:settle"), env=env)
    relayed.wait_for_states(sent=2, in_doubt=2)
    assert relayed.row(events["found"]).response_body == b"pay_9"
    assert relayed.row(events["never arrived"]).state == "sent"
    assert api.count("n") == dict.fromkeys(events, 1)


def test_the_manuals_adapter_charges_once_through_a_lost_reply(relayed, provider, tmp_path):
    api = provider("stripe")
    api.script(LOST)
    (tmp_path / "shop_charges.py").write_text(code_block("docs/adapters.md", "BlockingAdapter):"))
    table = tomllib.loads(code_block("docs/adapters.md", "[destinations"))["destinations"][
        "payments"
    ]
    event = relayed.emit({"amount": 5}, topic="charges")
    env = {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}", "STRIPE_KEY": "sk_test_fake"}
    relayed.start(table | {"api_base": api.origin}, env=env)
    assert relayed.wait_for(event, "sent").response_body == b"pay_1"
    assert (len(api.requests), api.count("amount")) == (2, {"5": 1})


def test_an_echoed_credential_reaches_neither_the_tables_nor_the_log(relayed, provider):
    api = provider("stripe", lambda request: Reply(400, json.dumps(request.headers).encode()))
    event = relayed.emit({"n": 1})
    relay = relayed.start(api.destination(headers={"Authorization": "Bearer sk_live_hush"}))
    row = relayed.wait_for(event, "dead")
    history = relayed.sql.execute("SELECT * FROM outbox.attempt").fetchall()
    assert b"[redacted]" in row.response_body
    assert "sk_live_hush" not in f"{row}{history}{relay.log}"


@pytest.mark.parametrize("page", ["docs/webhooks.md", "docs/apis.md"])
def test_the_manuals_destinations_are_valid(page, tmp_path, monkeypatch):
    for name in ("CRM_SECRET", "STRIPE_KEY", "PAYPAL_CLIENT_ID", "PAYPAL_CLIENT_SECRET"):
        monkeypatch.setenv(name, SECRET)
    monkeypatch.setenv("CRM_URL", "https://crm.example.com/hooks")
    blocks = code_blocks(page, "toml")
    (tmp_path / "outbox.toml").write_text("\n".join(blocks))
    config = load_config(tmp_path / "outbox.toml", database_url="postgresql://localhost/unused")
    assert len(config.destinations) == len(blocks) > 0
