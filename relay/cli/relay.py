"""`outbox relay`."""

import signal
import sys
from typing import Annotated

import typer

from outbox.relay.cli.options import ConfigPath, DatabaseUrl, Schema


def relay(
    config: ConfigPath = None,
    database_url: DatabaseUrl = None,
    schema: Schema = None,
    drain: Annotated[bool, typer.Option("--drain", help="Exit once nothing is due.")] = False,
) -> None:
    """Publish events until stopped."""
    # Until the relay takes over the signal there is nothing to finish.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    from outbox.relay.config import load_config
    from outbox.relay.process import run_relay

    run_relay(load_config(config, database_url=database_url, schema=schema), drain=drain)
