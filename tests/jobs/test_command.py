import fcntl
import signal
import sys
from datetime import UTC, datetime, timedelta

import pytest

from tests.rig import wait_until

# The lock on `alive` ends with the process, and a second copy fails to take it.
HOLD = """
import fcntl, os, pathlib, signal, sys, time
alive = open("alive", "w")
fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
signal.signal(signal.SIGTERM, signal.SIG_IGN if "stubborn" in sys.argv else lambda *_: sys.exit(9))
print("holding", os.environ["OUTBOX_JOB_IDEMPOTENCY_KEY"], flush=True)
while not pathlib.Path("go").exists():
    time.sleep(0.02)
"""


@pytest.fixture
def hold(start):
    def hold(*options, stubborn=False, env=None):
        # Under a shell that stays its parent, as a script's children are.
        shell = ["sh", "-c", '"$@"; :', "sh"] if stubborn else []
        command = [*shell, sys.executable, "-c", HOLD, "stubborn" * stubborn]
        return start("jobs", "run", "report", "--key", "k", *options, "--", *command, env=env)

    return hold


@pytest.fixture
def command_is_gone(tmp_path):
    def gone():
        with (tmp_path / "alive").open() as alive:
            try:
                fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    return gone


@pytest.fixture
def run(cli, db):
    return lambda *arguments, **options: cli(
        "jobs", "run", "report", *arguments, env={"OUTBOX_DATABASE_URL": db}, **options
    )


def test_one_cronjob_slot_started_twice_runs_once_however_late(start, tmp_path, runs):
    slot = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(hours=3)
    script = 'echo "$OUTBOX_JOB $OUTBOX_JOB_SLOT $OUTBOX_JOB_ATTEMPT" >> ran'
    arguments = ["jobs", "run", "report", "--cron", "@hourly", "--", "sh", "-c", script]
    env = {"OUTBOX_K8S_JOB": f"report-{int(slot.timestamp()) // 60}"}
    pods = [start(*arguments, env=env) for _ in range(2)]
    assert [pod.wait(90) for pod in pods] == [0, 0]
    assert (tmp_path / "ran").read_text() == f"report {slot:%Y-%m-%dT%H:%M:%SZ} 1\n"
    assert runs("slot, state") == [(slot, "completed")]


def test_the_status_and_streams_pass_through_and_only_success_is_remembered(run, runs):
    assert run("--key", "k", "--", "no-such-program").returncode == 127
    assert run("--key", "k", "--", "sh", "-c", "exit 7").returncode == 7
    assert runs("state, error") == [("failed", "The command exited with status 7")]
    first = run("--key", "k", "--", "sh", "-c", 'cat; echo "$1"', "sh", "--key $HOME", input="in ")
    assert (first.returncode, first.stdout) == (0, "in --key $HOME\n")
    again = run("--key", "k", "--", "echo", "again")
    assert (again.returncode, again.stdout) == (0, "")
    assert runs("state, attempts") == [("completed", 3)]


def test_a_live_holder_is_left_alone_and_gets_its_signals(hold, runs):
    first = hold("--lease", "5s")
    first.wait_for_log("holding", timeout=90)
    second = hold()
    assert second.wait(90) == 75
    assert "is running 'k'" in second.log
    first.send(signal.SIGTERM)
    assert first.wait() == 9
    assert runs("state, attempts") == [("failed", 1)]


def test_a_killed_wrapper_takes_its_command_along_and_the_next_start_takes_over(
    hold, command_is_gone, tmp_path, runs
):
    first = hold("--lease", "4s", stubborn=True)
    first.wait_for_log("holding", timeout=90)
    first.kill()
    wait_until(command_is_gone)
    (tmp_path / "go").touch()
    second = hold()
    assert second.wait(90) == 0
    assert second.log == first.log  # The same idempotency key.
    assert runs("state, attempts") == [("completed", 2)]


def test_the_command_is_stopped_when_the_database_stops_answering(db, hold, proxy, command_is_gone):
    link = proxy(db)
    wrapper = hold("--lease", "3s", stubborn=True, env={"OUTBOX_DATABASE_URL": link.url})
    wrapper.wait_for_log("holding", timeout=90)
    link.freeze()
    wait_until(command_is_gone)
    link.restore()
    assert wrapper.wait() == 1
    assert "lease could not be renewed" in wrapper.log


def test_success_during_a_short_outage_is_still_recorded(
    db, hold, proxy, command_is_gone, tmp_path, runs
):
    link = proxy(db)
    wrapper = hold(env={"OUTBOX_DATABASE_URL": link.url})
    wrapper.wait_for_log("holding", timeout=90)
    link.cut()
    (tmp_path / "go").touch()
    wrapper.wait_for_log("Trying again")
    link.restore()
    assert (wrapper.wait(), runs("state")) == (0, [("completed",)])


def test_a_command_is_stopped_at_its_timeout(run, runs):
    assert run("--key", "k", "--timeout", "100ms", "--", "sleep", "600").returncode == 124
    assert runs("state, error") == [("failed", "The command timed out")]


@pytest.mark.parametrize("options", [[], ["--key", ""], ["--cron", "@daily", "--slot", "1h"]])
def test_wrong_usage_runs_nothing(run, runs, options):
    result = run(*options, "--", "echo", "ran")
    assert (result.returncode, result.stdout, runs("key")) == (2, "", [])
