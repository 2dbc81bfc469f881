"""What holds for every kind of `tx`."""

import asyncio
import time
import tracemalloc
import uuid
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import psycopg
import pytest
import sqlalchemy.exc

import outbox
from outbox import Event, InvalidEventError, NotMigratedError, TransactionError, storage
from tests.rig import wait_until
from tests.writer.apps import engine_for, stored, waiting_for_locks

LATER = datetime(2040, 1, 1, 12, 0, 0, 5, timezone(timedelta(hours=2)))
AWKWARD = "é'\"\\%s $1 :a {b},NULL \U0001f600"


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(storage, "BATCH_EVENTS", 20)


@pytest.mark.parametrize("copies", [1, 2, 10], ids=["one", "insert", "copy"])
def test_every_field_is_stored_exactly(app, sql, copies):
    fields = {"key": AWKWARD, "type": AWKWARD, "headers": {"a": AWKWARD}, "deliver_at": LATER}
    payload = {"nul": "\0", "price": Decimal("0.10"), "big": 2**63 - 1, "none": None}
    others = [bytes(range(256)), None, b""]
    if copies == 1:
        app.emit("orders", payload, **fields)
        for other in others:
            app.emit("bare", other)
    else:
        events = [Event("orders", payload, **fields), *(Event("bare", other) for other in others)]
        assert app.emit_many(events * copies) == 4 * copies
    app.commit()

    encoded = b'{"nul":"\\u0000","price":"0.10","big":9223372036854775807,"none":null}'
    columns = "topic, key, type, headers, deliver_at, content_type, payload"
    assert sql.execute(f"SELECT {columns} FROM outbox.event ORDER BY seq").fetchall() == copies * [
        ("orders", *fields.values(), "application/json", encoded),
        ("bare", None, None, None, None, "application/octet-stream", bytes(range(256))),
        ("bare", None, None, None, None, None, None),
        ("bare", None, None, None, None, "application/octet-stream", b""),
    ]


def test_the_id_is_a_uuid7_of_the_present(app, sql):
    before = time.time_ns() // 1_000_000
    id = app.emit("orders", {})
    app.commit()
    assert stored(sql, "id") == [id]
    assert id.version == 7
    assert before <= id.int >> 80 <= time.time_ns() // 1_000_000


def test_exactly_the_events_of_committed_changes_are_stored(app, sql):
    app.emit("before", {})
    with app.savepoint(keep=False):
        app.emit("undone", {})
        with app.savepoint(keep=True):
            app.emit("undone-with-its-parent", {})
    with app.savepoint(keep=True):
        app.emit("kept", {})
    app.emit("after", {})
    assert stored(sql) == []
    app.commit()

    app.execute("SELECT 1")
    with app.savepoint(keep=True):
        app.emit("released-then-rolled-back", {})
    app.emit_many([Event("rolled-back", {})] * 20)
    app.emit("rolled-back", {})
    app.rollback()

    app.emit("reused", {})
    app.commit()
    app.commit()
    assert stored(sql) == ["before", "kept", "after", "reused"]


def test_emit_many_keeps_its_place_and_its_rollback_spares_earlier_events(app, sql):
    app.emit("1", {})
    with app.savepoint(keep=False):
        app.emit_many([Event("undone", {})])
    app.emit("2", {})
    app.emit_many([Event("3", {}), Event("4", {})])
    app.emit("5", {})
    app.commit()
    assert stored(sql) == list("12345")


def test_bad_input_leaves_the_transaction_usable(app, sql):
    app.emit("good", {})
    with pytest.raises(InvalidEventError, match="NUL"):
        app.emit("bad", {}, key="\0")
    with pytest.raises(InvalidEventError, match=r"index 1: payload\['n'\] is NaN"):
        app.emit_many([Event("bad", {}), Event("bad", {"n": float("nan")})])
    with pytest.raises(InvalidEventError, match=r"outbox\.Event, not dict"):
        app.emit_many([{"topic": "bad"}])
    assert app.emit_many([]) == 0
    app.commit()
    assert stored(sql) == ["good"]


