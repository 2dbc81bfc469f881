"""`outbox pause`, `resume` and `forget`."""

from typing import TYPE_CHECKING, Annotated

import typer

from outbox.relay.cli.options import DryRun, Json, Yes, admin_command
from outbox.relay.cli.output import confirm, plural, print_json, say

if TYPE_CHECKING:
    from outbox.relay.admin import Admin

Name = Annotated[str, typer.Argument(metavar="NAME", help="The destination.")]


@admin_command
def pause(
    admin: "Admin",
    name: Name,
    reason: Annotated[
        str | None, typer.Option("--reason", metavar="TEXT", help="Shown by `outbox status`.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Stop sending to a destination. Its events are kept until it is resumed."""
    if admin.destination(name).paused_at:
        changed, message = False, f"{name} is paused already."
    elif dry_run:
        changed, message = True, f"Would pause {name}."
    else:
        confirm(f"Pause {name}?", yes=yes)
        changed = admin.pause(name, reason=reason)
        message = f"Paused {name}. Sends that have begun will finish."
    _report(message, int(changed), dry_run=dry_run, as_json=as_json)


@admin_command
def resume(
    admin: "Admin", name: Name, dry_run: DryRun = False, yes: Yes = False, as_json: Json = False
) -> None:
    """Send to a paused destination again."""
    destination = admin.destination(name)
    why = f" (paused: {destination.paused_reason})" if destination.paused_reason else ""
    if not destination.paused_at:
        changed, message = False, f"{name} is not paused."
    elif dry_run:
        changed, message = True, f"Would resume {name}{why}."
    else:
        confirm(f"Resume {name}{why}?", yes=yes)
        changed, message = admin.resume(name), f"Resumed {name}."
    _report(message, int(changed), dry_run=dry_run, as_json=as_json)


@admin_command
def forget(
    admin: "Admin",
    name: Name,
    topic: Annotated[
        str | None,
        typer.Option("--topic", metavar="TOPIC", help="Only this entry of its `topics`."),
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Drop a destination, or one of its topics, from the recorded routes.

    Remove it from the configuration too, or the next relay to start records it again.
    """
    what = name if topic is None else f"{topic} for {name}"
    unsent = admin.plan_forget(name, topic=topic)
    cost = f"{plural(unsent, 'unsent event')} will never be sent there"
    if dry_run:
        message = f"Would forget {what}: {cost}."
    else:
        confirm(f"Forget {what}? {cost}.", yes=yes)
        unsent = admin.forget(name, topic=topic)
        message = f"Forgot {what}, and {plural(unsent, 'unsent event')} with it."
    _report(message, unsent, dry_run=dry_run, as_json=as_json)


def _report(message: str, count: int, *, dry_run: bool, as_json: bool) -> None:
    if as_json:
        print_json({"dry_run": dry_run, "count": count})
    else:
        say(message)
