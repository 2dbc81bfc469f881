import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal

import pytest
from psycopg.conninfo import make_conninfo
from sqlalchemy import create_engine, event, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

import outbox
from outbox.errors import ConfigError, NotMigratedError
from outbox.jobs import InProgressError, LeaseLostError, RunError
from tests.jobs.conftest import sqlalchemy_url
from tests.rig import wait_until

INSERT = text("INSERT INTO effect VALUES (:note)")


def write(run, note="done"):
    run.session.execute(INSERT, {"note": note})
    outbox.emit(run.session, "notes", note)
    return note


def count_events(sql):
    return sql.execute("SELECT count(*) FROM outbox.event").fetchone()[0]


def wait_for_heartbeats(sql, beats):
    seen = set()
    expiry = "SELECT expires_at FROM outbox.job_lease"
    wait_until(lambda: seen.update(sql.execute(expiry)) or len(seen) > beats)


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_completed_work_is_skipped_in_one_query_and_its_result_returned(
    db, engine, sql, effects, driver
):
    def work(run):
        return {"note": write(run), "amount": Decimal("1.10"), "pair": (1, 2)}

    other = create_engine(sqlalchemy_url(db, driver))
    first = outbox.once(other, "refund", 7, work)
    sent = []
    event.listen(other, "before_cursor_execute", lambda *call: sent.append(call[2]))
    assert outbox.once(other, "refund", "7", work) == first
    other.dispose()
    assert first == {"note": "done", "amount": "1.10", "pair": [1, 2]}
    assert (len(sent), effects(), count_events(sql)) == (1, ["done"], 1)


def test_a_failure_commits_nothing_and_is_tried_again(engine, sql, effects, runs):
    def fail(run):
        write(run, "lost")
        raise ValueError("no answer from https://me:hunter2@api.test/hook/s3cret?k=1\nrow values")

    with pytest.raises(ValueError, match="no answer"):
        outbox.once(engine, "refund", 7, fail)
    assert runs("state, error") == [("failed", "ValueError: no answer from https://api.test")]
    outbox.once(engine, "refund", 7, write)
    assert runs("state, attempts, error") == [("completed", 2, None)]
    assert (effects(), count_events(sql)) == (["done"], 1)


def test_a_swallowed_sql_error_is_not_reported_as_completed(engine, sql, effects, runs):
    def work(run):
        write(run)
        with suppress(DBAPIError):
            run.session.execute(text("SELECT 1 / 0"))

    with pytest.raises(DBAPIError, match="transaction is aborted"):
        outbox.once(engine, "refund", 7, work)
    assert (runs("state"), effects(), count_events(sql)) == ([("failed",)], [], 0)


def test_an_error_inside_a_savepoint_is_survived(engine, effects):
    def work(run):
        with run.session.begin_nested():
            write(run)
        with suppress(DBAPIError), run.session.begin_nested():
            run.session.execute(text("SELECT 1 / 0"))

    outbox.once(engine, "refund", 7, work)
    assert effects() == ["done"]


def test_an_error_at_commit_is_not_reported_as_completed(engine, sql, runs):
    sql.execute("ALTER TABLE effect ADD UNIQUE (note) DEFERRABLE INITIALLY DEFERRED")
    with pytest.raises(DBAPIError, match="duplicate key"):
        outbox.once(engine, "refund", 7, lambda run: [write(run), write(run)])
    assert runs("state") == [("failed",)]


@pytest.mark.parametrize(
    "end",
    [Session.commit, Session.rollback, Session.close, lambda s: s.connection().commit()],
)
def test_a_job_cannot_end_its_own_transaction(engine, effects, runs, end):
    def work(run):
        write(run)
        with suppress(RunError):
            end(run.session)

    with pytest.raises(RunError, match="must not commit"):
        outbox.once(engine, "refund", 7, work)
    outbox.once(engine, "refund", 8, lambda run: write(run, "next"))
    assert (runs("state"), effects()) == ([("failed",), ("completed",)], ["next"])


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_racing_callers_do_the_work_once(db, engine, sql, effects, isolation):
    sql.execute(f"ALTER DATABASE {sql.info.dbname} SET default_transaction_isolation='{isolation}'")
    together = threading.Barrier(6)

    def call(_):
        results = []
        for key in range(3):
            together.wait(60)
            results.append(outbox.once(db, "refund", key, lambda r: write(r, r.key), wait="60s"))
        return results

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(call, range(6))) == [["0", "1", "2"]] * 6
    assert effects() == ["0", "1", "2"]


