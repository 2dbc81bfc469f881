"""`outbox demo`."""

from typing import Annotated

import typer


def demo(
    kafka: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Use this broker, on which a topic is created and deleted, not the embedded one.",
        ),
    ] = None,
) -> None:
    """Run the whole path on throwaway servers, with a crash in the middle."""
    from outbox.relay.demo.story import run_demo

    if not run_demo(kafka):
        raise typer.Exit(1)
