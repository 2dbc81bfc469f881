import signal
import sys
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from outbox.adapters import NotSent, Rejected, Unavailable
from outbox.adapters.kafka.errors import KafkaUnavailableError
from outbox.adapters.kafka.transactions import read_token
from tests.kafka.support import (
    Driver,
    arrived,
    emit,
    emit_series,
    expected,
    message,
    relay_config,
    settings,
    states,
    wait_for_states,
)
from tests.rig import wait_until


@pytest.fixture
def topic(kafka):
    return kafka.create_topic(config={"max.message.bytes": 20_000})


@pytest.fixture
def config(kafka, db, topic):
    return relay_config(db, kafka.bootstrap_servers, f"{topic}*", exactly_once=True)


@pytest.fixture
def halting(relays, config):
    def start(step, signal_name):
        command = [sys.executable, "-m", "tests.kafka.halting_relay", step, signal_name]
        return relays.start(config, command=command)

    return start


def switched_off(config):
    return config | {
        "destinations": {"stream": config["destinations"]["stream"] | {"exactly_once": False}}
    }


def assert_each_once(kafka, topic, events):
    # The last record waits behind any transaction that is still open.
    with Driver(kafka.bootstrap_servers) as driver:
        markers = [message(topic, f"end-{n}") for n in range(12)]
        assert driver.send_batch(markers) == {}
    wanted = expected([*events, *markers])
    records = wait_until(lambda: arrived(kafka.read(topic)), matches=lambda r: {*wanted} <= {*r})
    assert records == wanted


def test_a_successor_reads_the_last_committed_token_and_fences_its_predecessor(kafka, topic):
    options = {"identity": uuid.uuid4(), "topics": [topic], "exactly_once": True}
    first, second = message(topic), message(topic)
    with (
        Driver(kafka.bootstrap_servers, **options) as old,
        Driver(kafka.bootstrap_servers, **options) as new,
    ):
        old.take_over()
        assert old.committed_token() is None
        old.commit_token("baseline")
        assert old.committed_token() == "baseline"
        assert new.check() == []
        assert old.send_batch([first], "one") == {}

        new.take_over()
        assert new.committed_token() == "one"
        assert isinstance(old.send_batch([message(topic)], "stale")[0], Unavailable)
        assert new.send_batch([second], "two") == {}

        # Even if it fences the new owner in turn, it commits nothing in that call.
        assert old.send_batch([message(topic)], "staler") == {0: NotSent()}
        assert old.committed_token() == "two"
        with pytest.raises(KafkaUnavailableError):
            new.commit_token("fenced")
    assert_each_once(kafka, topic, [first, second])


def test_one_aborted_batch_names_all_its_culprits_and_commits_nothing(kafka, topic):
    messages = [message(topic, str(n), b"{}" if n % 100 else b"x" * 30_000) for n in range(1, 500)]
    with Driver(kafka.bootstrap_servers, topics=[topic], timeout="60s") as driver:
        driver.take_over()
        driver.commit_token("baseline")
        failures = driver.send_batch(messages, "aborted")
        assert driver.committed_token() == "baseline"
    assert [type(failures[index]) for index in range(499)] == [
        NotSent if event.payload == b"{}" else Rejected for event in messages
    ]
    assert_each_once(kafka, topic, [])


@pytest.mark.parametrize("step", ["before-commit", "after-commit"])
def test_a_relay_that_dies_around_kafkas_commit_repeats_nothing(
    kafka, sql, topic, config, relays, halting, step
):
    events = emit_series(sql, topic, 300)
    assert halting(step, "SIGKILL").wait() == -signal.SIGKILL
    assert states(sql) == {"pending": 300}
    assert kafka.read(topic, isolation="read_uncommitted")
    relays.start(config)
    wait_for_states(sql, sent=300)
    assert_each_once(kafka, topic, events)


@pytest.mark.parametrize("step", ["before-send", "before-commit"])
def test_a_paused_relay_that_wakes_after_a_takeover_repeats_nothing(
    kafka, sql, topic, config, relays, halting, step
):
    events = emit_series(sql, topic, 100)
    sleeper = halting(step, "SIGSTOP")
    sleeper.wait_for_log("halting")
    successor = relays.start(config)
    wait_for_states(sql, sent=100)

    sleeper.resume()
    events += emit_series(sql, topic, 100)
    wait_for_states(sql, sent=200)
    # Only the woken relay can send these, so it has finished with its old batch by then.
    assert successor.term() == 0
    events += emit_series(sql, topic, 100)
    wait_for_states(sql, sent=300)
    assert_each_once(kafka, topic, events)


def test_retried_and_scheduled_events_arrive_once_through_a_crash(
    kafka, sql, topic, config, relays, halting
):
    late = f"{topic}-late"
    retried = emit_series(sql, late, 20)
    scheduled = emit(sql, topic, "k", deliver_at=datetime.now(UTC) + timedelta(days=1))
    first = relays.start(config)
    wait_for_states(sql, retrying=5, waiting=15, scheduled=1)
    assert first.term() == 0

    kafka.create_topic(name=late)
    sql.execute("UPDATE outbox.delivery SET due_at = now() WHERE due_at IS NOT NULL")
    assert halting("after-commit", "SIGKILL").wait() == -signal.SIGKILL
    relays.start(config)
    wait_for_states(sql, sent=21)
    assert_each_once(kafka, late, retried)
    assert_each_once(kafka, topic, [scheduled])


def test_a_refused_record_aborts_and_the_rest_go_through(kafka, sql, topic, config, relays):
    before = emit_series(sql, topic, 50)
    emit(sql, topic, "key-0", b"x" * 30_000)
    after = emit_series(sql, topic, 50)
    relays.start(config)
    wait_for_states(sql, sent=90, dead=1, waiting=10)
    assert_each_once(kafka, topic, before + [event for event in after if event.key != "key-0"])


def test_switching_it_on_and_off_with_a_backlog_repeats_nothing(
    kafka, sql, topic, config, relays, halting
):
    events = emit_series(sql, topic, 50)
    relays.drain(switched_off(config))
    events += emit_series(sql, topic, 300)
    assert halting("after-commit", "SIGKILL").wait() == -signal.SIGKILL
    events += emit_series(sql, topic, 50)
    relays.start(switched_off(config))
    wait_for_states(sql, sent=400)
    assert_each_once(kafka, topic, events)


def test_an_expired_offset_puts_only_an_open_batch_in_doubt(
    kafka, sql, topic, config, relays, halting
):
    def expire():
        (group,) = sql.execute("SELECT 'outbox-' || identity FROM outbox.destination").fetchone()
        # This waits until the commit has reached the group.
        assert read_token(settings(kafka.bootstrap_servers), group)
        kafka.admin.delete_consumer_groups([group])[group].result()

    events = emit_series(sql, topic, 10)
    relays.drain(config)
    expire()
    events.append(emit(sql, topic, "in-doubt"))
    assert halting("after-commit", "SIGKILL").wait() == -signal.SIGKILL
    expire()
    events += emit_series(sql, topic, 10)
    relays.start(config)
    wait_for_states(sql, sent=20, in_doubt=1)
    assert_each_once(kafka, topic, events)
