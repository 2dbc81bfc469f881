import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
from sqlalchemy.ext.asyncio import create_async_engine

import outbox
from outbox.database import connect
from outbox.errors import ConfigError
from outbox.jobs import InProgressError, PrunedSlotError
from outbox.jobs.history import count_prunable, job_reports, prune_runs
from outbox.jobs.scheduler import Scheduler
from tests.jobs.conftest import sqlalchemy_url
from tests.rig import wait_until

DAY = timedelta(days=1)


class Daily:
    """A daily job whose last slot was about twelve hours ago, so that none falls in a test."""

    def __init__(self, db, sql):
        self._db, self._sql = db, sql
        self.latest = (datetime.now(UTC) - DAY / 2).replace(minute=0, second=0, microsecond=0)
        self.cron = f"0 {self.latest.hour} * * *"
        self.ran = []

    def job(self, function=None, **options):
        function = function or (lambda run: self.ran.append(run.slot))
        return outbox.job("daily", cron=self.cron, database=self._db, **options)(function)

    def after_downtime(self, slots, function=None, **options):
        scheduler = Scheduler(self.job(function, **options))
        assert scheduler.tick() > 3600
        self._sql.execute(
            "UPDATE outbox.job SET scheduled_since = %s", [self.latest - slots * DAY + DAY / 2]
        )
        return scheduler


def settle(scheduler):
    while (delay := scheduler.tick()) < 1:
        pass
    return delay


@pytest.fixture
def daily(db, sql):
    return Daily(db, sql)


def test_after_downtime_the_latest_slot_runs_and_the_rest_are_recorded(daily, runs):
    settle(daily.after_downtime(200))
    assert daily.ran == [daily.latest]
    assert runs("state, skipped_slots, skipped_from, slot") == [
        ("skipped", 199, daily.latest - 199 * DAY, daily.latest - DAY),
        ("completed", None, None, daily.latest),
    ]


def test_after_downtime_none_runs_if_it_is_past_its_grace(daily, runs):
    settle(daily.after_downtime(200, catch_up="none"))
    assert daily.ran == []
    assert runs("state, skipped_slots, slot") == [("skipped", 200, daily.latest)]


def test_a_slot_inside_its_grace_runs_without_catch_up(daily):
    settle(daily.after_downtime(200, catch_up="none", grace="20h"))
    assert daily.ran == [daily.latest]


def test_after_downtime_replicas_run_all_slots_once_and_in_order(daily, engine):
    daily.after_downtime(200)
    job = outbox.job("daily", cron=daily.cron, catch_up="all", database=engine)(
        lambda run: daily.ran.append(run.slot)
    )

    def replica(scheduler):
        while scheduler.tick() < 3600:
            pass

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(replica, [Scheduler(job), Scheduler(job)]))
    assert daily.ran == [daily.latest - n * DAY for n in reversed(range(200))]


def test_retries_back_off_and_end_and_the_schedule_goes_on(daily, sql, runs):
    def work(run):
        if run.slot != daily.latest:
            raise SystemExit(3)

    scheduler = daily.after_downtime(2, work, catch_up="all", max_attempts=3, retry_delay="10m")
    for delay in (600, 1200):
        assert delay / 2 < settle(scheduler) <= delay
        sql.execute("UPDATE outbox.job_run SET finished_at = finished_at - interval '1h'")
    settle(scheduler)
    assert runs("state, attempts") == [("failed", 3), ("completed", 1)]


def test_a_hung_run_times_out_and_is_retried(daily, runs):
    release = threading.Event()

    def work(run):
        if run.attempt == 1:
            release.wait(60)

    settle(daily.after_downtime(1, work, timeout="2s", retry_delay="0s"))
    release.set()
    assert runs("state, attempts") == [("completed", 2)]


def test_two_slots_of_a_job_never_overlap(daily, sql):
    def work(run):
        ledger, _ = job.connect(job.database, None)
        assert ledger.claim("other", daily.latest - DAY, 60) is None
        with pytest.raises(InProgressError):
            job.run(slot=daily.latest - DAY)
        return run.key

    job = daily.job(work, lease="2s")
    assert job.run() == daily.latest.strftime("%Y-%m-%dT%H:00:00Z")


def test_an_async_job_runs_its_slot_once_on_asyncpg(daily, db):
    async def work(run):
        daily.ran.append(run.slot)

    async def main():
        engine = create_async_engine(sqlalchemy_url(db, "asyncpg"))
        for slot in [daily.latest - 3 * DAY, None, None]:
            await daily.job(work).arun(engine, slot=slot)
        await engine.dispose()

    asyncio.run(main())
    assert daily.ran == [daily.latest - 3 * DAY, daily.latest]


