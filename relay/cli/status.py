"""`outbox status`."""

from typing import TYPE_CHECKING, Annotated

import typer

from outbox.relay.cli.options import Json, admin_command
from outbox.relay.cli.output import print_json, show
from outbox.relay.cli.times import parse_seconds

if TYPE_CHECKING:
    from outbox.relay.admin import Admin


@admin_command
def status(
    admin: "Admin",
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Keep refreshing, with graphs, until Ctrl-C.")
    ] = False,
    interval: Annotated[
        str, typer.Option("--interval", metavar="DURATION", help="Between refreshes.")
    ] = "2s",
    as_json: Json = False,
) -> None:
    """Show each destination's backlog and health."""
    from outbox.relay.cli import status_view

    if watch:
        from outbox.relay.cli.watch import keep_watching

        seconds = min(max(parse_seconds(interval, "--interval"), 0.1), 86_400)
        keep_watching(admin, seconds, as_json=as_json)
    elif as_json:
        print_json(admin.status())
    else:
        show(status_view.render(admin.status()))
