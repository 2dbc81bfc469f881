"""Webhooks, through PostgreSQL and a relay process."""

import json
import time
from collections import Counter
from email.utils import formatdate
from itertools import pairwise

from tests.http.fakes import SECRET, Reply
from tests.http.relayed import QUICK
from tests.rig import wait_until
from tests.rig.docs import code_block


def test_a_redirect_is_neither_followed_nor_taken_for_a_delivery(relayed, receiver):
    moved = Reply(302, headers={"Location": "/login"})
    receiver.respond = lambda request: moved if request.target == "/hooks" else 200
    event = relayed.emit({"n": 1})
    relayed.start(receiver.destination())
    wait_until(lambda: len(receiver.requests) >= 3)
    assert {request.target for request in receiver.requests} == {"/hooks"}
    assert "redirects are not followed" in relayed.wait_for(event, "retrying").error


def test_a_late_retry_has_the_same_id_and_bytes_and_a_fresh_signature(relayed, receiver):
    receiver.script(Reply(500, headers={"Retry-After": "1"}))
    event = relayed.emit({"name": "Zoë 🙂"}, type="user.named")
    relayed.start(receiver.destination(retry=QUICK | {"max_delay": "5s"}))
    relayed.wait_for(event, "sent")
    first, second = receiver.requests
    assert first.body == second.body
    assert int(first.headers["webhook-timestamp"]) < int(second.headers["webhook-timestamp"])
    manual = {}
    exec(code_block("docs/webhooks.md", "def receive"), manual)
    for request in receiver.requests:
        received = manual["receive"](SECRET, request.body, request.headers)
        assert received == (str(event), "user.named", {"name": "Zoë 🙂"})


def test_rate_limiting_brings_a_capped_wait_and_spends_no_attempt(relayed, receiver):
    waits = ["1", formatdate(time.time() + 3600, usegmt=True), "nonsense", "31536000"]
    receiver.script(*(Reply(429, headers={"Retry-After": wait}) for wait in waits))
    event = relayed.emit({"n": 1})
    relayed.start(receiver.destination(retry=QUICK | {"max_attempts": 1, "max_delay": "1s"}))
    assert relayed.wait_for(event, "sent").attempts == 0
    seconds, date, _, year = (b.at - a.at for a, b in pairwise(receiver.requests))
    assert min(seconds, date, year) > 0.95


def test_events_that_always_fail_end_dead_and_starve_nothing(relayed, receiver):
    receiver.respond = lambda request: 500 if request.json["data"]["bad"] else 200
    for n in range(8):
        relayed.emit({"bad": True}, key=f"bad{n}")
    relayed.start(receiver.destination())
    wait_until(lambda: len(receiver.requests) >= 16)
    # Traffic is so low that nearly every request fails.
    for n in range(3):
        relayed.wait_for(relayed.emit({"bad": False}, key=f"good{n}"), "sent")
    relayed.wait_for_states(dead=8, sent=3)


def test_an_overloaded_receiver_is_spared_and_no_attempt_is_spent(relayed, receiver):
    receiver.respond = lambda request: (502, 503, 504)[len(receiver.requests) % 3]
    events = [relayed.emit({"key": n % 100, "n": n}, key=n % 100) for n in range(300)]
    relayed.start(receiver.destination(concurrency=8, retry=QUICK | {"max_attempts": 1}))
    wait_until(lambda: receiver.requests and time.monotonic() - receiver.requests[0].at > 1)
    assert len(receiver.requests) < 100, "it tried the whole backlog"
    receiver.respond = lambda request: 200
    relayed.wait_for_states(sent=300)
    assert {relayed.row(event).attempts for event in events} == {0}
    by_key = sorted(receiver.data(), key=lambda data: data["key"])
    assert [data["n"] for data in by_key] == [n for k in range(100) for n in range(k, 300, 100)]


def test_events_that_always_meet_a_gateway_error_or_a_firewall_starve_nothing(relayed, receiver):
    receiver.respond = lambda request: request.json["data"]["status"]
    stuck = [relayed.emit({"status": status}, key=status) for status in (502, 503, 504, 403)]
    relayed.start(receiver.destination(concurrency=1, retry=QUICK | {"max_attempts": 1}))
    wait_until(lambda: len(receiver.requests) >= 6)
    for n in range(200):
        relayed.emit({"status": 200}, key=f"good{n % 5}")
    wait_until(relayed.states, matches=lambda states: states["sent"] == 200)
    assert [relayed.row(event).attempts for event in stuck] == [0] * 4
    assert relayed.states()["dead"] == 0
    assert Counter(data["status"] for data in receiver.data()) == {200: 200}


def test_gone_pauses_the_destination_visibly_until_it_is_resumed(relayed, receiver, cli):
    receiver.script(410)
    events = [relayed.emit({"n": n}, key="k") for n in range(3)]
    relayed.start(receiver.destination())
    wait_until(
        lambda: relayed.sql.execute("SELECT paused_at FROM outbox.destination").fetchall(),
        matches=lambda rows: rows and rows[0][0],
    )
    env = {"OUTBOX_DATABASE_URL": relayed.url}
    status = json.loads(cli("status", "--json", env=env).stdout)["destinations"]["out"]
    assert status["paused"] and status["dead"] == 0 and "410" in json.dumps(status)
    assert len(receiver.requests) == 1
    cli("resume", "out", "--yes", env=env, check=True)
    relayed.wait_for(events[-1], "sent")
    assert receiver.data() == [{"n": 0}, {"n": 1}, {"n": 2}]
