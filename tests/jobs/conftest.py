import signal
import sys
from pathlib import Path

import pytest
from sqlalchemy import create_engine

from tests.rig.relays import OUTBOX, ROOT, Relay, environment


def sqlalchemy_url(url, driver="psycopg"):
    return url.replace("postgresql://", f"postgresql+{driver}://")


@pytest.fixture
def engine(db, sql):
    sql.execute("CREATE TABLE effect (note text); CREATE TABLE account AS SELECT 0 AS balance")
    engine = create_engine(sqlalchemy_url(db))
    yield engine
    engine.dispose()


@pytest.fixture
def effects(sql):
    return lambda: sorted(note for (note,) in sql.execute("SELECT note FROM effect"))


@pytest.fixture
def runs(sql):
    """`runs("state, attempts")` gives those columns of the ledger, oldest first."""
    select = "SELECT {} FROM outbox.job_run ORDER BY slot, id"
    return lambda columns: sql.execute(select.format(columns)).fetchall()


@pytest.fixture
def start(db, tmp_path):
    """Starts `outbox ARGUMENTS`, or a script, in the test's folder."""
    started = []

    def start(*arguments, env=None):
        program = [sys.executable] if isinstance(arguments[0], Path) else OUTBOX
        process = Relay(
            [*program, *arguments],
            tmp_path / f"process-{len(started)}.log",
            fatal=signal.SIGKILL,
            env=environment({"OUTBOX_DATABASE_URL": db, "PYTHONPATH": str(ROOT)} | (env or {})),
            cwd=tmp_path,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        print(process.log)
