import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from outbox.errors import ConfigError, OutboxError
from outbox.relay.admin import Admin, Filter, replays
from tests.cli.terminal import on_terminal
from tests.rig import wait_until


@pytest.fixture
def sent(tables):
    """Orders 1 to 10 were sent to crm."""
    crm = tables.destination("crm", "orders")
    tables.events(range(1, 11))
    tables.receipt(crm, range(11))
    return crm


def test_events_arrive_again_marked_in_order_and_with_their_ids_or_new_ones(shop):
    ids = [str(shop.emit(n, key=n % 3)) for n in range(30)]
    shop.open()
    shop.wait_for_states(sent=30)

    preview = shop.run("replay", "--topic", "orders", input="n\n", status=1)
    assert "To crm: 30 events." in preview.stdout
    assert ids[0] in preview.stdout
    assert shop.json("replay", "--dry-run")["count"] == 30
    assert shop.json("replay", "--list")["replays"] == []

    assert "finished" in shop.run("replay", "--topic", "orders", "--wait", input="y\n").stdout
    again = shop.crm.effects[30:]
    assert {r.json: r.id for r in again} == dict(enumerate(ids))
    assert sorted(shop.arrived(replayed=True), key=lambda n: n % 3) == sorted(
        range(30), key=lambda n: n % 3
    )

    [replay] = shop.json("replay", "--key", "1", "--new-ids", "--wait", "--yes")["replays"]
    renamed = shop.crm.effects[60:]
    assert [r.json for r in renamed] == list(range(1, 30, 3))
    assert len({r.id for r in renamed} - set(ids)) == replay["done"] == 10


def test_a_slow_replay_survives_interruptions_lets_live_events_by_and_is_cancelled(shop, admin):
    for n in range(300):
        shop.emit(n, key=n % 7)
    relay = shop.open()
    shop.wait_for_states(sent=300)

    command = ("replay", "--rate", "2/s", "--yes")
    with on_terminal(*command, "--wait", env=shop.env) as (process, output):
        wait_until(output, matches=lambda text: "Replay 1 to crm" in text and "/300" in text)
        wait_until(lambda: shop.arrived(replayed=True))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert "outbox replay --cancel 1" in output()
    assert "No second one is started" in shop.run(*command).stderr
    assert relay.term() == 0
    shop.open()

    shop.let_another_through()
    [replay] = admin.replays()
    assert (replay.state, replay.remaining > 0) == ("running", True)

    [cancelled] = shop.json("replay", "--cancel", "1", "--yes")["replays"]
    shop.let_another_through()
    again = shop.arrived(replayed=True)
    assert len(set(again)) == len(again) == cancelled["done"] == 300 - cancelled["dropped"]
    assert "was cancelled" in shop.run("replay", "--follow", "1", status=1).stderr


def test_a_running_replay_can_be_sped_up(shop, admin):
    for n in range(20):
        shop.emit(n)
    shop.open()
    shop.wait_for_states(sent=20)
    admin.replay(Filter(), per_second=0.05)
    wait_until(lambda: shop.arrived(replayed=True))
    admin.replay(Filter(), per_second=1_000)
    wait_until(lambda: sorted(shop.arrived(replayed=True)) == list(range(20)))


def test_replaying_to_an_api_needs_the_flag(shop):
    shop.emit({"amount": 5}, topic="charges")
    shop.emit(1)
    shop.open()
    shop.wait_for_states(sent=2)
    assert "--allow-effects" in shop.run("replay", "--yes", status=2).stderr
    assert shop.json("replay", "--list")["replays"] == []
    shop.run("replay", "--destination", "payments", "--allow-effects", "--wait", "--yes")
    assert (len(shop.payments.effects), len(shop.crm.effects)) == (2, 1)


