"""`outbox doctor`."""

from typing import Annotated

import typer

from outbox.relay.cli.options import ConfigPath, DatabaseUrl, Json, Schema
from outbox.relay.cli.output import cell, plural, print_json, say, show, table
from outbox.relay.cli.times import parse_seconds

_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red"}


def doctor(
    long_open: Annotated[
        str,
        typer.Option("--long-open", metavar="DURATION", help="Report writers open for longer."),
    ] = "1m",
    as_json: Json = False,
    config: ConfigPath = None,
    database_url: DatabaseUrl = None,
    schema: Schema = None,
) -> None:
    """Check the configuration, database and destinations."""
    from outbox.relay.admin.doctor import diagnose

    seconds = parse_seconds(long_open, "--long-open")
    checks = list(diagnose(config, database_url=database_url, schema=schema, long_open=seconds))
    errors = [check.subject for check in checks if check.result == "error"]
    if as_json:
        print_json({"ok": not errors, "checks": checks})
    else:
        rows = []
        for check in checks:
            text = cell(check.finding)
            if check.remedy:
                text.append("\n").append(cell(check.remedy, "bold"))
            rows.append((cell(check.result, _STYLES[check.result]), check.subject, text))
        show(table(["", "", ""], rows))
        warnings = sum(check.result == "warning" for check in checks)
        say()
        say(f"{plural(len(errors), 'error')}, {plural(warnings, 'warning')}.")
    if errors:
        raise typer.Exit(2 if "configuration" in errors else 1)
