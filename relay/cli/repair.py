"""`outbox retry`, `discard` and `resolve`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from outbox.errors import ConfigError, OutboxError
from outbox.relay.cli.options import DryRun, Json, Yes, admin_command
from outbox.relay.cli.output import confirm, plural, print_json, say, show, table

if TYPE_CHECKING:
    from outbox.relay.admin import Admin, Filter, RepairPlan, Sample


@admin_command
def retry(
    admin: "Admin",
    where: "Filter",
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Give dead deliveries a fresh set of attempts.

    With --state retrying, end their wait for the next attempt instead.
    """
    plan = admin.plan_repair("retry", where)
    words = ("Retry {}?", "Queued {} for another try.")
    _carry_out(plan, admin.retry, where, words, dry_run=dry_run, yes=yes, as_json=as_json)


@admin_command
def discard(
    admin: "Admin",
    where: "Filter",
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Give up on dead deliveries, and release their keys.

    Unrouted events are included when --id or --topic names them. --state also takes unrouted,
    retrying, waiting, scheduled and in_doubt.
    """
    plan = admin.plan_repair("discard", where)
    words = ("Discard {}?", "Discarded {}.")
    _carry_out(plan, admin.discard, where, words, dry_run=dry_run, yes=yes, as_json=as_json)


@admin_command
def resolve(
    admin: "Admin",
    where: "Filter",
    happened: Annotated[
        bool, typer.Option("--happened", help="The call had its effect: mark it sent.")
    ] = False,
    send_again: Annotated[
        bool, typer.Option("--send-again", help="It had no effect: make the call again.")
    ] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Say what became of calls that are in doubt, and release their keys."""
    if happened == send_again:
        raise ConfigError(
            "Look the call up at the provider, then pass either --happened or --send-again."
        )
    plan = admin.plan_repair("resolve", where)
    words = (
        ("Mark {} as sent?", "Marked {} as sent.")
        if happened
        else ("Send {} again? A call that had its effect will have it twice.", "Queued {} again.")
    )
    change = partial(admin.resolve, happened=happened)
    _carry_out(plan, change, where, words, dry_run=dry_run, yes=yes, as_json=as_json)


def show_sample(sample: Sequence["Sample"], count: int, *, err: bool) -> None:
    rows = [(event.id, event.topic, event.key, event.destination) for event in sample]
    listing = table(["ID", "Topic", "Key", "Destination"], rows)
    listing.columns[0].no_wrap = True
    show(listing, err=err)
    if count > len(sample):
        say(f"and {count - len(sample):,} more", err=err)


def nothing_matched(where: "Filter", message: str) -> None:
    """An empty filter is no failure, but an event that was asked for by its id is."""
    if where.ids:
        raise OutboxError(f"{message} `outbox show {where.ids[0]}` tells its state.")


def _carry_out(
    plan: "RepairPlan",
    change: Callable[..., int],
    where: "Filter",
    words: tuple[str, str],
    *,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    question, done = words
    count = plan.count
    if not count:
        nothing_matched(where, message := "Nothing that this command takes matches.")
    elif not (as_json and (yes or dry_run)):
        show_sample(plan.sample, count, err=as_json)
    states = ", ".join(f"{n:,} {state.replace('_', ' ')}" for state, n in plan.by_state.items())
    if count and dry_run:
        message = f"Would change {_deliveries(count)} ({states})."
    elif count:
        confirm(question.format(f"{_deliveries(count)} ({states})"), yes=yes)
        count = change(where, as_of=plan.as_of)
        message = done.format(_deliveries(count))
    if as_json:
        print_json({"dry_run": dry_run, "count": count, "sample": plan.sample})
    else:
        say(message)


def _deliveries(count: int) -> str:
    return plural(count, "delivery", "deliveries")
