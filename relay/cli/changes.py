"""`outbox changes`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from outbox.relay.cli.options import Json, admin_command
from outbox.relay.cli.output import print_json, say, show, table
from outbox.relay.cli.times import parse_time

if TYPE_CHECKING:
    from outbox.relay.admin import Admin


@admin_command
def changes(
    admin: "Admin",
    since: Annotated[
        str | None, typer.Option("--since", metavar="TIME", help="Made at or after this.")
    ] = None,
    limit: Annotated[
        int, typer.Option("--limit", min=0, metavar="N", help="At most this many; 0 for all.")
    ] = 50,
    as_json: Json = False,
) -> None:
    """Show who changed what, newest first."""
    found = admin.changes(since=None if since is None else parse_time(since), limit=limit or None)
    if as_json:
        print_json({"changes": found})
    elif found:
        rows = [(c.at, c.actor, c.action, c.count, _spell(c.details)) for c in found]
        show(table(["When", "Who", "Change", ">Count", "Details"], rows))
    else:
        say("No change is recorded.")


def _spell(details: dict[str, Any]) -> str:
    flat = {name: value for name, value in details.items() if name != "filter"}
    return " ".join(
        f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in (details.get("filter", {}) | flat).items()
    )
