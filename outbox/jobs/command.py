"""`outbox jobs run`: any command, under a claim."""

import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from sqlalchemy.exc import OperationalError

from outbox.errors import OutboxError
from outbox.jobs import statements
from outbox.jobs.heartbeat import Heartbeat
from outbox.jobs.ledger import Claim, Ledger, log
from outbox.jobs.run import idempotency_key
from outbox.jobs.schedule import slot_key
from outbox.jobs.values import describe

__all__ = ["run_command", "scheduled_time"]

_TIMED_OUT, _NOT_EXECUTABLE, _NOT_FOUND = 124, 126, 127
_KILL_AFTER_TIMEOUT = 10
# Shares of the lease without a renewal. The command must be gone before another can start.
_TERMINATE_AT, _KILL_AT = 0.7, 0.9
_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
# Its input closes without a last word only if the wrapper is killed.
_WATCHDOG = """
import os, sys
words = sys.stdin.read().split()
if len(words) == 1:
    os.killpg(int(words[0]), 9)
"""


def scheduled_time(kubernetes_job: str, now: datetime) -> datetime | None:
    """The time in a CronJob's Job name. A Job made by hand has none, or an implausible one."""
    if match := re.search(r"-([0-9]{8,9})\Z", kubernetes_job):
        named = datetime.fromtimestamp(int(match[1]) * 60, UTC)
        if -timedelta(hours=1) <= now - named <= timedelta(days=366):
            return named
    return None


def run_command(ledger: Ledger, claim: Claim, command: Sequence[str], timeout: float | None) -> int:
    """Run the command, record how it ended, and return the status to exit with."""
    environment = os.environ | {
        "OUTBOX_JOB": ledger.job,
        "OUTBOX_JOB_KEY": claim.key,
        "OUTBOX_JOB_SLOT": slot_key(claim.slot) if claim.slot else "",
        "OUTBOX_JOB_ATTEMPT": str(claim.attempt),
        "OUTBOX_JOB_IDEMPOTENCY_KEY": idempotency_key(ledger.job, claim.key),
    }
    with Heartbeat(ledger, claim) as heartbeat, _caught_signals() as signals:
        try:
            with _process_group(command, environment) as process:
                status, error = _supervise(process, heartbeat, signals, timeout or math.inf)
        except OSError as failure:
            status = _NOT_FOUND if isinstance(failure, FileNotFoundError) else _NOT_EXECUTABLE
            error = f"The command {command[0]!r} could not start: {failure.strerror}"
        if error:
            log.error("%s", error)
            try:
                ledger.fail(claim, error)
            except OperationalError as unrecorded:
                log.error("The failure could not be recorded: %s", describe(unrecorded))
        else:
            _complete(ledger, claim)
    return status


@contextmanager
def _caught_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    numbers = [signal.Signals[name] for name in _FORWARDED]
    before = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in numbers
        if signal.getsignal(number) != signal.SIG_IGN  # As under nohup.
    }
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _process_group(
    command: Sequence[str], environment: dict[str, str]
) -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen(
        [sys.executable, "-ISc", _WATCHDOG],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    ) as watchdog:
        assert watchdog.stdin
        process = subprocess.Popen(command, env=environment, start_new_session=True)
        watchdog.stdin.write(b"%d" % process.pid)
        yield process
        with suppress(BrokenPipeError):
            watchdog.stdin.write(b" ended")


def _supervise(
    process: "subprocess.Popen[bytes]", heartbeat: Heartbeat, signals: list[int], timeout: float
) -> tuple[int, str | None]:
    def send(number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)

    lease, deadline = heartbeat.claim.lease, time.monotonic() + timeout
    stopped: tuple[int, str] | None = None
    kill_at = math.inf
    while process.poll() is None:
        while signals:
            send(signals.pop(0))
        now = time.monotonic()
        unrenewed = math.inf if heartbeat.lost else (now - heartbeat.renewed_at) / lease
        if not stopped and unrenewed >= _TERMINATE_AT:
            stopped = 1, "The command was stopped because its lease could not be renewed"
            kill_at = heartbeat.renewed_at + _KILL_AT * lease
            send(signal.SIGTERM)
        elif not stopped and now >= deadline:
            stopped, kill_at = (_TIMED_OUT, "The command timed out"), now + _KILL_AFTER_TIMEOUT
            send(signal.SIGTERM)
        if now >= kill_at or unrenewed >= _KILL_AT:
            send(signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.05)
    status = process.returncode
    if stopped or status:
        send(signal.SIGKILL)  # Its children would overlap with the next attempt.
    if stopped:
        return stopped
    if status < 0:
        return 128 - status, f"The command was ended by signal {-status}"
    return status, f"The command exited with status {status}" if status else None


def _complete(ledger: Ledger, claim: Claim) -> None:
    """Outlasts a short outage, since an unrecorded success would be run again."""
    deadline = time.monotonic() + claim.lease
    while True:
        try:
            recorded = ledger.execute(statements.COMPLETE, **claim.fence, result="null")
            # An earlier try may have committed without an answer.
            reason = None if recorded or ledger.completed(claim.key) else "it was taken over"
            break
        except OperationalError as error:
            reason = describe(error)
            if time.monotonic() > deadline:
                break
            log.warning("The command's success is not recorded yet (%s). Trying again.", reason)
            time.sleep(1)
    if reason:
        raise OutboxError(
            f"The command succeeded, but that could not be recorded ({reason}). "
            f"Another start of {claim.key!r} will run it again."
        )
    with suppress(OperationalError):
        ledger.execute(statements.RELEASE, **claim.fence)