def test_an_unrouted_event_counts_as_unrouted_until_it_is_really_sent(shop, admin, tables):
    events = [shop.emit(n, topic="legacy") for n in (1, 2, 3)]
    shop.open(inbox_retention="1s")  # A short period makes housekeeping frequent.
    wait_until(lambda: "crm" in admin.served_destinations())
    admin.pause("crm")
    held = f"lane WHERE owner IS NOT NULL AND destination = {admin.destination('crm').id}"
    wait_until(lambda: not tables.count(held))
    assert shop.json("replay", "--destination", "crm", "--yes")["count"] == 0

    [dropped] = admin.replay(Filter(destinations=["crm"], ids=events[2:]))
    admin.cancel_replay(dropped.id)
    admin.replay(Filter(destinations=["crm"], ids=events[:2]))
    assert admin.status().unrouted == 3

    shop.crm.respond = lambda request: 400 if request.json == 2 else None
    admin.resume("crm")
    shop.wait_for_dead(1)
    shop.wait_for(events[0], "sent")
    assert shop.arrived(replayed=True) == [1]
    assert [(row.state, row.destination) for row in map(shop.row, events)] == [
        ("sent", "crm"),
        ("unrouted", None),
        ("unrouted", None),
    ]
    assert admin.replays()[0].state == "stuck"

    assert admin.discard(Filter(destinations=["crm"])) == 1
    wait_until(lambda: not tables.count("unrouted WHERE replay IS NOT NULL"))
    assert admin.status().unrouted == 2


def test_the_api_refuses_effects_and_records_nothing(admin, tables, sent):
    payments = tables.destination("payments", "orders", has_effects=True)
    tables.receipt(payments, range(11))
    with pytest.raises(ConfigError, match="payments can repeat a real effect"):
        admin.replay(Filter())
    assert (admin.replays(), admin.changes(), tables.to_replay()) == ([], [], [])


def test_unsent_and_discarded_events_are_left_out(admin, tables, sent, monkeypatch):
    monkeypatch.setattr(replays, "PART_EVENTS", 3)
    tables.events([11])
    tables.deliveries(sent, [2], "dead")
    tables.deliveries(sent, [3], "discarded")
    [target] = admin.plan_replay(Filter()).targets
    assert (target.count, target.unsent) == (8, 2)
    admin.replay(Filter())
    assert (tables.to_replay(), tables.count("replay_part")) == ([1, 4, 5, 6, 7, 8, 9, 10], 3)
    assert admin.plan_replay(Filter(states=["discarded"])).count == 1


def test_what_is_written_after_the_plan_is_left_out(admin, tables, sent):
    plan = admin.plan_replay(Filter())
    tables.events([11], age=0)
    tables.receipt(sent, [11], age=0)
    assert [replay.total for replay in admin.replay(Filter(), as_of=plan.as_of)] == [10]


def test_the_same_request_from_several_clients_makes_one_replay(db, tables, sent):
    def ask(_):
        with Admin.connect(db) as admin:
            return admin.replay(Filter(topics=["orders"]))[0].id

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(ask, range(4)))) == 1
    assert tables.to_replay() == list(range(1, 11))


def test_another_request_for_events_on_their_way_is_refused(admin, tables, sent):
    admin.replay(Filter(topics=["orders"]))
    with pytest.raises(OutboxError, match="--cancel 1"):
        admin.replay(Filter())
    admin.execute("DELETE FROM outbox.replay_part")
    tables.deliveries(sent, [4], "retrying", replay=1)
    with pytest.raises(OutboxError, match="--cancel 1"):
        admin.replay(Filter())


def test_a_replay_that_ended_unseen_is_reported_before_it_can_be_repeated(admin, sent):
    [first] = admin.replay(Filter(), will_follow=True)
    admin.execute("DELETE FROM outbox.replay_part")
    assert [(r.id, r.state) for r in admin.replay(Filter())] == [(first.id, "finished")]
    list(admin.follow_replays([first.id]))
    assert admin.replay(Filter())[0].id > first.id


def test_cancelling_discards_the_replays_deliveries_and_no_others(admin, tables, sent):
    [replay] = admin.replay(Filter())
    admin.execute("UPDATE outbox.replay_part SET seqs = '{{[3,11)}}'")
    tables.deliveries(sent, [2], "retrying", replay=replay.id)
    tables.deliveries(sent, [1], "retrying")
    assert admin.cancel_replay(replay.id) == 9
    assert tables.column("SELECT state FROM outbox.delivery ORDER BY seq") == [
        "retrying",
        "discarded",
    ]
    assert [(r.state, r.done, r.dropped) for r in admin.replays()] == [("cancelled", 1, 9)]


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["--state", "dead"], "outbox retry"),
        (["--state", "unrouted"], "--destination"),
        (["--rate", "fast"], "100/s"),
        (["--rate", "0/s"], "above zero"),
        (["--cancel", "9"], "--list"),
        (["--cancel", "1", "--key", "7"], "alone"),
    ],
)
def test_a_wrong_request_names_its_remedy(db, cli, sent, arguments, remedy):
    result = cli("replay", "--yes", "--database-url", db, *arguments)
    assert result.returncode == 2
    assert remedy in result.stderr.splitlines()[-1]