def test_a_heartbeat_keeps_a_long_run_with_a_full_pool_and_a_strict_isolation(
    db, engine, sql, effects
):
    def work(run):
        write(run)
        wait_for_heartbeats(sql, 6)
        with pytest.raises(InProgressError, match="is running '7'"):
            outbox.once(engine, "refund", 7, write)

    narrow = create_engine(
        sqlalchemy_url(db), pool_size=1, max_overflow=0, isolation_level="REPEATABLE READ"
    )
    outbox.once(narrow, "refund", 7, work, lease="3s")
    narrow.dispose()
    assert effects() == ["done"]


@pytest.mark.parametrize("in_step", [False, True])
def test_the_token_alone_stops_a_stale_commit(engine, sql, effects, in_step):
    def overtaken(run):
        write(run)
        sql.execute("UPDATE outbox.job_run SET token = 1")

    work = (lambda run: run.step("one", overtaken, run)) if in_step else overtaken
    with pytest.raises(LeaseLostError):
        outbox.once(engine, "refund", 7, work)
    assert (effects(), count_events(sql)) == ([], 0)


def test_a_run_stuck_just_before_its_commit_is_taken_over(db, engine, sql, effects):
    def overtake(_):
        sql.execute("DELETE FROM outbox.job_lease")
        outbox.once(db, "refund", 7, lambda run: write(run, "second"))

    def work(run):
        write(run, "first")
        event.listen(run.session, "before_commit", overtake)

    with pytest.raises(LeaseLostError):
        outbox.once(engine, "refund", 7, work)
    assert (effects(), count_events(sql)) == (["second"], 1)


def test_another_role_takes_over_without_the_right_to_end_the_stale_run(
    db, engine, sql, effects, caplog
):
    role = f"jobs_{sql.info.dbname}"
    sql.execute(f"CREATE ROLE {role} LOGIN IN ROLE pg_read_all_data, pg_write_all_data")

    def work(run):
        write(run, "first")
        sql.execute("DELETE FROM outbox.job_lease")
        outbox.once(make_conninfo(db, user=role), "refund", 7, lambda run: write(run, "second"))

    with pytest.raises(LeaseLostError):
        outbox.once(engine, "refund", 7, work)
    assert effects() == ["second"]
    assert "pg_signal_backend" in caplog.text


def test_a_run_that_times_out_is_taken_over_and_starts_no_further_step(engine, effects, runs):
    calls = []

    def slow(run):
        wait_until(lambda: runs("state") == [("failed",)])
        assert runs("error") == [("The run timed out",)]
        outbox.once(engine, "refund", 7, lambda run: write(run, "second"))
        run.step("call", calls.append, 1)

    with pytest.raises(LeaseLostError, match="timed out"):
        outbox.once(engine, "refund", 7, slow, timeout="200ms")
    assert (effects(), runs("state"), calls) == (["second"], [("completed",)], [])


def test_a_run_resumes_after_its_last_step_with_the_same_keys(engine, sql, effects):
    keys = []

    def second(run):
        write(run, "b")
        keys.append(run.idempotency_key("b"))
        if run.attempt == 1:
            raise ConnectionError

    def work(run):
        first = run.step("a", write, run, "a")
        run.step("b", second, run)
        return first, run.idempotency_key("a", "b"), run.idempotency_key("ab")

    with pytest.raises(ConnectionError):
        outbox.once(engine, "bill", 1, work)
    assert (effects(), count_events(sql)) == (["a"], 1)
    first, *other_keys = outbox.once(engine, "bill", 1, work)
    assert (first, effects(), count_events(sql)) == ("a", ["a", "b"], 2)
    # Providers remember keys, so an upgrade must derive the same one.
    assert keys == ["fec4d551-da92-5078-a669-9e1198b4a675"] * 2
    assert len({*keys, *other_keys}) == 3
    assert sql.execute("SELECT FROM outbox.job_step").rowcount == 0


