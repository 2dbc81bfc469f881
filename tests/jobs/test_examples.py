import asyncio
import shlex
import threading
from datetime import UTC, datetime

from sqlalchemy.ext.asyncio import create_async_engine

from outbox.jobs.schedule import Schedule
from tests.http.fakes import Provider, Reply
from tests.jobs.conftest import sqlalchemy_url
from tests.rig import wait_until
from tests.rig.docs import ROOT, code_block, code_blocks

EXAMPLES = ROOT / "docs/examples"


def test_billing_started_three_times_and_killed_midway_charges_each_customer_once(start, sql, runs):
    # Starts on both sides of the nightly slot would be two runs, which rightly wait for each other.
    nightly = Schedule("0 2 * * *", "Europe/Berlin")
    wait_until(lambda: (nightly.after(now := datetime.now(UTC)) - now).total_seconds() > 90, 100)
    sql.execute((EXAMPLES / "billing.sql").read_text())
    answer = threading.Event()
    replies = {"3": Reply(402), "10": Reply(until=answer)}

    with Provider("stripe", lambda request: replies.get(request.fields["customer"])) as payments:
        env = {"PAYMENTS_URL": payments.url, "PAYMENTS_KEY": "test", "LEASE": "4s"}
        copies = [start(EXAMPLES / "billing.py", env=env) for _ in range(3)]
        wait_until(lambda: payments.count("customer")["10"], 90)
        wait_until(lambda: sum(copy.running for copy in copies) == 1, 90)
        # The tenth customer is charged, and the job dies before it hears so.
        next(copy for copy in copies if copy.running).kill()
        answer.set()
        assert sql.execute("SELECT FROM invoice").rowcount == 9

        copies = [start(EXAMPLES / "billing.py", env=env) for _ in range(3)]
        assert [copy.wait(90) for copy in copies] == [0, 0, 0]

    assert payments.count("customer") == {str(id): 1 for id in range(1, 21) if id != 3}
    assert len(payments.requests) == 21
    invoices = "SELECT count(*), count(DISTINCT customer), count(DISTINCT payment) FROM invoice"
    assert sql.execute(invoices).fetchone() == (20, 20, 19)
    assert sql.execute("SELECT FROM outbox.event").rowcount == 20
    assert runs("state, attempts") == [("completed", 2)]


def test_the_manuals_python_runs(db, engine, sql, runs):
    names = {"engine": engine}
    for block in code_blocks("docs/jobs.md", "python") * 2:
        exec(block, names)

    async def main():
        async_engine = create_async_engine(sqlalchemy_url(db))
        await names["greet"](async_engine, 8)
        await async_engine.dispose()

    asyncio.run(main())
    names["digest"].run(engine)
    assert names["result"] == {"refunded": 7}
    assert sorted(runs("job, state, attempts")) == [
        (job, "completed", 1) for job in ("digest", "refund", "welcome")
    ]
    assert sql.execute("SELECT FROM outbox.event").rowcount == 5


def test_the_manuals_command_runs(db, cli, tmp_path, runs):
    script = tmp_path / "backup.sh"
    script.write_text('#!/bin/sh\necho "$OUTBOX_JOB"\n')
    script.chmod(0o755)
    _, *arguments = shlex.split(code_block("docs/jobs.md", "./backup.sh"))
    assert cli(*arguments, env={"OUTBOX_DATABASE_URL": db}, check=True).stdout == "backup\n"
    assert runs("state") == [("completed",)]
