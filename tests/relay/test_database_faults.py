"""Restores, restarts, failovers, poolers and rewound sequences."""

import threading

import pytest

import outbox
import outbox.migrations
from tests.http.fakes import Provider, Reply
from tests.relay.support import (
    config,
    emit,
    first_arrivals,
    query,
    states,
    wait_for_data,
    wait_for_lanes,
    wait_for_states,
)
from tests.rig import wait_until


@pytest.fixture
def server(new_postgres):
    started = new_postgres()
    outbox.migrations.migrate(started.url())
    return started


def wait_for_first_arrivals(receiver, expected):
    wait_until(lambda: first_arrivals(receiver.data()), 60, matches=list(expected).__eq__)


def test_a_dump_restored_into_a_new_cluster_needs_no_repair(db, new_postgres, relays, receiver):
    emit(db, range(5))
    relay = relays.start(config(db, lease="1h", hook=receiver.destination()))
    wait_for_states(db, sent=5)
    relay.kill()
    emit(db, range(5, 10))

    restored = new_postgres().restore_from(db)
    emit(restored, range(10, 15))
    relays.drain(config(restored, hook=receiver.destination()))
    assert receiver.data() == list(range(15))


@pytest.mark.parametrize("written", [5, 40], ids=["still behind", "carried past the mark"])
def test_a_sequence_rewound_while_no_relay_ran_is_recovered_whole(
    db, relays, receiver, cli, written
):
    settings = config(db, hook=receiver.destination())
    emit(db, range(20))
    relays.drain(settings)
    query(db, "DELETE FROM outbox.event; SELECT setval('outbox.event_seq_seq', 1, false)")
    emit(db, range(20, 20 + written))
    assert states(db) == {"pending": written}

    assert "set back" in relays.drain(settings).log
    emit(db, range(20 + written, 70))
    relays.drain(settings)
    assert receiver.data() == list(range(70))
    assert states(db) == {"sent": 50}


def test_a_sequence_rewound_under_a_running_relay_is_recovered(db, relays, receiver):
    relay = relays.start(config(db, hook=receiver.destination()))
    emit(db, range(20))
    wait_for_states(db, sent=20)
    last_drawn_was_seen = "SELECT FROM outbox.lease WHERE expires_at > %s + interval '3 s'"
    [(now,)] = query(db, "SELECT now()")
    wait_until(lambda: query(db, last_drawn_was_seen, [now]))
    query(db, "DELETE FROM outbox.event; SELECT setval('outbox.event_seq_seq', 1, false)")
    emit(db, range(20, 25))
    relay.wait_for_log("set back")
    emit(db, range(25, 30))
    wait_for_data(receiver, range(30))


def test_a_sequence_with_a_cache_is_refused(db, relays, receiver):
    query(db, "ALTER TABLE outbox.event ALTER seq SET CACHE 20")
    relay = relays.start(config(db, hook=receiver.destination()))
    assert relay.wait(60) == 2
    query(db, relay.log.partition("Run: ")[2])
    relays.drain(config(db, hook=receiver.destination()))


@pytest.mark.parametrize("fault", ["restart", "crash"])
def test_the_relay_carries_on_after_postgresql_comes_back(server, relays, receiver, fault):
    url = server.url()
    relay = relays.start(config(url, hook=receiver.destination()))
    emit(url, range(10))
    wait_for_data(receiver, range(10))
    server.crash() if fault == "crash" else server.stop()
    relay.wait_for_log("PostgreSQL is unavailable")
    server.start()
    emit(url, range(10, 20))
    wait_for_first_arrivals(receiver, range(20))
    wait_for_states(url, sent=20)


def test_a_call_answered_while_postgresql_restarts_is_not_left_in_doubt(server, relays):
    url, answer = server.url(), threading.Event()
    with Provider("none", lambda request: Reply(until=answer)) as provider:
        relay = relays.start(config(url, api=provider.destination(timeout="60s")))
        emit(url, [1])
        wait_until(lambda: provider.effects)
        server.restart()
        relay.wait_for_log("PostgreSQL is available again")
        answer.set()
        wait_for_states(url, sent=1)
        assert len(provider.effects) == 1


