"""`outbox jobs`."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outbox.errors import ConfigError
from outbox.relay.cli.modules import import_application
from outbox.relay.cli.options import ConfigPath, DatabaseUrl, Json, Schema, admin_command
from outbox.relay.cli.output import plural, print_json, say, show, table
from outbox.relay.cli.times import format_duration, format_time, parse_time

if TYPE_CHECKING:
    from outbox.jobs import Job
    from outbox.relay.admin import Admin

__all__ = ["app"]

app = typer.Typer(no_args_is_help=True, help="Run and inspect jobs that are safe to start twice.")

_TRY_AGAIN = 75  # EX_TEMPFAIL
_SLOT_WIDTH = len("2027-01-02T03:00:00Z")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The job's name.")]


class RunState(StrEnum):
    running = "running"
    completed = "completed"
    failed = "failed"
    skipped = "skipped"


def _option(name: str, metavar: str, description: str, envvar: str | None = None) -> Any:
    return typer.Option(name, metavar=metavar, help=description, envvar=envvar)


@contextmanager
def _driver_errors() -> Iterator[None]:
    """Unwraps SQLAlchemy's errors, so that they print as one line like the driver's own."""
    from sqlalchemy.exc import DBAPIError

    try:
        yield
    except DBAPIError as error:
        raise error.orig or error from None


@app.command()
def run(
    name: Name,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    cron: Annotated[str | None, _option("--cron", "EXPR", "Once per slot of this.")] = None,
    tz: Annotated[str, _option("--tz", "ZONE", "The time zone of --cron.")] = "UTC",
    key: Annotated[str | None, _option("--key", "KEY", "Once for this key.")] = None,
    slot: Annotated[str | None, _option("--slot", "TIME", "An earlier slot of --cron.")] = None,
    k8s_job: Annotated[
        str | None,
        _option("--k8s-job", "NAME", "Take the slot from this Job's name.", "OUTBOX_K8S_JOB"),
    ] = None,
    lease: Annotated[str, _option("--lease", "DURATION", "Silence before a takeover.")] = "60s",
    timeout: Annotated[str | None, _option("--timeout", "DURATION", "Stop it after this.")] = None,
    wait: Annotated[
        str | None,
        _option("--wait", "DURATION", "Wait for a run elsewhere. Default: until its next beat."),
    ] = None,
    config: ConfigPath = None,
    database_url: DatabaseUrl = None,
    schema: Schema = None,
) -> None:
    """Run a command once per slot or key.

    Exits with the command's status, 0 if it had already completed, or 75 if it runs elsewhere.
    """
    from outbox.jobs import InProgressError
    from outbox.jobs.command import run_command, scheduled_time
    from outbox.jobs.engines import resolve
    from outbox.jobs.ledger import Completed, Ledger
    from outbox.jobs.schedule import Schedule, slot_key
    from outbox.jobs.values import Limits, checked_name
    from outbox.relay.config_file import load_database

    if (cron is None) == (key is None):
        raise ConfigError("Give either --cron, to run once per slot, or --key, to run once.")
    if cron is None and (slot is not None or tz != "UTC"):
        raise ConfigError("--slot and --tz need --cron.")
    schedule = None if cron is None else Schedule(cron, tz)
    limits = Limits.of(lease, timeout, wait)
    url, schema = load_database(config, database_url=database_url, schema=schema)
    ledger = Ledger(resolve(url, is_async=False)[0], schema, checked_name(name, "job name"))
    with _driver_errors():
        chosen = None
        if schedule:
            now = ledger.now()
            if slot is not None:
                chosen = schedule.choose(parse_time(slot), now=now)
            else:
                chosen = schedule.slot_for(scheduled_time(k8s_job or "", now) or now)
        key = slot_key(chosen) if chosen else checked_name(key, "key")
        try:
            claim = ledger.acquire(key, limits, chosen, schedule)
        except InProgressError as error:
            say(error, err=True)
            raise typer.Exit(_TRY_AGAIN) from None
        if isinstance(claim, Completed):
            say(f"Job {name!r} has already completed {key!r}.", err=True)
        else:
            raise typer.Exit(run_command(ledger, claim, command, limits.timeout))


@app.command()
def serve(
    module: Annotated[str, typer.Argument(metavar="MODULE", help="Such as shop.jobs.")],
    shutdown_timeout: Annotated[
        str, _option("--shutdown-timeout", "DURATION", "How long runs get after SIGTERM.")
    ] = "25s",
    config: ConfigPath = None,
    database_url: DatabaseUrl = None,
    schema: Schema = None,
) -> None:
    """Run a module's jobs on their schedules until stopped. Start any number of replicas."""
    import asyncio
    import logging

    from outbox.jobs import scheduler
    from outbox.jobs.values import seconds
    from outbox.relay.config_file import load_database

    patience = seconds(shutdown_timeout, "--shutdown-timeout")
    jobs = _jobs_in(module)
    if not all(job.database for job in jobs):
        database_url, schema = load_database(config, database_url=database_url, schema=schema)
    # Does nothing if the module has set up logging itself.
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    schedulers = [scheduler.Scheduler(job, database_url, schema) for job in jobs]
    asyncio.run(scheduler.serve(schedulers, patience))


