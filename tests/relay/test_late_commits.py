"""No committed event is lost, however late its commit."""

import threading

import outbox
from outbox.relay.ranges import Ranges
from tests.relay.support import config, emit, query, wait_for_data, wait_for_states
from tests.rig import wait_until


def covered(url):
    rows = query(url, "SELECT seqs::text FROM outbox.receipt")
    return Ranges.union(Ranges.parse(seqs) for (seqs,) in rows)


def flow_until_a_later_gap_could_close(url, writer, receiver):
    """Roll back and commit for longer than a relay takes to set an open writer's gaps aside."""
    numbers = []
    [(started,)] = query(url, "SELECT now()")

    def one_more():
        outbox.emit(rolled_back, "orders", -1)
        rolled_back.rollback()
        numbers.append(100 + len(numbers))
        emit(url, numbers[-1:])
        wait_for_data(receiver, numbers)
        return query(url, "SELECT now() > %s + interval '1.2 s'", [started]) == [(True,)]

    rolled_back = writer()
    wait_until(one_more)
    return numbers


def test_an_open_transaction_delays_nobody_and_is_sent_on_commit(db, writer, relays, receiver):
    late = writer()
    outbox.emit(late, "orders", 1, key="0")
    relays.start(config(db, hook=receiver.destination()))
    emit(db, [100])
    wait_for_data(receiver, [100])
    receiver.effects.clear()
    numbers = flow_until_a_later_gap_could_close(db, writer, receiver)

    late.commit()
    emit(db, [2])

    wait_for_data(receiver, [*numbers, 1, 2])
    wait_until(lambda: covered(db), matches=lambda ranges: len(ranges.bounds) == 2)


def test_a_late_commit_is_noticed_with_no_further_traffic(db, writer, relays, receiver):
    relays.start(config(db, hook=receiver.destination()))
    emit(db, [0])
    wait_for_data(receiver, [0])
    receiver.effects.clear()
    late = writer()
    outbox.emit(late, "orders", 1)
    numbers = flow_until_a_later_gap_could_close(db, writer, receiver)
    late.commit()
    wait_for_data(receiver, [*numbers, 1])


def test_a_prepared_transaction_is_sent_when_it_commits(db, writer, relays, receiver):
    relays.start(config(db, hook=receiver.destination()))
    wait_until(lambda: query(db, "SELECT FROM outbox.lane WHERE owner IS NOT NULL"))
    late = writer()
    outbox.emit(late, "orders", 1, key="0")
    late.execute("PREPARE TRANSACTION 'late'")
    late.close()
    numbers = flow_until_a_later_gap_could_close(db, writer, receiver)
    query(db, "COMMIT PREPARED 'late'")
    wait_for_data(receiver, [*numbers, 1])


def test_a_writer_paused_between_drawing_seq_and_writing_is_waited_for(
    db, sql, writer, relays, receiver
):
    sql.execute("""
        CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN PERFORM pg_advisory_xact_lock(7); RETURN NEW; END $$;
        CREATE TRIGGER stall BEFORE INSERT ON outbox.event
        FOR EACH ROW WHEN (NEW.topic = 'slow') EXECUTE FUNCTION stall();
        SELECT pg_advisory_lock(7)""")
    # The first draw is logged, which would give the writer a transaction id.
    sql.execute("SELECT nextval('outbox.event_seq_seq')")
    relays.start(config(db, hook=receiver.destination()))
    wait_until(lambda: query(db, "SELECT FROM outbox.lane WHERE owner IS NOT NULL"))
    slow = threading.Thread(target=emit, args=[db, [1]], kwargs={"topic": "slow"})
    slow.start()
    stalled = """SELECT backend_xid FROM pg_stat_activity
                 WHERE wait_event = 'advisory' AND datname = current_database()"""
    assert wait_until(lambda: query(db, stalled)) == [(None,)]
    numbers = flow_until_a_later_gap_could_close(db, writer, receiver)

    sql.execute("SELECT pg_advisory_unlock(7)")
    slow.join()
    wait_for_data(receiver, [*numbers, 1])


def test_a_late_commit_survives_a_change_of_relay(db, writer, relays, receiver):
    late = writer()
    outbox.emit(late, "orders", 1)
    emit(db, [2])
    relays.drain(config(db, hook=receiver.destination()))
    late.commit()
    wait_for_states(db, sent=1, pending=1)
    relays.drain(config(db, hook=receiver.destination()))
    assert receiver.data() == [2, 1]
    wait_for_states(db, sent=2)


def test_large_payloads_are_read_in_bounded_pages_without_skipping(db, writer, relays, receiver):
    connection = writer()
    for n in range(40):
        outbox.emit(connection, "orders", [n, "x" * (900_000 if n % 2 else 10)], key="k")
        connection.commit()
        outbox.emit(connection, "orders", -1)
        connection.rollback()
    relays.drain(config(db, hook=receiver.destination()))
    assert [n for n, _ in receiver.data()] == list(range(40))
