"""A failing event holds back its key, a failing destination itself, and nothing else waits."""

import threading
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outbox.adapters.settings import RetrySettings
from outbox.relay.policy import backoff
from tests.http.fakes import Reply
from tests.relay.support import (
    QUICK_RETRY,
    assert_in_order_per_key,
    config,
    emit,
    query,
    states,
    wait_for_data,
    wait_for_states,
)
from tests.rig import wait_until


def failing(*numbers, status=500):
    return lambda request: status if request.json["data"] in numbers else None


def fail_once_and_then_succeed(url):
    """Event 0 fails with event 2 behind it. Then 1 and 3, of another key, show that all is well."""
    emit(url, [0, 2], keys=2)
    wait_for_states(url, retrying=1, waiting=1)
    emit(url, [1, 3], keys=2)


def test_a_failing_event_holds_back_its_key_only(db, relays, receiver):
    receiver.respond = failing(0)
    patient = QUICK_RETRY | {"max_attempts": 10_000}
    relays.start(config(db, hook=receiver.destination(retry=patient)))
    emit(db, range(6), keys=2)
    wait_for_states(db, sent=3, retrying=1, waiting=2)
    emit(db, range(6, 10), keys=2)
    wait_for_states(db, sent=5, retrying=1, waiting=4)
    assert receiver.data() == [1, 3, 5, 7, 9]

    receiver.respond = failing()
    wait_for_data(receiver, [1, 3, 5, 7, 9, 0, 2, 4, 6, 8])
    wait_for_states(db, sent=10)
    history = query(db, "SELECT outcome, response_status FROM outbox.attempt ORDER BY at")
    assert history[0][1] == 500
    assert history[-1][0] == "acknowledged"


def test_a_dead_event_holds_its_key_across_relays(db, relays, receiver):
    receiver.respond = failing(0)
    settings = config(db, hook=receiver.destination(retry=QUICK_RETRY))
    relay = relays.start(settings)
    fail_once_and_then_succeed(db)
    wait_for_states(db, sent=2, dead=1, waiting=1)
    assert query(db, "SELECT attempts FROM outbox.delivery WHERE state = 'dead'") == [(3,)]
    assert relay.term() == 0
    emit(db, range(4, 6), keys=2)
    relays.drain(settings)
    assert states(db) == {"sent": 3, "dead": 1, "waiting": 2}


def test_on_dead_skip_lets_the_key_go_on(db, relays, receiver):
    receiver.respond = failing(0)
    relays.start(config(db, hook=receiver.destination(retry=QUICK_RETRY, on_dead="skip")))
    fail_once_and_then_succeed(db)
    wait_for_states(db, sent=3, dead=1)
    assert receiver.data() == [1, 3, 2]


@pytest.mark.parametrize("outage", ["refused", 500, 503, 401])
def test_an_outage_far_longer_than_the_retries_kills_nothing(db, relays, receiver, outage):
    relays.start(config(db, hook=receiver.destination(retry=QUICK_RETRY)))
    emit(db, range(3), keys=3)
    wait_for_states(db, sent=3)
    if outage == "refused":
        receiver.stop()
    else:
        receiver.respond = lambda request: outage
    emit(db, range(3, 60), keys=3)
    wait_until(lambda: query(db, "SELECT count(*) FROM outbox.delivery WHERE tries > 6") == [(3,)])
    assert query(db, "SELECT max(attempts) FROM outbox.delivery") == [(int(outage == 500),)]
    assert query(db, "SELECT problem IS NOT NULL FROM outbox.lease") == [(True,)]

    receiver.respond = failing()
    if outage == "refused":
        receiver.start()
    wait_for_states(db, sent=60)
    assert_in_order_per_key(receiver.data(), 3)


def test_the_sends_in_flight_when_an_outage_begins_are_not_blamed(db, relays, receiver):
    outage = threading.Event()
    receiver.respond = lambda request: Reply(500, until=outage) if request.json["data"] else None
    emit(db, range(4), keys=4)
    relays.start(config(db, hook=receiver.destination(retry=QUICK_RETRY)))
    wait_for_states(db, sent=1, pending=3)
    outage.set()
    wait_until(lambda: query(db, "SELECT count(*) FROM outbox.delivery WHERE tries > 5") == [(3,)])
    assert query(db, "SELECT max(attempts) FROM outbox.delivery") == [(1,)]


