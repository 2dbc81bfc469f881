"""Changing destinations and their topics while relays run."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

import outbox
from outbox.relay.patterns import covering, overlap
from tests.http.fakes import Provider, Reply
from tests.relay.support import config, emit, query, states, wait_for_data, wait_for_states
from tests.rig import wait_until


def forget(cli, url, *arguments):
    cli("forget", *arguments, "--yes", "--database-url", url, check=True)


def test_destinations_take_their_own_topics_and_the_rest_is_unrouted(db, relays, receiver, other):
    for n, topic in enumerate(["orders", "users.new", "usersXnew", "a_b", "aXb"]):
        emit(db, [n], topic=topic)
    relays.drain(
        config(
            db, a=receiver.destination(["orders", "a_b"]), b=other.destination(["users.*", "o*s"])
        )
    )
    assert (sorted(receiver.data()), sorted(other.data())) == ([0, 3], [0, 1])
    assert states(db) == {"sent": 4, "unrouted": 2}
    assert (
        query(db, "SELECT FROM outbox.event_state WHERE (state = 'sent') = (sent_at IS NULL)") == []
    )


def test_a_new_destination_takes_unrouted_events_and_no_history(
    db, writer, relays, receiver, other
):
    old = config(db, a=receiver.destination(["orders"]))
    relays.start(old)
    late = writer()
    outbox.emit(late, "users", 12, key="0")
    emit(db, [1])
    emit(db, [10, 11], topic="users")
    emit(db, [2])
    wait_for_states(db, sent=2, unrouted=2)

    relays.start(config(db, **old["destinations"], b=other.destination(["orders", "users"])))
    wait_for_data(other, [10, 11])
    late.commit()
    emit(db, [13], topic="users")
    wait_for_data(other, [10, 11, 12, 13])
    emit(db, [3])
    wait_for_data(other, [10, 11, 12, 13, 3])
    wait_for_data(receiver, [1, 2, 3])


def test_widening_under_load_skips_and_repeats_nothing(db, relays):
    with Provider("none", lambda request: Reply(delay=0.02)) as provider:
        old = relays.start(config(db, lease="30s", api=provider.destination(["orders"])))
        emit(db, range(100), topic="refunds")
        emit(db, range(100, 400))
        wait_until(lambda: provider.effects)
        relays.start(config(db, lease="30s", api=provider.destination(["orders", "refunds"])))
        wait_until(lambda: len(query(db, "SELECT FROM outbox.route")) == 2)
        emit(db, range(400, 420), topic="refunds", keys=20)
        wait_for_states(db, sent=420)
        assert old.running
        made = [request.json for request in provider.effects]
    assert sorted(made) == list(range(420))
    assert [n for n in made if n < 100] == list(range(100))


def test_a_rename_keeps_the_identity_for_old_and_new_relays(db, relays):
    with Provider("ietf") as provider:
        before = config(db, pay=provider.destination())
        emit(db, [1])
        relays.drain(before)
        [(identity,)] = query(db, "SELECT identity FROM outbox.destination")

        unmarked = relays.start(config(db, payments=provider.destination()))
        assert unmarked.wait(60) == 2
        assert 'renamed_from = "pay"' in unmarked.log

        emit(db, [2])
        relays.drain(config(db, payments=provider.destination(renamed_from="pay")))
        emit(db, [3])
        relays.drain(before)
        assert [request.json for request in provider.requests] == [1, 2, 3]
    assert query(db, "SELECT name, identity FROM outbox.destination") == [("payments", identity)]


def test_narrowing_is_refused_until_forgotten_and_leaves_no_gap(db, relays, receiver, other, cli):
    everything = other.destination(["orders"])
    emit(db, [1])
    emit(db, [2], topic="users")
    relays.drain(config(db, a=receiver.destination(["*"]), b=everything))
    narrower = config(db, a=receiver.destination(["orders"]), b=everything)
    refused = relays.start(narrower)
    assert refused.wait(60) == 2
    assert "outbox forget a --topic '*'" in refused.log

    emit(db, [3], topic="users")
    forget(cli, db, "a", "--topic", "*")
    emit(db, [4])
    relays.drain(config(db, b=everything))
    relays.drain(narrower)
    assert sorted(receiver.data()) == [1, 2, 4]
    assert states(db) == {"sent": 5, "unrouted": 1}


def test_a_removed_destination_keeps_its_events_until_it_is_forgotten(
    db, relays, receiver, other, cli
):
    both = config(db, a=receiver.destination(["orders"]), b=other.destination(["users"]))
    emit(db, [1], topic="users")
    relays.drain(both)
    emit(db, [2], topic="users")
    assert "not configured here" in relays.drain(config(db, a=both["destinations"]["a"])).log
    assert states(db, "b") == {"sent": 1, "pending": 1}

    forget(cli, db, "b")
    assert states(db) == {"sent": 1, "unrouted": 1}
    relays.drain(config(db, a=receiver.destination(["orders", "users"])))
    assert receiver.data() == [2]


def test_a_running_relay_drops_a_forgotten_destination_and_serves_the_rest(
    db, relays, receiver, other, cli
):
    relay = relays.start(config(db, a=receiver.destination(), b=other.destination()))
    emit(db, [1])
    wait_for_states(db, sent=2)
    forget(cli, db, "b")
    relay.wait_for_log("was forgotten")
    emit(db, [2])
    wait_for_states(db, sent=3)
    assert (receiver.data(), other.data()) == ([1, 2], [1])


patterns = st.text("ab*", min_size=1, max_size=4)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(patterns, patterns, st.text("ab", min_size=1, max_size=6))
@example("a*", "*b", "ab")
def test_pattern_comparisons_agree_with_matching(first, second, topic):
    in_first, in_second = covering(topic, [first]), covering(topic, [second])
    if in_first and in_second:
        assert overlap(first, second)
    if in_first and covering(first, [second]):
        assert in_second


def test_a_new_route_leaves_unrouted_events_to_the_replay_that_has_them(db, relays, receiver, cli):
    emit(db, [1], topic="users")
    relays.drain(config(db, a=receiver.destination(["orders"])))
    replay = ("replay", "--destination", "a", "--state", "unrouted", "--yes")
    cli(*replay, "--database-url", db, check=True)
    relays.drain(config(db, a=receiver.destination(["orders", "users"])))
    assert receiver.data() == [1]
    assert states(db) == {"sent": 1}
