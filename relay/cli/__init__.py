"""The `outbox` command. Command modules import heavy libraries only when they run."""

import typer

from outbox.relay.cli import (
    changes,
    demo,
    destinations,
    doctor,
    init,
    jobs,
    listing,
    migrate,
    prune,
    relay,
    repair,
    replay,
    schemas,
    status,
    story,
)
from outbox.relay.cli.failures import one_line_errors

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _describe() -> None:
    """A transactional outbox for PostgreSQL."""


app.command()(demo.demo)
app.command()(init.init)
app.command()(migrate.migrate)
app.command()(doctor.doctor)
app.command()(relay.relay)
app.command()(status.status)
app.command("list")(listing.list_events)
app.command("show")(story.show_event)
app.command()(replay.replay)
app.command()(repair.retry)
app.command()(repair.discard)
app.command()(repair.resolve)
app.command()(destinations.pause)
app.command()(destinations.resume)
app.command()(destinations.forget)
app.command()(prune.prune)
app.command()(changes.changes)
app.add_typer(jobs.app, name="jobs")
app.add_typer(schemas.app, name="schemas")


def main() -> None:
    with one_line_errors():
        app(prog_name="outbox")