def test_only_a_past_or_current_slot_can_be_named(daily):
    for slot in [daily.latest + DAY, daily.latest - DAY / 3, daily.latest.replace(tzinfo=None)]:
        with pytest.raises(ConfigError, match="not a past or current slot"):
            daily.job().run(slot=slot)


def test_pruning_never_lets_completed_work_run_again(daily, db, sql, runs):
    scheduler = daily.after_downtime(6, catch_up="all")
    settle(scheduler)
    outbox.once(db, "daily", "order-7", lambda run: "first")
    sql.execute("UPDATE outbox.job_run SET finished_at = finished_at - interval '90 days'")
    with connect(db) as connection:
        assert count_prunable(connection, "outbox", older_than=100 * 86_400) == 0
        assert count_prunable(connection, "outbox", older_than=1) == 5
        batches = [prune_runs(connection, "outbox", older_than=1, limit=3) for _ in range(3)]
    assert batches == [3, 2, 0]
    assert runs("slot") == [(daily.latest,), (None,)]
    settle(scheduler)
    with pytest.raises(PrunedSlotError):
        daily.job().run(slot=daily.latest - DAY)
    ledger, _ = daily.job().connect(db, None)
    assert ledger.claim("pruned meanwhile", daily.latest - DAY, 60) is None
    assert outbox.once(db, "daily", "order-7", lambda run: "second") == "first"
    assert len(daily.ran) == 6


def test_list_and_history_show_an_overdue_job_and_its_recovery(daily, db, sql, cli):
    def jobs(*arguments):
        return cli("jobs", *arguments, env={"OUTBOX_DATABASE_URL": db}, check=True).stdout

    scheduler = daily.after_downtime(3, lambda run: {"billed": 2})
    (listed,) = json.loads(jobs("list", "--json"))
    assert listed["overdue"]
    assert 2 * 86_400 < listed["overdue_seconds"] < 3 * 86_400
    assert listed["next_slot"] == (daily.latest + DAY).isoformat()
    settle(scheduler)
    (report,) = job_reports(sql, "outbox")
    assert (report.overdue, report.last_state, report.failed) == (False, "completed", 0)
    history = json.loads(jobs("history", "daily", "--json"))
    assert [(run["state"], run["result"]) for run in history] == [
        ("completed", {"billed": 2}),
        ("skipped", None),
    ]
    assert "2 slots" in jobs("history", "--state", "skipped")
    assert all(run["key"] in jobs("history") for run in history)
    jobs("forget", "daily")
    assert job_reports(sql, "outbox")[0].next_slot is None
    assert "completed" in jobs("list")


SKEWED = """
import datetime, os, time

class Skewed(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return real.fromtimestamp(time.time(), tz)

import outbox.jobs.api, outbox.jobs.scheduler, sys
from sqlalchemy import text

real, clock = datetime.datetime, time.time
time.time = lambda: clock() + int(os.environ["SKEW"])
for name, module in list(sys.modules.items()):
    if name.startswith("outbox.jobs") and getattr(module, "datetime", None) is real:
        module.datetime = Skewed
NOTE = text("INSERT INTO effect VALUES (:note)")

@outbox.job("plain", cron="* * * * * *", catch_up="all")
def plain(run):
    run.session.execute(NOTE, {"note": f"{run.job} {run.key}"})

@outbox.job("async", cron="* * * * * *", catch_up="all")
async def awaited(run):
    await run.session.execute(NOTE, {"note": f"{run.job} {run.key}"})
"""


def test_three_replicas_with_skewed_clocks_run_each_slot_once_through_pgbouncer(
    db, engine, start, tmp_path, pgbouncer, effects, sql, runs
):
    (tmp_path / "ticks.py").write_text(SKEWED)
    pooled = pgbouncer(db).url
    replicas = [
        start("jobs", "serve", "ticks", env={"SKEW": skew, "OUTBOX_DATABASE_URL": pooled})
        for skew in ("-3600", "0", "3600")
    ]
    for replica in replicas:
        replica.wait_for_log("Serving job 'async'", timeout=90)
    before = len(effects())
    wait_until(lambda: len(effects()) >= before + 6)
    assert [replica.term() for replica in replicas] == [0, 0, 0]
    ledger = runs("job, key, slot, started_at, attempts")
    assert effects() == sorted(f"{job} {key}" for job, key, *_ in ledger)
    assert all(slot <= started and attempts == 1 for *_, slot, started, attempts in ledger)
    for name in ("plain", "async"):
        slots = [slot for job, _, slot, *_ in ledger if job == name]
        assert {later - earlier for earlier, later in pairwise(slots)} == {timedelta(seconds=1)}