@pytest.mark.usefixtures("small_batches")
def test_a_stream_that_fails_midway_writes_nothing(app, sql):
    def stream(last):
        yield from (Event("partial", n) for n in range(100))
        yield last()

    app.emit("before", {})
    with pytest.raises(InvalidEventError, match="index 100"):
        app.emit_many(stream(lambda: Event("no spaces", {})))
    with pytest.raises(ZeroDivisionError):
        app.emit_many(stream(lambda: 1 / 0))
    assert app.emit_many(Event("whole", n) for n in range(101)) == 101
    app.commit()
    assert stored(sql) == ["before"] + ["whole"] * 101
    assert stored(sql, "payload")[1:] == [b"%d" % n for n in range(101)]


@pytest.mark.usefixtures("small_batches")
def test_a_stream_may_read_from_the_same_connection(db, sql):
    async def backfill():
        async with (
            await psycopg.AsyncConnection.connect(db) as connection,
            connection.cursor("source") as source,
        ):
            source.itersize = 7
            await source.execute("SELECT generate_series(1, 100)")
            return await outbox.aemit_many(connection, (Event("n", n) async for (n,) in source))

    assert asyncio.run(backfill()) == 100
    assert stored(sql, "payload") == [b"%d" % n for n in range(1, 101)]


@pytest.mark.parametrize(("size", "count"), [(100, 6_000), (500_000, 30)])
def test_memory_does_not_grow_with_the_stream(connect, size, count):
    app = connect("Session psycopg")

    def peak(count):
        tracemalloc.start()
        try:
            app.emit_many(Event("bulk", bytes(size)) for _ in range(count))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short = peak(count)
    assert peak(count * 4) < short * 1.5


def test_an_idempotency_key_writes_once_and_gives_one_id(app, sql):
    id = app.emit("a", 1, idempotency_key="k")
    assert app.emit("a", 2, idempotency_key="k") == id
    app.commit()
    assert app.emit("a", 3, idempotency_key="k") == id
    app.commit()
    app.emit_many(Event(topic, n, idempotency_key="k") for n in range(4, 20) for topic in "ab")
    app.commit()
    assert stored(sql, "payload") == [b"1", b"4"]
    assert stored(sql, "id")[0] == id


@pytest.mark.parametrize(("ending", "survivor"), [("commit", b"1"), ("rollback", b"2")])
def test_two_transactions_with_one_idempotency_key_store_one_event(
    app, connect, sql, background, ending, survivor
):
    first = connect("psycopg")
    id = first.emit("a", 1, idempotency_key="k")
    second = background(lambda: (app.emit("a", 2, idempotency_key="k"), app.commit()))
    wait_until(lambda: waiting_for_locks(sql))
    getattr(first, ending)()
    assert second.result(30)[0] == id
    assert stored(sql, "payload") == [survivor]


def test_lock_key_makes_writers_of_one_key_take_turns(app, connect, sql, background):
    first = connect("psycopg")
    first.execute("SELECT outbox.emit('a', '1', key => 'é', lock_key => true)")
    app.emit("a", 0, key="other", lock_key=True)
    app.commit()
    second = background(lambda: (app.emit("a", 3, key="é", lock_key=True), app.commit()))
    wait_until(lambda: waiting_for_locks(sql))
    first.emit_many([Event("a", 2, key="é", lock_key=True)])
    first.commit()
    second.result(30)
    assert stored(sql, "payload") == [b"1", b"0", b"2", b"3"]


def test_a_clash_on_a_rewound_sequence_is_an_error_and_not_a_lost_event(connect, sql):
    app = connect("psycopg")
    app.emit("a", 1)
    app.commit()
    for emit in (
        lambda: app.emit("a", 2, idempotency_key="k"),
        lambda: app.emit_many([Event("a", 2), Event("a", 3)]),
        lambda: app.execute("SELECT outbox.emit('a', '2')"),
    ):
        sql.execute("SELECT setval('outbox.event_seq_seq', max(seq), false) FROM outbox.event")
        with pytest.raises(psycopg.errors.UniqueViolation):
            emit()
        app.rollback()


