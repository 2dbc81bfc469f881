"""A Session's events wait for its commit."""

import asyncio
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import QueuePool, event, text
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    Session,
    mapped_column,
    scoped_session,
    sessionmaker,
)

import outbox
from tests.rig import wait_until
from tests.writer.apps import engine_for, stored, waiting_for_locks


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    state: Mapped[str]


@pytest.fixture
def orders(db, sql):
    Base.metadata.create_all(engine_for(db))
    sql.execute("DELETE FROM orders; INSERT INTO orders VALUES (1, 'new')")


@pytest.fixture(params=["psycopg", "psycopg2"])
def engine(request, db, orders):
    engine = engine_for(db, request.param, poolclass=QueuePool)
    yield engine
    engine.dispose()


def states(sql):
    return [state for (state,) in sql.execute("SELECT state FROM orders ORDER BY id")]


@pytest.mark.usefixtures("orders")
@pytest.mark.parametrize(
    "kind",
    ["Session psycopg", "Session psycopg2", "async Session psycopg", "async Session asyncpg"],
)
def test_changes_to_one_row_are_stored_in_commit_order(connect, kind, sql, background):
    early, late = connect(kind), connect(kind)
    for app, state in ((early, "shipped"), (late, "paid")):
        app.emit(state, {}, key="1")
        app.tx.add(Order(id=len(state), state="unrelated"))
        app.wait(app.tx.get(Order, 1))  # An autoflush.
    late.execute("UPDATE orders SET state = 'paid' WHERE id = 1")
    order = early.wait(early.tx.get(Order, 1))
    order.state = "shipped"
    committing = background(early.commit)
    wait_until(lambda: waiting_for_locks(sql))
    late.commit()
    committing.result(30)
    assert stored(sql) == ["paid", "shipped"]
    assert states(sql)[0] == "shipped"


@pytest.mark.parametrize(
    "hook", ["before_flush", "after_flush", "after_flush_postexec", "before_commit"]
)
def test_emitting_from_a_listener_stores_the_event_once(engine, sql, hook):
    with Session(engine) as session, session.begin():
        event.listen(session, hook, lambda *_: outbox.emit(session, hook, {}))
        session.add(Order(id=2, state="new"))
    assert stored(sql) == [hook]


def test_emitting_on_a_mapper_listeners_connection_keeps_the_order(engine, sql):
    def announce(mapper, connection, order):
        outbox.emit(connection, "second", {})

    event.listen(Order, "after_insert", announce)
    try:
        with Session(engine) as session, session.begin():
            outbox.emit(session, "first", {})
            session.add(Order(id=2, state="new"))
            session.flush()
            outbox.emit(session, "after-the-last-flush", {})
    finally:
        event.remove(Order, "after_insert", announce)
    assert stored(sql) == ["first", "second", "after-the-last-flush"]


def test_a_half_built_object_is_not_flushed(engine, sql):
    with Session(engine) as session, session.begin():
        session.add(order := Order(id=2))
        outbox.emit(session, "one", {})
        outbox.emit_many(session, [outbox.Event("many", n) for n in range(4_001)])
        outbox.inbox.claim(session, "billing", "1")
        assert order in session.new
        order.state = "built"
    assert states(sql) == ["new", "built"]
    assert len(stored(sql)) == 4_002


@pytest.mark.parametrize("mode", ["rollback_only", "create_savepoint"])
def test_a_session_in_an_outer_transaction_leaves_nothing_unwritten(engine, sql, mode):
    with engine.connect() as connection:
        connection.begin()
        with Session(connection, join_transaction_mode=mode) as session:
            outbox.emit(session, "joined", {})
            connection.connection.commit()
            assert stored(sql) == ["joined"]
            connection.invalidate()


def test_several_binds_are_refused_and_the_remedy_works(engine, db, sql):
    with Session(engine_for(db), binds={Order: engine}) as session, session.begin():
        with pytest.raises(outbox.TransactionError, match=r"session\.connection\(bind_arguments"):
            outbox.emit(session, "refused", {})
        outbox.emit(session.connection(bind_arguments={"mapper": Order}), "remedy", {})
    with Session(binds={Order: engine}) as session, session.begin():
        outbox.emit(session, "one-bind", {})
    assert stored(sql) == ["remedy", "one-bind"]


def test_when_the_events_cannot_be_written_the_changes_do_not_commit(engine, sql):
    with Session(engine) as session:
        with pytest.raises(outbox.NotMigratedError), session.begin():
            session.add(Order(id=2, state="lost"))
            outbox.Outbox("missing").emit(session, "a", {})
        with session.begin():
            session.add(Order(id=3, state="next"))
            outbox.emit(session, "next", {})
    assert (states(sql), stored(sql)) == (["new", "next"], ["next"])