def test_only_the_relays_death_counts_against_a_watched_event(db, relays, receiver):
    def crashes_at_send(number):
        wait_until(lambda: len(receiver.requests) == number)
        return query(db, "SELECT crashes FROM outbox.delivery WHERE watched")

    receiver.respond = lambda request: Reply(until=threading.Event())
    hung = receiver.destination(timeout="10m")
    settings = config(db, lease="1s", settings={"shutdown_timeout": "200ms"}, hook=hung)
    relays.drain(settings)
    query(db, "UPDATE outbox.lane SET crashes = 2")
    emit(db, [1])
    relay = relays.start(settings)
    assert crashes_at_send(1) == [(0,)]

    query(db, "DELETE FROM outbox.lease")  # As a crash of PostgreSQL or a failover does.
    assert crashes_at_send(2) == [(0,)]

    assert relay.term() == 0
    relay = relays.start(settings)
    assert crashes_at_send(3) == [(0,)]

    relay.kill()
    relays.start(settings)
    assert crashes_at_send(4) == [(1,)]


def test_a_hung_destination_holds_back_itself_only(db, relays, receiver, other):
    receiver.respond = lambda request: Reply(until=threading.Event())
    emit(db, range(3000), keys=100)
    relays.start(config(db, hung=receiver.destination(timeout="10m"), well=other.destination()))
    wait_for_states(db, "well", sent=3000)
    assert states(db, "hung") == {"pending": 3000}


def test_a_slow_hot_key_does_not_hold_back_the_keys_behind_it(db, relays, receiver):
    answer = threading.Event()
    receiver.respond = lambda request: Reply(until=answer) if request.json["data"] == 0 else None
    emit(db, range(3000), keys="hot")
    emit(db, [-1], keys="cold")
    relays.start(config(db, hook=receiver.destination(timeout="10m")))
    wait_for_data(receiver, [0, -1])
    answer.set()
    wait_for_data(receiver, [0, -1, *range(1, 3000)], timeout=90)


def test_a_hot_key_moved_to_the_table_survives_its_relay(db, relays, receiver, other):
    receiver.respond = lambda request: Reply(until=threading.Event())
    emit(db, range(2100))
    relay = relays.start(config(db, lease="1s", hook=receiver.destination(timeout="10m")))
    wait_for_states(db, pending=1, waiting=2099)
    relay.kill()
    relays.drain(config(db, hook=other.destination()))
    assert other.data() == list(range(2100))


def test_a_scheduled_event_holds_nothing_back_and_joins_its_key_when_due(db, relays, receiver):
    receiver.respond = failing(2)
    patient = QUICK_RETRY | {"max_attempts": 10_000}
    relays.start(config(db, hook=receiver.destination(retry=patient)))
    emit(db, [0], deliver_at=datetime.now(UTC) + timedelta(days=1))
    emit(db, [1, 2, 3])
    wait_for_states(db, scheduled=1, sent=1, retrying=1, waiting=1)
    query(db, "UPDATE outbox.delivery SET due_at = now() WHERE state = 'scheduled'")
    wait_for_states(db, sent=1, retrying=1, waiting=2)
    receiver.respond = failing()
    wait_for_data(receiver, [1, 2, 3, 0])


def test_a_scheduled_event_goes_out_no_earlier_than_its_time(db, relays, receiver):
    relays.start(config(db, hook=receiver.destination()))
    emit(db, [0])
    wait_for_data(receiver, [0])
    emit(db, [1, 2], deliver_at=datetime.now(UTC) + timedelta(seconds=1))
    wait_for_states(db, sent=3)
    assert receiver.data() == [0, 1, 2]
    assert query(db, "SELECT FROM outbox.event_state WHERE sent_at < deliver_at") == []


def test_drain_fails_when_a_destination_stays_down(db, relays, receiver, other):
    down = receiver.destination(timeout="1s")
    receiver.stop()
    emit(db, range(200), keys=200)
    settings = config(db, settings={"database_timeout": "3s"}, a=down, b=other.destination())
    relay = relays.start(settings, "--drain")
    assert relay.wait(60) == 1
    assert "Destination a keeps failing" in relay.log
    assert states(db, "b") == {"sent": 200}


@pytest.mark.parametrize("adapter", ["Deadly", "DeadlyBatches"])
def test_an_event_that_kills_the_relay_ends_dead_alone(db, relays, tmp_path, adapter):
    deadly = {"type": f"tests.relay.adapters:{adapter}", "topics": ["*"], "on_dead": "skip"}
    emit(db, range(60), keys=10)
    for _ in range(10):
        if relays.start(config(db, lease="1s", x=deadly), "--drain").wait(60) == 0:
            break
    assert states(db) == {"sent": 59, "dead": 1}
    arrived = list(map(int, (tmp_path / "arrived").read_text().split()))
    assert set(arrived) == set(range(60)) - {13}
    assert_in_order_per_key(arrived, 10)
    assert "the relay died" in query(db, "SELECT error FROM outbox.delivery WHERE seq = 14")[0][0]


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 10**9))
def test_backoff_is_capped_however_long_the_failures_last(failures):
    retry = RetrySettings()
    ceiling = min(retry.initial_delay * 3 ** min(failures - 1, 20), retry.max_delay)
    assert 0.75 * ceiling <= backoff(retry, failures) <= ceiling
