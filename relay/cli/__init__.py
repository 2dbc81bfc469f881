"""The `outbox` command. Command modules import heavy libraries only when they run."""

import sys

import typer

from outbox.errors import ConfigError, OutboxError
from outbox.relay.cli import relay

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _describe() -> None:
    """A transactional outbox for PostgreSQL."""


app.command()(relay.relay)


def main() -> None:
    try:
        app(prog_name="outbox")
    except OutboxError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