def test_an_interrupted_commit_leaves_no_changes_for_the_pools_next_user(engine, sql):
    def interrupt(connection, cursor, statement, *_):
        if ".event" in statement:
            raise LookupError

    event.listen(engine, "before_cursor_execute", interrupt)
    with pytest.raises(LookupError), Session(engine) as session:
        session.add(Order(id=2, state="without its event"))
        outbox.emit(session, "a", {})
        session.commit()
    with engine.begin() as connection:
        connection.execute(text("SELECT 1"))
    assert states(sql) == ["new"]


def test_a_failed_flush_or_a_close_drops_the_events(engine, sql):
    with Session(engine) as session:
        outbox.emit(session, "closed", {})
        session.close()
        with pytest.raises(IntegrityError), session.begin():
            outbox.emit(session, "failed", {})
            session.add(Order(id=1, state="duplicate"))
        with session.begin():
            outbox.emit(session, "kept", {})
            with pytest.raises(IntegrityError), session.begin_nested():
                outbox.emit(session, "failed", {})
                session.add(Order(id=1, state="duplicate"))
    assert stored(sql) == ["kept"]


def test_a_swallowed_error_does_not_pass_for_a_commit(engine):
    with Session(engine) as session:
        outbox.emit(session, "a", {})
        with pytest.raises(DBAPIError):
            session.execute(text("SELECT 1 / 0"))
        with pytest.raises(DBAPIError, match="aborted"):
            session.commit()


def test_two_phase_commit(engine, sql):
    with Session(engine, twophase=True) as session:
        outbox.emit(session, "prepared", {})
        session.prepare()
        assert stored(sql) == []
        session.commit()
        outbox.emit(session, "committed", {})
        session.commit()
    assert stored(sql) == ["prepared", "committed"]


def test_scoped_sessions_and_engines_with_options(engine, db, sql):
    scoped = scoped_session(sessionmaker(engine.execution_options(isolation_level="SERIALIZABLE")))
    outbox.emit(scoped, "sync", {})
    scoped.commit()
    scoped.remove()

    async def main():
        engine = engine_for(db, "asyncpg", create=create_async_engine)
        scoped = async_scoped_session(async_sessionmaker(engine), asyncio.current_task)
        await outbox.aemit(scoped, "async", {})
        await scoped.commit()
        await scoped.remove()

    asyncio.run(main())
    assert stored(sql) == ["sync", "async"]


def test_locking_keys_in_opposite_orders_does_not_deadlock(connect, sql, background):
    holder, sessions = connect("psycopg"), [connect("Session psycopg") for _ in range(2)]
    holder.emit("a", {}, key="middle", lock_key=True)
    for session, keys in zip(sessions, (["x", "middle", "y"], ["y", "middle", "x"]), strict=True):
        for key in keys:
            session.emit("a", {}, key=key, lock_key=True)
    commits = [background(session.commit) for session in sessions]
    wait_until(lambda: waiting_for_locks(sql) == 2)
    holder.commit()
    for commit in commits:
        commit.result(30)
    assert len(stored(sql)) == 7


STEPS = ["emit", "emit", "many", "direct", "savepoint", "savepoint", "release", "undo", "undo-all"]


def test_any_mix_of_savepoints_stores_what_a_plain_table_would(db, sql):
    sql.execute("CREATE TABLE model (position serial, topic text)")
    engine, numbers = engine_for(db, poolclass=QueuePool), count()

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.sampled_from(STEPS), min_size=6, max_size=20))
    def run(steps):
        sql.execute("DELETE FROM model; DELETE FROM outbox.event")
        with Session(engine) as session:
            nested = []
            for step in steps:
                topic = str(next(numbers))
                if step in ("emit", "many", "direct"):
                    if step == "many":
                        outbox.emit_many(session, [outbox.Event(topic, {})])
                    else:
                        outbox.emit(session if step == "emit" else session.connection(), topic, {})
                    session.execute(text("INSERT INTO model (topic) VALUES (:t)"), {"t": topic})
                elif step == "savepoint":
                    nested.append(session.begin_nested())
                elif nested and step == "undo-all":
                    nested[0].rollback()
                    nested.clear()
                elif nested:
                    getattr(nested.pop(), "commit" if step == "release" else "rollback")()
            session.commit()
        assert stored(sql) == [
            t for (t,) in sql.execute("SELECT topic FROM model ORDER BY position")
        ]

    run()
    engine.dispose()
