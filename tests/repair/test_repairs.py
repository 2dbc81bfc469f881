import shlex
import threading

import pytest

from outbox.errors import ConfigError
from outbox.relay.admin import Filter, deliveries
from outbox.relay.admin.changes import Tally
from tests.http.fakes import LOST, Reply
from tests.rig import wait_until
from tests.rig.docs import code_block, code_blocks

PENDING = "SELECT FROM outbox.event_state WHERE state = 'pending'"


def test_retry_and_discard_release_their_keys_and_are_recorded(shop):
    shop.crm.respond = lambda request: 400 if request.json in ("a1", "b1") else None
    first = {key: shop.emit(f"{key}1", key=key) for key in "ab"}
    for payload in ("a2", "b2", "a3"):
        shop.emit(payload, key=payload[0])
    shop.open()
    shop.wait_for_dead(2)
    shop.wait_for_states(dead=2, waiting=3)
    shop.crm.script()

    assert shop.json("discard", "--dry-run")["count"] == 2
    assert str(first["a"]) in shop.run("retry", status=1).stdout
    assert shop.states() == {"dead": 2, "waiting": 3}

    assert "1 delivery" in shop.run("retry", "--key", "a", input="y\n").stdout
    shop.wait_for_states(sent=3, dead=1, waiting=1)
    assert shop.json("discard", "--id", first["b"], "--yes")["count"] == 1
    shop.wait_for_states(sent=4, discarded=1)
    assert shop.arrived() == ["a1", "a2", "a3", "b2"]

    assert "outbox show" in shop.run("retry", "--id", first["b"], "--yes", status=1).stderr
    assert [
        (change["actor"], change["action"], change["details"], change["count"])
        for change in shop.json("changes")["changes"]
    ] == [
        ("on call", "discard", {"filter": {"ids": [str(first["b"])]}}, 1),
        ("on call", "retry", {"filter": {"keys": ["a"]}}, 1),
    ]


def test_resolve_marks_one_call_sent_and_makes_another_again(shop, admin):
    shop.payments.respond = lambda request: LOST if request.json["n"] == 1 else None
    for key in "78":
        for n in (1, 2):
            shop.emit({"key": key, "n": n}, topic="charges", key=key)
    shop.open()
    shop.wait_for_states(in_doubt=2, waiting=2)
    shop.payments.script()

    assert "--happened" in shop.run("resolve", "--yes", status=2).stderr
    assert admin.retry(Filter()) == admin.discard(Filter()) == 0
    for line in code_block("docs/repair.md", "outbox resolve").splitlines():
        shop.run(*shlex.split(line)[1:])
    shop.wait_for_states(sent=4)
    calls = [(request.json["key"], request.json["n"]) for request in shop.payments.requests]
    assert sorted(calls, key=lambda call: call[0]) == [
        *[("7", 1), ("7", 2)],
        *[("8", 1), ("8", 1), ("8", 2)],
    ]


def test_a_delivery_that_keeps_retrying_is_discarded_only_once_no_relay_has_it(shop, admin, tables):
    answer = threading.Event()
    replies = iter([500, Reply(500, until=answer)])
    shop.crm.respond = lambda request: next(replies, 500) if request.json == "bad" else None
    bad = shop.emit("bad", key="k")
    shop.emit("next", key="k")
    shop.open()
    wait_until(lambda: len(shop.crm.requests) == 2 and shop.row(bad).state == "retrying")

    discarding = threading.Thread(target=admin.discard, args=[Filter(states=["retrying"])])
    discarding.start()
    wait_until(lambda: tables.value("SELECT max(handover_until) FROM outbox.destination"))
    assert shop.row(bad).state == "retrying"
    answer.set()
    discarding.join()
    shop.wait_for_states(discarded=1, sent=1)
    assert shop.crm.requests[-1].json == "next"


def test_a_paused_destination_gets_nothing_until_it_is_resumed(shop, admin):
    shop.drain()
    shop.run("pause", "crm", "--dry-run")
    assert admin.destination("crm").paused_at is None
    shop.run("pause", "crm", "--reason", "upgrade", "--yes")
    order = shop.emit(1)
    shop.open()
    shop.wait_for(shop.emit({}, topic="charges"), "sent")
    assert (shop.row(order).state, shop.crm.requests) == ("pending", [])
    assert not admin.pause("crm")

    assert "upgrade" in shop.run("resume", "crm", input="y\n").stderr
    shop.wait_for(order, "sent")
    assert [change.action for change in admin.changes()] == ["resume", "pause"]
    assert "Did you mean crm?" in shop.run("pause", "crn", status=2).stderr


def test_forgetting_a_topic_and_then_its_destination(shop, admin):
    shop.crm.respond = lambda request: 400 if request.json == "bad" else None
    events = [shop.emit("good", topic="refunds"), shop.emit("bad", topic="refunds")]
    relay = shop.open()
    shop.wait_for_dead(1)
    wait_until(lambda: not shop.sql.execute(PENDING).fetchall())
    assert relay.term() == 0
    events += [shop.emit("late", topic="refunds"), shop.emit("order")]

    assert "refunds?" in shop.run("forget", "crm", "--topic", "refund", status=2).stderr
    assert shop.json("forget", "crm", "--topic", "refunds", "--yes")["count"] == 2
    assert [shop.row(event).state for event in events] == [
        *("sent", "discarded", "unrouted", "pending")
    ]
    shop.destinations["crm"]["topics"] = ["orders"]
    shop.drain()

    admin.replay(Filter(topics=["orders"]))
    shop.run("forget", "crm", "--yes")
    assert [destination.name for destination in admin.destinations()] == ["payments"]
    assert [replay.state for replay in admin.replays()] == ["cancelled"]
    assert (shop.arrived(), admin.status().unrouted) == (["good", "order"], 1)


