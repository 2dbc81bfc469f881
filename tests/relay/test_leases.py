"""Several relays: sharing, takeover, fencing and shutdown."""

import random
import signal
import threading
import time
from collections import Counter

import psycopg
import pytest

import outbox
from outbox.database import connect
from outbox.relay.handover import handed_over
from tests.http.fakes import Provider, Reply
from tests.relay.support import (
    QUICK_RETRY,
    assert_in_order_per_key,
    config,
    emit,
    first_arrivals,
    lanes_by_relay,
    query,
    states,
    wait_for_lanes,
    wait_for_states,
)
from tests.rig import wait_until


def test_relays_share_the_lanes_evenly_as_they_come_and_go(db, relays, receiver):
    settings = config(db, hook=receiver.destination())
    first = relays.start(settings)
    wait_for_lanes(db, {first: 32})
    second, third = relays.start(settings), relays.start(settings)
    wait_until(lambda: sorted(lanes_by_relay(db).values()), matches=[10, 11, 11].__eq__)
    assert first.term() == 0
    wait_for_lanes(db, {second: 16, third: 16})
    second.kill()
    wait_for_lanes(db, {third: 32})


def test_a_relay_paused_past_its_lease_writes_and_sends_no_more(db, relays, receiver, other):
    answer = threading.Event()
    receiver.respond = lambda request: Reply(500, until=answer)
    stale = relays.start(config(db, lease="1s", hook=receiver.destination(timeout="60s")))
    emit(db, range(10))
    wait_until(lambda: receiver.requests)
    stale.pause()
    relays.drain(config(db, hook=other.destination()))
    assert other.data() == list(range(10))

    answer.set()
    stale.resume()
    stale.wait_for_log("lost the lease")
    wait_for_lanes(db, {stale: 32})
    assert len(receiver.requests) == 1
    assert query(db, "SELECT state FROM outbox.delivery") == []
    wait_for_states(db, sent=10)


def test_a_relay_that_wakes_after_its_lease_starts_no_queued_send(db, relays, receiver, other):
    answer = threading.Event()
    receiver.respond = lambda request: Reply(until=answer)
    stale = relays.start(config(db, lease="1s", hook=receiver.destination(timeout="60s")))
    emit(db, range(10))
    wait_until(lambda: receiver.requests)
    stale.pause()
    answer.set()
    relays.drain(config(db, hook=other.destination()))
    stale.resume()
    stale.wait_for_log("lost the lease")
    wait_for_lanes(db, {stale: 32})
    assert receiver.data() == [0]


def test_a_send_that_outlasts_the_lease_is_made_once(db, relays, receiver):
    answer = threading.Event()
    receiver.respond = lambda request: Reply(until=answer)
    settings = config(db, lease="2s", hook=receiver.destination(timeout="60s"))
    emit(db, range(64), keys=64)
    relays.start(settings)
    wait_until(lambda: len(receiver.requests) == 64)
    relays.start(settings)
    both_renewed = "SELECT count(*) FROM outbox.lease WHERE expires_at > joined_at + interval '5 s'"
    wait_until(lambda: query(db, both_renewed) == [(2,)])
    answer.set()
    wait_for_states(db, sent=64)
    assert sorted(request.json["data"] for request in receiver.requests) == list(range(64))


def test_five_relays_starting_on_a_failed_backlog_send_each_event_once(db, relays, receiver):
    receiver.respond = lambda request: 500
    settings = config(db, lease="20s", hook=receiver.destination(retry=QUICK_RETRY))
    emit(db, range(400), keys=40)
    failing = relays.start(settings)
    wait_for_states(db, retrying=40, waiting=360)
    assert failing.term() == 0

    receiver.respond = lambda request: Reply(delay=0.1)
    for _ in range(5):
        relays.start(settings)
    wait_for_states(db, timeout=60, sent=400)
    assert sorted(receiver.data()) == list(range(400))
    assert_in_order_per_key(receiver.data(), 40)


def catches_sigterm(relay):
    with open(f"/proc/{relay.pid}/status") as status:
        caught = next(line for line in status if line.startswith("SigCgt")).split()[1]
    return int(caught, 16) >> (signal.SIGTERM - 1) & 1


def test_sigterm_at_any_moment_exits_cleanly_and_repeats_nothing(db, relays, receiver):
    receiver.respond = lambda request: Reply(delay=0.02)
    settings = config(db, lease="1h", hook=receiver.destination())
    emit(db, range(1500), keys=10)
    for moment in ("importing", "starting", "joined", "sending", "sending"):
        sent = len(receiver.requests)
        relay = relays.start(settings)
        wait_until(
            {
                "importing": lambda relay=relay: catches_sigterm(relay),
                "starting": lambda relay=relay: "is serving" in relay.log,
                "joined": lambda: lanes_by_relay(db),
                "sending": lambda sent=sent: len(receiver.requests) > sent + 30,
            }[moment]
        )
        assert relay.term(timeout=20) == 0, moment
        assert lanes_by_relay(db) == {}
    receiver.respond = lambda request: None
    relays.drain(settings)
    assert sorted(receiver.data()) == list(range(1500))
    assert_in_order_per_key(receiver.data(), 10)


def test_sigterm_during_a_hung_send_releases_the_lanes_in_time(db, relays, receiver, other):
    receiver.respond = lambda request: Reply(until=threading.Event())
    hung = receiver.destination(timeout="60s")
    relay = relays.start(config(db, lease="1h", settings={"shutdown_timeout": "1s"}, hook=hung))
    emit(db, range(3))
    wait_until(lambda: receiver.requests)
    assert relay.term(timeout=20) == 0
    relays.drain(config(db, hook=other.destination()))
    assert other.data() == [0, 1, 2]