def _jobs_in(module: str) -> list["Job"]:
    from outbox.jobs import Job

    jobs: dict[str, Job] = {}
    for member in vars(import_application(module)).values():
        if type(member) is Job and jobs.setdefault(member.name, member) is not member:
            raise ConfigError(f"{module} has two jobs named {member.name!r}. Rename one.")
    if not jobs:
        raise ConfigError(f"{module} has no jobs. Define or import an @outbox.job function there.")
    return list(jobs.values())


@app.command("list")
@admin_command
def list_jobs(admin: "Admin", as_json: Json = False) -> None:
    """Show each job's last and next run, and whether it is overdue."""
    from outbox.jobs.history import job_reports

    reports = job_reports(admin.connection, admin.schema)
    if as_json:
        print_json(reports)
    elif not reports:
        say("No job has run or been served yet.")
    else:
        rows = [
            (
                job.name,
                job.cron and f"{job.cron} {job.tz}",
                job.last_started_at,
                job.last_state,
                job.next_slot,
                format_duration(job.overdue_seconds) if job.overdue else None,
            )
            for job in reports
        ]
        show(table(["Job", "Schedule", "Last run", "State", "Next run", "Overdue"], rows))


@app.command()
@admin_command
def history(
    admin: "Admin",
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Only this job.")] = None,
    key: Annotated[str | None, _option("--key", "KEY", "Only this key.")] = None,
    state: Annotated[RunState | None, typer.Option("--state", help="Only this state.")] = None,
    limit: Annotated[int, typer.Option("--limit", min=1, max=1_000_000)] = 20,
    as_json: Json = False,
) -> None:
    """Show runs, newest first."""
    from outbox.jobs.history import recent_runs

    only = state.value if state else None
    runs = recent_runs(admin.connection, admin.schema, job=name, key=key, state=only, limit=limit)
    if as_json:
        print_json(runs)
    elif not runs:
        say("No runs match.")
    else:
        columns = ("job", "key", "state", "attempts", "started_at")
        rows = [[*(run[column] for column in columns), _outcome(run)] for run in runs]
        listing = table(["Job", "Key", "State", ">Attempts", "Started", "Outcome"], rows)
        # A slot stays on one line, for pasting in --slot. Longer keys fold, or they would be cut.
        listing.columns[1].no_wrap = all(len(run["key"]) <= _SLOT_WIDTH for run in runs)
        show(listing)


def _outcome(run: dict[str, Any]) -> str | None:
    if run["state"] == "skipped":
        return f"{plural(run['skipped_slots'], 'slot')} from {format_time(run['skipped_from'])}"
    if run["state"] == "running":
        return f"on {run['holder']}, {plural(run['steps'], 'step')} done"
    if run["state"] == "failed":
        return str(run["error"])
    took = format_duration((run["finished_at"] - run["started_at"]).total_seconds())
    return f"took {took}" + ("" if run["result"] is None else f": {run['result']!s:.80}")


@app.command()
@admin_command
def forget(admin: "Admin", name: Name) -> None:
    """Stop reporting a retired job as overdue. Its history stays."""
    from outbox.jobs.history import forget_schedule

    if not forget_schedule(admin.connection, admin.schema, name):
        raise ConfigError(f"There is no job {name!r}. See `outbox jobs list`.")
    say(f"Job {name!r} has no schedule until it is next started.")
