import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from outbox.relay.admin import Admin, Filter
from outbox.relay.config import Config
from outbox.relay.retention import events, keep_house, locks
from outbox.relay.retention.housekeeper import Housekeeper
from outbox.relay.retention.periods import Periods
from tests.repair.tables import DAY
from tests.rig import wait_until

WEEK = Periods(7 * DAY, 30 * DAY, 30 * DAY)


@contextmanager
def housekeepers(url, count=1, **settings):
    config = Config.model_validate({"database_url": url, "retention": "1s"} | settings)
    stop = threading.Event()
    with ThreadPoolExecutor(count) as pool:
        running = [pool.submit(keep_house, config, stop) for _ in range(count)]
        try:
            yield
        finally:
            stop.set()
        for thread in running:
            thread.result()


def take_turn(admin, periods=WEEK):
    while Housekeeper(admin, periods, 30).work(threading.Event()):
        pass


def waits_for_a_lock(tables):
    return tables.value(
        "SELECT count(*) FROM pg_stat_activity"
        " WHERE datname = current_database() AND wait_event_type = 'Lock'"
    )


@pytest.fixture
def crm(tables):
    return tables.destination("crm", "orders")


def test_an_event_goes_with_its_history_once_it_and_its_last_change_are_old(admin, tables, crm):
    tables.events([1, 2, 3])
    tables.events([4], age=DAY)
    tables.receipt(crm, range(5), age=0)
    tables.deliveries(crm, [2], "sent")
    tables.deliveries(crm, [3], "discarded", age=DAY)
    admin.execute("INSERT INTO outbox.attempt VALUES (2, 0, now(), 1, 'retry')")
    take_turn(admin)
    assert (tables.seqs(), tables.seqs("delivery"), tables.seqs("attempt")) == ([3, 4], [3], [])


def test_an_event_written_under_an_older_receipt_is_kept_and_reported(admin, tables, crm):
    tables.receipt(crm, range(9), age=11 * DAY)
    tables.events([5])
    take_turn(admin)
    assert tables.states() == ["pending"]
    assert admin.destination("crm").needs_recovery


def test_events_in_a_replay_are_kept_until_it_has_sent_them(admin, tables, crm):
    tables.events([1, 2], key="again")
    tables.events([3])
    tables.receipt(crm, range(4))
    admin.replay(Filter(keys=["again"]))
    take_turn(admin)
    assert tables.seqs() == [1, 2]
    admin.execute("UPDATE outbox.replay_part SET seqs = '{{[2,3)}}'")
    take_turn(admin)
    assert tables.seqs() == [2]


@pytest.mark.parametrize("rival", ["route", "replay"])
def test_pruning_waits_for_a_route_or_a_replay_that_is_being_made(db, admin, tables, crm, rival):
    tables.events([1])
    tables.receipt(crm, range(2))
    late = tables.destination("late")
    with Admin.connect(db) as other, ThreadPoolExecutor(1) as pool:
        with other.transaction():
            if rival == "route":
                other.execute("LOCK TABLE outbox.route IN EXCLUSIVE MODE")
                type(tables)(other.connection).route(late, "orders")
            else:
                other.replay(Filter())
            pruning = pool.submit(admin.prune, WEEK)
            wait_until(lambda: pruning.done() or waits_for_a_lock(tables))
            assert not pruning.done()
        assert pruning.result().events == 0
    assert tables.seqs() == [1]


def test_a_relay_gives_way_while_someone_else_holds_the_locks(db, admin, tables, crm):
    tables.events([1])
    tables.receipt(crm, range(2))
    with Admin.connect(db) as other, other.transaction():
        locks.hold(other)
        take_turn(admin)
        assert tables.seqs() == [1]
    take_turn(admin)
    assert tables.seqs() == []


def test_a_turn_looks_at_one_batch_of_kept_events_however_many_there_are(
    admin, tables, crm, monkeypatch
):
    monkeypatch.setattr(events, "BATCH_EVENTS", 50)
    tables.events(range(1, 1001))
    take_turn(admin)
    examined = []
    examine = events.examine

    def counting(*args, **options):
        examined.append((batch := examine(*args, **options)).examined)
        return batch

    monkeypatch.setattr(events, "examine", counting)
    take_turn(admin)
    assert sum(examined) == 50

    # Once the destination has caught up, the sweep hurries: the rest of this lap, then another.
    tables.receipt(crm, range(1001))
    take_turn(admin)
    take_turn(admin)
    assert tables.seqs() == []


def test_a_batch_of_large_events_is_cut_short(admin, tables, crm, monkeypatch):
    monkeypatch.setattr(events, "BATCH_BYTES", 2_500)
    tables.events(range(1, 11), size=1_000)
    tables.receipt(crm, range(11))
    first = events.examine(admin, events.Place(), admin.now())
    assert (sorted(first.finished), first.more) == ([1, 2, 3], True)
    assert admin.prune(WEEK).events == 10