@pytest.fixture
def crm(tables):
    return tables.destination("crm", "orders")


def test_unrouted_events_are_discarded_only_when_asked_for(admin, tables, crm, monkeypatch):
    monkeypatch.setattr(deliveries, "BATCH", 2)
    tables.events(range(1, 6), "legacy")
    tables.events([6], "other")
    tables.events([7])
    assert admin.discard(Filter()) == 0
    assert admin.discard(Filter(topics=["legacy", "orders"])) == 5
    assert tables.states() == ["discarded"] * 5 + ["unrouted", "pending"]
    assert admin.discard(Filter(states=["unrouted"])) == 1


def test_an_interrupted_change_is_recorded_as_far_as_it_got(admin, tables, crm, monkeypatch):
    def fail_in_the_third_batch(tally, count, add=Tally.add):
        if tally.total == 4:
            raise KeyboardInterrupt
        add(tally, count)

    tables.events(range(7))
    tables.deliveries(crm, range(7), "dead")
    monkeypatch.setattr(deliveries, "BATCH", 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Tally, "add", fail_in_the_third_batch)
        admin.retry(Filter())
    assert tables.states() == ["retrying"] * 4 + ["dead"] * 3
    assert admin.retry(Filter()) == 3
    assert [change.count for change in admin.changes()] == [3, 4]


def test_what_falls_in_doubt_after_the_plan_is_left_alone(admin, tables, crm):
    tables.events([1, 2])
    tables.deliveries(crm, [1], "in_doubt")
    plan = admin.plan_repair("resolve", Filter())
    tables.deliveries(crm, [2], "in_doubt", age=0)
    assert admin.resolve(Filter(), happened=True, as_of=plan.as_of) == plan.count == 1
    assert tables.states() == ["sent", "in_doubt"]


def test_only_the_head_of_a_queue_becomes_due(admin, tables, crm):
    tables.events([1, 2, 3], key="k")
    tables.deliveries(crm, [1, 2, 3], "in_doubt", queued=True)
    assert admin.resolve(Filter(), happened=False) == 3
    assert tables.column("SELECT seq FROM outbox.delivery WHERE due_at IS NOT NULL") == [1]


def test_a_whole_queue_can_be_discarded(admin, tables, crm):
    tables.events([1, 2, 3], key="k")
    tables.deliveries(crm, [1], "dead", queued=True)
    tables.deliveries(crm, [2, 3], "waiting", queued=True)
    assert admin.discard(Filter(states=["dead", "waiting"])) == 3


def test_a_retry_keeps_the_key_window_of_a_call_that_may_have_happened(admin, tables, crm):
    tables.events([1, 2])
    tables.deliveries(crm, [1, 2], "dead")
    admin.execute("UPDATE outbox.delivery SET first_attempt_at = now(), uncertain = seq = 1")
    admin.retry(Filter())
    assert tables.seqs("delivery WHERE uncertain AND first_attempt_at IS NOT NULL") == [1]
    assert tables.seqs("delivery WHERE first_attempt_at IS NULL") == [2]


def test_a_retrying_delivery_can_be_tried_now(admin, tables, crm):
    tables.events([1])
    tables.deliveries(crm, [1], "retrying")
    admin.execute("UPDATE outbox.delivery SET due_at = now() + interval '9 hours', attempts = 4")
    assert admin.retry(Filter(states=["retrying"])) == 1
    assert tables.seqs("delivery WHERE due_at <= now() AND attempts = 4") == [1]


def test_retry_does_not_take_calls_in_doubt(admin, crm):
    with pytest.raises(ConfigError, match="outbox resolve"):
        admin.retry(Filter(states=["in_doubt"]))


def test_the_manuals_examples_run(shop, tables, monkeypatch, capsys):
    crm = tables.destination("crm", "orders", "refunds")
    tables.events([1, 2], age=60)
    tables.events([3], "legacy.orders")
    tables.receipt(crm, range(4), age=0)
    tables.deliveries(crm, [2], "dead")

    monkeypatch.setenv("OUTBOX_DATABASE_URL", shop.url)
    exec(code_block("docs/repair.md", "Admin.connect"), {})
    assert capsys.readouterr().out == "1 of 1 retried\n1 1 running\n"
    tables.connection.execute("TRUNCATE outbox.replay RESTART IDENTITY CASCADE")

    for block in code_blocks("docs/repair.md", "sh"):
        if "outbox resolve" not in block:  # It runs above, against a relay.
            results = [shop.run(*shlex.split(line)[1:]) for line in block.splitlines()]
    assert "cancel replay" in results[-1].stdout
    assert "nightly repair" in results[-1].stdout
    assert tables.states() == ["sent", "discarded", "discarded"]