def test_autocommit_is_refused(connect, kind, sql):
    app = connect(kind, autocommit=True)
    for write in (
        lambda: app.emit("a", {}),
        lambda: app.emit_many([Event("a", {})]),
        lambda: app.claim("billing", "1"),
    ):
        with pytest.raises(TransactionError, match=r"(?i)autocommit.*(transaction\(\)|isolation)"):
            write()
    assert stored(sql) == []


def test_a_transaction_block_on_an_autocommit_connection_is_accepted(db, sql):
    options = {"cursor_factory": psycopg.ClientCursor, "row_factory": psycopg.rows.dict_row}
    with psycopg.connect(db, autocommit=True, **options) as connection:
        with connection.transaction():
            outbox.emit(connection, "a", {})
        with connection.pipeline(), connection.transaction():
            outbox.emit_many(connection, [Event("b", {})] * 20)
            assert outbox.inbox.claim_many(connection, "billing", ["1", "2"]) == ["1", "2"]
            assert not outbox.inbox.claim(connection, "billing", "1")
    assert stored(sql) == ["a"] + ["b"] * 20


def test_the_wrong_form_of_a_call_names_the_right_one(app):
    with pytest.raises(
        TransactionError, match="aemit" if app.is_async else "form of this call: emit"
    ):
        app.wait((outbox.emit if app.is_async else outbox.aemit)(app.tx, "a", {}))


def test_what_is_not_a_transaction_is_refused(db):
    for tx in (engine_for(db), db, None):
        with pytest.raises(TransactionError, match="Pass the SQLAlchemy Session"):
            outbox.emit(tx, "a", {})
    with (
        sqlalchemy.create_engine("sqlite://").connect() as other,
        pytest.raises(TransactionError, match="Use PostgreSQL"),
    ):
        outbox.emit(other, "a", {})


@pytest.mark.parametrize("schema", ["missing", "older"])
def test_missing_or_older_tables_name_the_command(connect, kind, sql, schema):
    sql.execute("CREATE SCHEMA IF NOT EXISTS older; CREATE TABLE IF NOT EXISTS older.event ()")
    app = connect(kind, box=outbox.Outbox(schema=schema))
    for write in (
        lambda: app.emit("a", {}),
        lambda: app.emit_many([Event("a", {})] * 20),
        lambda: app.claim("billing", uuid.uuid4()),
    ):
        with pytest.raises(NotMigratedError, match=f"`outbox migrate --schema {schema}`"):
            write()
            app.commit()
        app.rollback()


def test_a_failed_copy_raises_sqlalchemys_error(connect):
    app = connect("Connection psycopg")
    app.execute("SET TRANSACTION READ ONLY")
    with pytest.raises(sqlalchemy.exc.InternalError, match="read-only"):
        app.emit_many([Event("a", {})] * 20)


def test_the_time_is_the_databases_and_nothing_is_notified(connect, sql):
    app = connect("psycopg")
    app.emit("a", {})
    app.execute("SELECT outbox.emit('a', '1')")
    (began,) = app.execute("SELECT now()").fetchone()
    app.commit()
    assert all(began < at <= datetime.now(UTC) for at in stored(sql, "created_at"))
    notifying = "SELECT FROM pg_proc WHERE pronamespace = 'outbox'::regnamespace AND prosrc ~* %s"
    assert sql.execute(notifying, ["notify"]).fetchall() == []


def test_writing_through_pgbouncer(connect, db, sql, pgbouncer):
    url = pgbouncer(db, default_pool_size=1).url
    with psycopg.connect(url, prepare_threshold=None) as connection:
        session = connect("Session psycopg2", url)
        for n in range(8):
            outbox.emit(connection, "a", n, key="k", lock_key=True)
            outbox.emit_many(connection, [Event("a", n)] * 20)
            connection.commit()
            session.emit("a", n, key="k", lock_key=True)
            session.commit()
    assert len(stored(sql)) == 8 * 22