def test_receipts_shrink_to_one_a_minute_and_then_to_one(admin, tables, crm):
    admin.execute(
        "INSERT INTO outbox.receipt (destination, lanes, seqs, at)"
        " SELECT %(crm)s, 4294967295, int8multirange(int8range(n, n + 1)),"
        " date_trunc('hour', now()) - interval '9 days' + n * interval '100 ms'"
        " FROM generate_series(0, 5999) n",
        {"crm": crm},
    )
    tables.events(range(6_000))
    take_turn(admin, Periods(30 * DAY, DAY, DAY))
    assert tables.count("receipt") == 10

    tables.deliveries(crm, [3_000], "dead")
    admin.prune(WEEK)
    assert tables.column("SELECT seqs::text FROM outbox.receipt ORDER BY at") == [
        "{[3000,3600)}",
        "{[0,3000),[3600,6000)}",
    ]


def test_receipts_since_the_last_audit_are_not_merged(admin, tables, crm):
    admin.execute("UPDATE outbox.destination SET audited_at = now() - interval '10 days'")
    for seq in range(4):
        tables.receipt(crm, [seq])
    take_turn(admin)
    assert tables.count("receipt") == 4


def test_the_survey_leaves_room_for_an_event_that_commits_late(admin, tables, crm):
    tables.events([1, 3], "lost", age=60)
    tables.receipt(crm, [0, 1, 3], age=0)
    tables.receipt(crm, [2], lanes=1, age=0)
    tables.receipt(tables.destination("half served"), [2], lanes=1, age=0)
    take_turn(admin)
    assert tables.seqs("unrouted") == [1, 3]
    assert tables.value("SELECT seqs::text FROM outbox.survey") == "{[0,2),[3,4)}"
    tables.events([2], "lost", age=60)
    assert tables.seqs("unrouted_event") == [1, 2, 3]


def test_inbox_marks_outlive_events_by_default(db, tables):
    tables.connection.execute(
        "INSERT INTO outbox.inbox (claimed_at, consumer, event_id)"
        " SELECT now() - days * interval '1 day', 'billing', days FROM unnest(ARRAY[29, 31]) days"
    )
    with housekeepers(db):
        wait_until(lambda: tables.column("SELECT event_id FROM outbox.inbox") == ["29"])
    long = Config.model_validate({"database_url": db, "retention": "90d"})
    assert Periods.of(long).inbox == 180 * DAY


def test_old_job_runs_are_pruned(db, tables):
    tables.connection.execute(
        "INSERT INTO outbox.job (name) VALUES ('report');"
        "INSERT INTO outbox.job_run (job, key, slot, state, started_at, finished_at)"
        " SELECT 'report', days, at, 'completed', at, at FROM unnest(ARRAY[1, 2, 4, 5]) days,"
        " LATERAL (SELECT now() - days * interval '1 day' AS at) t"
    )
    with housekeepers(db, job_retention="3d"):
        wait_until(lambda: tables.column("SELECT key FROM outbox.job_run ORDER BY 1") == ["1", "2"])


def test_a_retention_of_millennia_keeps_everything(db, admin, tables, crm):
    tables.events([1])
    tables.receipt(crm, range(2))
    periods = Periods.of(Config.model_validate({"database_url": db, "retention": "9999999w"}))
    take_turn(admin, periods)
    assert admin.prune(periods).events == 0


def test_several_relays_behind_a_pooler_judge_each_event_once(
    db, pgbouncer, tables, crm, monkeypatch
):
    judged = []
    delete = events.delete
    monkeypatch.setattr(events, "BATCH_EVENTS", 100)
    monkeypatch.setattr(
        events, "delete", lambda store, batch: (delete(store, batch), judged.extend(batch.finished))
    )
    tables.events(range(2_000))
    tables.receipt(crm, range(2_000))
    with housekeepers(pgbouncer(db).url, count=3):
        wait_until(lambda: not tables.count("event"))
    assert sorted(judged) == list(range(2_000))


def test_an_outage_is_waited_out_quietly(db, proxy, tables, crm, caplog):
    caplog.set_level(logging.DEBUG, "outbox.relay")
    link = proxy(db)
    tables.receipt(crm, range(3))
    tables.events([1])
    with housekeepers(link.url):
        wait_until(lambda: not tables.count("event"))
        link.cut()
        wait_until(lambda: len(caplog.records) >= 2)
        tables.events([2])
        link.restore()
        wait_until(lambda: not tables.count("event"))
    assert {record.levelname for record in caplog.records} == {"DEBUG"}
