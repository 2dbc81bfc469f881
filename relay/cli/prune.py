"""`outbox prune`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from outbox.relay.cli.options import ConfigPath, DatabaseUrl, DryRun, Json, Yes, admin_command
from outbox.relay.cli.output import confirm, plural, print_json, say
from outbox.relay.cli.times import format_duration, parse_seconds

if TYPE_CHECKING:
    from outbox.relay.admin import Admin, Pruned


@admin_command
def prune(
    admin: "Admin",
    older_than: Annotated[
        str | None,
        typer.Option("--older-than", metavar="AGE", help="In place of `retention`, such as 3d."),
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
    config: ConfigPath = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Delete what is past retention now, as relays do all the time.

    An event is deleted only when every destination has finished with it.
    """
    from outbox.relay.config import load_config

    seconds = None if older_than is None else parse_seconds(older_than, "--older-than")
    settings = load_config(config, database_url=database_url, destinations=False)
    periods = admin.retention(settings, older_than=seconds)
    age = format_duration(periods.events)
    if not (yes or dry_run):
        expired = admin.prune(periods, dry_run=True)
        if expired.events or expired.inbox_marks or expired.job_runs:
            confirm(f"Delete {_describe(expired, age)}?", yes=False)
    pruned = admin.prune(periods, dry_run=dry_run)
    if as_json:
        print_json({"dry_run": dry_run, **asdict(pruned)})
        return
    say(f"{'Would delete' if dry_run else 'Deleted'} {_describe(pruned, age)}.")
    if pruned.kept:
        say(f"Kept {plural(pruned.kept, 'older event')}: unsent, unrouted or lately finished.")


def _describe(pruned: "Pruned", age: str) -> str:
    return (
        f"{plural(pruned.events, 'event')} older than {age}, "
        f"{plural(pruned.inbox_marks, 'inbox mark')} and {plural(pruned.job_runs, 'job run')}"
    )