def test_a_frozen_link_is_given_up_and_nothing_is_repeated(db, proxy, relays, receiver):
    link = proxy(db)
    settings = config(link.url, settings={"database_timeout": "1s"}, hook=receiver.destination())
    relay = relays.start(settings)
    emit(db, range(10))
    wait_for_data(receiver, range(10))
    link.freeze()
    emit(db, range(10, 20))
    relay.wait_for_log("PostgreSQL is unavailable")
    link.restore()
    wait_for_data(receiver, range(20))


def test_sigterm_on_a_frozen_link_exits_in_time(db, proxy, relays, receiver):
    link = proxy(db)
    relay = relays.start(
        config(link.url, settings={"shutdown_timeout": "1s"}, hook=receiver.destination())
    )
    wait_for_lanes(db, {relay: 32})
    link.freeze()
    assert relay.term(timeout=20) == 0


@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pgbouncer"])
def test_failover_to_a_standby_that_is_behind_skips_nothing(
    server, proxy, pgbouncer, relays, receiver, pooled
):
    front = (pgbouncer if pooled else proxy)(server.url())
    relays.start(config(front.url, lease="1h", hook=receiver.destination()))
    emit(server.url(), range(5))
    wait_for_states(server.url(), sent=5)
    standby = server.standby()
    standby.promote()
    # The standby will hand out these same values of `seq` again.
    emit(server.url(), range(100, 200))
    wait_for_states(server.url(), sent=105)
    emit(standby.url(), range(200, 320))

    server.crash()
    front.repoint(standby)
    wait_for_first_arrivals(receiver, [*range(5), *range(100, 320)])
    wait_for_states(standby.url(), sent=125)


def test_an_older_copy_swapped_in_behind_pgbouncer_skips_nothing(
    server, pgbouncer, relays, receiver
):
    pool = pgbouncer(server.url())
    relay = relays.start(config(pool.url, lease="1h", hook=receiver.destination()))
    wait_for_lanes(server.url(), {relay: 32})
    relay.pause()
    older = server.cold_copy()
    relay.resume()
    emit(server.url(), range(50))
    wait_for_states(server.url(), sent=50)

    older.start()
    emit(older.url(), range(50, 110))
    pool.repoint(older)
    server.stop()
    wait_for_first_arrivals(receiver, range(110))


def test_a_prepared_writer_survives_a_crash_behind_pgbouncer(
    server, pgbouncer, writer, relays, receiver
):
    url, pool = server.url(), pgbouncer(server.url())
    relays.start(config(pool.url, hook=receiver.destination()))
    late = writer(url)
    outbox.emit(late, "orders", 0)
    late.execute("PREPARE TRANSACTION 'late'")
    emit(pool.url, [1])
    wait_for_states(url, sent=1)

    server.crash()
    server.start()
    for n in range(2, 12):
        emit(url, [n])
        wait_for_states(url, sent=n)
    query(url, "COMMIT PREPARED 'late'")
    wait_for_first_arrivals(receiver, [*range(1, 12), 0])


def test_retries_and_rebalancing_work_through_pgbouncer(db, pgbouncer, relays, receiver):
    query(
        db,
        f"ALTER DATABASE {db.rpartition('/')[2]} SET default_transaction_isolation = serializable",
    )
    pool = pgbouncer(db)
    receiver.script(500, 500)
    retry = {"initial_delay": "20ms"}
    settings = config(pool.url, hook=receiver.destination(retry=retry))
    first, second = relays.start(settings), relays.start(settings)
    emit(pool.url, range(100))
    wait_for_lanes(db, {first: 16, second: 16})
    wait_for_data(receiver, range(100))


def test_every_table_can_be_changed_under_a_publication_of_all_tables(db, sql):
    sql.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    tables = sql.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'outbox'").fetchall()
    assert ("attempt",) in tables
    for (table,) in tables:
        sql.execute(f"DELETE FROM outbox.{table} WHERE false")