def test_concurrency_is_kept_across_relays(db, relays, receiver, other):
    receiver.respond = other.respond = lambda request: Reply(delay=0.05)
    settings = config(
        db, wide=receiver.destination(concurrency=40), narrow=other.destination(concurrency=12)
    )
    for _ in range(3):
        relays.start(settings)
    wait_until(lambda: len(lanes_by_relay(db)) == 3)
    emit(db, range(600), keys=300)
    wait_for_states(db, sent=1200)
    assert 20 < receiver.peak <= 40
    assert other.peak == 12


def test_a_rate_limit_is_kept_across_relays(db, relays, receiver):
    settings = config(db, hook=receiver.destination(rate_limit="50/s"))
    for _ in range(2):
        relays.start(settings)
    wait_until(lambda: len(lanes_by_relay(db)) == 2)
    started = time.monotonic()
    emit(db, range(100), keys=100)
    wait_for_states(db, sent=100)
    assert receiver.requests[-1].at - started >= 98 / 50


class Writers:
    """Each owns some keys, numbers their events in order, and notes what it committed."""

    def __init__(self, url, topic, count):
        self.committed = []
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=self._write, args=[url, topic, seed]) for seed in range(count)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _write(self, url, topic, seed):
        chance, number = random.Random(seed), 0
        with psycopg.connect(url) as connection:
            while not self._stop.is_set():
                events = []
                for _ in range(chance.randint(1, 5)):
                    number += 1
                    events.append((f"{seed}-{chance.randrange(8)}", number))
                    outbox.emit(connection, topic, number, key=events[-1][0])
                self._stop.wait(chance.choices([0.005, 0.1, 0.9], [90, 8, 2])[0])
                if chance.random() < 0.2:
                    connection.rollback()
                else:
                    connection.commit()
                    self.committed += events


@pytest.mark.parametrize("leaving", ["term", "kill"])
def test_kafka_holds_exactly_what_eight_writers_committed_as_relays_come_and_go(
    db, kafka, relays, leaving
):
    topic = kafka.create_topic("orders")
    stream = {"type": "kafka", "topics": [topic], "bootstrap_servers": kafka.bootstrap_servers}
    settings = config(db, lease="2s" if leaving == "kill" else "30s", stream=stream)
    running = [relays.start(settings) for _ in range(3)]
    with Writers(db, topic, 8) as writers:
        for _ in range(3):
            wait_until(lambda: all(lanes_by_relay(db).get(relay.pid) for relay in running), 60)
            goal = len(writers.committed) + 300
            wait_until(lambda goal=goal: len(writers.committed) > goal)
            getattr(running.pop(0), leaving)()
            running.append(relays.start(settings))
    wait_for_states(db, timeout=60, sent=len(writers.committed))

    arrived = [(record.key().decode(), int(record.value())) for record in kafka.read(topic)]
    if leaving == "kill":
        arrived = first_arrivals(arrived)
    assert Counter(arrived) == Counter(writers.committed)
    for key in {key for key, _ in arrived}:
        numbers = [n for k, n in arrived if k == key]
        assert numbers == sorted(numbers)


def test_a_relay_stopped_in_mid_send_holds_no_transaction_and_no_lock(db, relays):
    with Provider("ietf", lambda request: Reply(until=threading.Event())) as provider:
        relay = relays.start(config(db, api=provider.destination(timeout="60s")))
        emit(db, [1])
        wait_until(lambda: provider.requests)
        held = """SELECT FROM pg_stat_activity
                  WHERE datname = current_database() AND pid <> pg_backend_pid()
                    AND backend_type = 'client backend' AND xact_start IS NOT NULL"""
        wait_until(lambda: not query(db, held))
        relay.pause()
        query(db, "SET lock_timeout = '10s'; LOCK outbox.event IN ROW EXCLUSIVE MODE")
        emit(db, [2])
        assert states(db) == {"pending": 2}


def test_a_write_from_an_abandoned_connection_is_refused_once_it_has_been_repeated(db, sql):
    [(token,)] = sql.execute("""
        INSERT INTO outbox.lease (token, destination, relay, exclusive, expires_at)
        VALUES (gen_random_uuid(), 1, 'test', false, now()) RETURNING token""")
    for epoch in (0, 1, 1):
        sql.execute("SELECT outbox.fence(%s, %s)", [token, epoch])
    with pytest.raises(psycopg.Error, match="taken over"):
        sql.execute("SELECT outbox.fence(%s, 0)", [token])


def test_a_long_handover_of_one_destination_holds_back_no_other(db, relays, receiver, other):
    relay = relays.start(config(db, lease="1s", a=receiver.destination(), b=other.destination()))
    wait_for_lanes(db, {relay: 64})
    with connect(db) as connection, handed_over(connection, "outbox", [1]):
        [(began,)] = query(db, "SELECT now()")
        renewed = "SELECT FROM outbox.lease WHERE expires_at > %s + interval '2.5 s'"
        wait_until(lambda: query(db, renewed, [began]))
        emit(db, [1])
        wait_until(lambda: other.effects)
        assert not receiver.effects
    wait_for_states(db, sent=2)


def test_the_lease_of_a_dead_relay_that_held_no_lanes_is_cleared(db, relays, receiver):
    settings = config(db, lease="2s", hook=receiver.destination(concurrency=1))
    active = relays.start(settings)
    wait_for_lanes(db, {active: 32})
    standby = relays.start(settings)
    wait_for_lanes(db, {active: 32, standby: 0})
    standby.kill()
    wait_for_lanes(db, {active: 32})