HOLDER = """
import os, pathlib, time
import outbox
from sqlalchemy import text

def note(run, what):
    run.session.execute(text("INSERT INTO effect VALUES (:n)"), {"n": f"{run.key} {what}"})

def pay(run):
    run.session.execute(text("UPDATE account SET balance = balance + 1"))
    note(run, f"paid by {os.environ['WHO']}")
    outbox.emit(run.session, "paid", run.key)
    print("holding", flush=True)
    while os.environ["WHO"] == "first" and not pathlib.Path("go").exists():
        time.sleep(0.02)

@outbox.job("slow", cron="* * * * * *", lease=os.environ["LEASE"], retry_delay="0s")
def slow(run):
    run.step("open", note, run, "opened")
    run.step("pay", pay, run)
    run.step("close", note, run, "closed")
"""


@pytest.fixture
def serve_slow(engine, start, tmp_path):
    (tmp_path / "slow.py").write_text(HOLDER)

    def serve(who, *options, lease="3s", **env):
        return start("jobs", "serve", "slow", *options, env={"WHO": who, "LEASE": lease} | env)

    return serve


@pytest.mark.parametrize("fault", ["kill", "pause"])
def test_a_long_run_is_not_overlapped_and_is_taken_over_when_its_holder_stops(
    db, serve_slow, pgbouncer, tmp_path, sql, runs, effects, fault
):
    pooled = pgbouncer(db).url
    first = serve_slow("first", OUTBOX_DATABASE_URL=pooled)
    first.wait_for_log("holding", timeout=90)
    ((key,),) = runs("key")
    second = serve_slow("second", OUTBOX_DATABASE_URL=pooled)
    second.wait_for_log("Serving", timeout=90)
    wait_until(lambda: runs("now() - started_at")[0][0] > timedelta(seconds=4))
    assert runs("key, state, attempts") == [(key, "running", 1)]

    getattr(first, fault)()  # Paused, it keeps the lock on the account's row.
    wait_until(lambda: runs("state")[0] == ("completed",))
    if fault == "pause":
        first.resume()
        (tmp_path / "go").touch()
        first.wait_for_log("LeaseLostError")
    assert [note for note in effects() if note.startswith(key)] == [
        f"{key} closed",
        f"{key} opened",
        f"{key} paid by second",
    ]
    events = "SELECT FROM outbox.event WHERE payload = %s"
    assert sql.execute(events, [json.dumps(key).encode()]).rowcount == 1
    assert runs("attempts")[0] == (2,)


@pytest.mark.parametrize("step_ends", [True, False])
def test_a_shutdown_hands_the_run_over_without_spending_an_attempt(
    serve_slow, tmp_path, sql, runs, effects, step_ends
):
    first = serve_slow("first", "--shutdown-timeout", "60s" if step_ends else "0s", lease="60s")
    first.wait_for_log("holding", timeout=90)
    first.send(15)
    first.wait_for_log("Stopping")
    if step_ends:
        (tmp_path / "go").touch()
    assert first.wait() == 0
    assert runs("state, failures") == [("failed", 0)]
    assert len(effects()) == (2 if step_ends else 1)
    assert sql.execute("SELECT FROM outbox.job_lease").rowcount == 0


def test_serve_outlasts_a_database_outage(db, serve_slow, proxy, runs):
    link = proxy(db)
    replica = serve_slow("second", OUTBOX_DATABASE_URL=link.url)
    wait_until(lambda: ("completed",) in runs("state"), 90)
    link.cut()
    replica.wait_for_log("cannot reach its ledger")
    before = runs("state").count(("completed",))
    link.restore()
    wait_until(lambda: runs("state").count(("completed",)) > before)


def test_serve_explains_a_wrong_module_and_missing_tables(cli, blank_db, tmp_path):
    (tmp_path / "slow.py").write_text(HOLDER)
    env = {"OUTBOX_DATABASE_URL": blank_db, "LEASE": "3s"}
    for module, status, message in [("absent", 2, "no module"), ("slow", 1, "outbox migrate")]:
        result = cli("jobs", "serve", module, env=env)
        assert (result.returncode, message in result.stderr) == (status, True), result.stderr