def test_a_failed_step_that_is_caught_leaves_nothing_behind(engine, sql, effects):
    def work(run):
        with suppress(ZeroDivisionError):
            run.step("a", lambda: (write(run, "a"), 1 / 0))
        run.step("b", write, run, "b")

    outbox.once(engine, "bill", 1, work)
    assert (effects(), count_events(sql)) == (["b"], 1)


async def nothing(*_):
    pass


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda r: (r.session.execute(INSERT, {"note": "x"}), r.step("a", int)), "before step"),
        (lambda r: (outbox.emit(r.session, "notes", 1), r.step("a", int)), "before step"),
        (lambda r: (r.step("a", int), r.step("a", int)), "already has a step"),
        (lambda r: r.step("a", r.step, "b", int), "inside another"),
        (lambda r: (write(r), object()), "cannot be stored"),
        (lambda r: "x" * (1 << 20), "over 1 MiB"),
        (lambda r: r.step("a", nothing), "is async"),
        (nothing, "is async"),
    ],
)
def test_misuse_fails_the_run_and_commits_nothing(engine, sql, effects, runs, work, message):
    with pytest.raises(RunError, match=message):
        outbox.once(engine, "bill", 1, work)
    assert (runs("state"), effects(), count_events(sql)) == ([("failed",)], [], 0)


def test_bad_arguments_are_refused(engine, blank_db, effects):
    for key in [None, "", "a\0", "\ud800", "x" * 1001, 1.5]:
        with pytest.raises(ConfigError, match="key"):
            outbox.once(engine, "bill", key, write)
    with pytest.raises(ConfigError, match="lease"):
        outbox.once(engine, "bill", 1, write, lease=30)
    with pytest.raises(ConfigError, match="opens its own transactions"):
        outbox.once(Session(engine), "bill", 1, write)
    with pytest.raises(ConfigError, match="AUTOCOMMIT"):
        outbox.once(engine.execution_options(isolation_level="AUTOCOMMIT"), "bill", 1, write)
    with pytest.raises(NotMigratedError):
        outbox.once(blank_db, "bill", 1, write)
    assert effects() == []


def test_names_stay_text(engine, runs):
    odd = "'; --:job %s {schema} é"
    assert outbox.once(engine, odd, odd, lambda run: run.step(odd, lambda: "\0")) == "\0"
    assert runs("job, key") == [(odd, odd)]


@pytest.mark.parametrize("driver", ["url", "psycopg", "asyncpg"])
def test_async_work_resumes_and_beats_while_its_loop_is_blocked(db, engine, sql, effects, driver):
    async def note(run, note):
        await run.session.execute(INSERT, {"note": note})
        await outbox.aemit(run.session, "notes", note)
        return note

    async def work(run):
        first = await run.step("a", note, run, "a")
        await note(run, "b")
        if run.attempt == 1:
            wait_for_heartbeats(sql, 2)
            raise ConnectionError
        return first

    async def main():
        database = db if driver == "url" else create_async_engine(sqlalchemy_url(db, driver))
        with pytest.raises(ConnectionError):
            await outbox.aonce(database, "bill", 1, work, lease="1s")
        calls = [outbox.aonce(database, "bill", 1, work, wait="60s") for _ in range(3)]
        assert await asyncio.gather(*calls) == ["a"] * 3
        if driver != "url":
            await database.dispose()

    asyncio.run(main())
    assert (effects(), count_events(sql)) == (["a", "b"], 2)


def test_async_work_is_cancelled_at_its_timeout_and_released_when_cancelled(db, runs):
    async def main():
        started = asyncio.Event()

        async def forever(run):
            started.set()
            await asyncio.Event().wait()

        task = asyncio.create_task(outbox.aonce(db, "bill", 1, forever))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert runs("state, failures") == [("failed", 0)]
        with pytest.raises(LeaseLostError, match="timed out"):
            await outbox.aonce(db, "bill", 1, forever, timeout="100ms")

    asyncio.run(main())
    assert runs("state, failures, error") == [("failed", 1, "The run timed out")]
