"""`outbox replay`."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from outbox.errors import ConfigError, OutboxError
from outbox.relay.cli.options import DryRun, Json, Yes, admin_command
from outbox.relay.cli.output import confirm, console, plural, print_json, safe, say, show, table
from outbox.relay.cli.repair import nothing_matched, show_sample

if TYPE_CHECKING:
    from outbox.relay.admin import Admin, Filter, Replay, ReplayPlan

_NOTHING = "No event can be replayed: none that matches was sent, on a topic that is routed there."


@admin_command
def replay(
    admin: "Admin",
    where: "Filter",
    new_ids: Annotated[
        bool, typer.Option("--new-ids", help="Give them new ids, so consumers handle them again.")
    ] = False,
    rate: Annotated[
        str | None,
        typer.Option("--rate", metavar="RATE", help="At most this many, such as 100/s."),
    ] = None,
    allow_effects: Annotated[
        bool, typer.Option("--allow-effects", help="Also to an API, where an effect can repeat.")
    ] = False,
    wait: Annotated[
        bool | None,
        typer.Option(
            "--wait/--no-wait",
            help="Follow it to its end. Default: at a terminal, if a relay is there to send it.",
        ),
    ] = None,
    list_: Annotated[bool, typer.Option("--list", help="List replays, and start none.")] = False,
    follow: Annotated[
        int | None, typer.Option("--follow", metavar="N", help="Wait for replay N.")
    ] = None,
    cancel: Annotated[
        int | None, typer.Option("--cancel", metavar="N", help="Stop replay N.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Send retained events again.

    Relays do the sending, behind live traffic. Interrupting this command does not stop them, and
    running it again meanwhile joins the same replay.
    """
    starts = bool(where.as_json() or new_ids or rate)
    if starts + list_ + (follow is not None) + (cancel is not None) > 1:
        raise ConfigError("Give --list, --follow or --cancel alone, without a filter or a rate.")
    if list_:
        return _report(admin.replays(), as_json=as_json)
    if follow is not None:
        return _follow(admin, [follow], as_json=as_json)
    if cancel is not None:
        return _cancel(admin, cancel, dry_run=dry_run, yes=yes, as_json=as_json)

    per_second = None if rate is None else _parse_rate(rate)
    if replays := admin.earlier_replays(where, new_ids=new_ids):
        ids = [replay.id for replay in replays]
        numbers = ", ".join(map(str, ids))
        say(f"This was asked for already, as replay {numbers}. No second one is started.", err=True)
        if dry_run:
            return _report(replays, as_json=as_json)
        if per_second is not None:
            replays = admin.pace_replays(ids, per_second)
        wait = _should_wait(admin, [replay.destination for replay in replays], wait)
    else:
        plan = admin.plan_replay(where)
        if not plan.count:
            nothing_matched(where, _NOTHING)
        if not (as_json and (yes or dry_run)):
            _preview(plan, err=as_json)
        if dry_run or not plan.count:
            if as_json:
                print_json({"dry_run": dry_run, "count": plan.count, "replays": [], "plan": plan})
            return None
        if not allow_effects:
            plan.check_effects()
        which = "new ids" if new_ids else "the same ids"
        confirm(f"Replay {plural(plan.count, 'event')} with {which}?", yes=yes)
        wait = _should_wait(admin, [t.destination for t in plan.targets if t.count], wait)
        replays = admin.replay(
            where,
            new_ids=new_ids,
            per_second=per_second,
            allow_effects=allow_effects,
            as_of=plan.as_of,
            will_follow=wait,
        )
    if wait or not any(replay.state == "running" for replay in replays):
        return _follow(admin, [replay.id for replay in replays], as_json=as_json)
    return _report(replays, as_json=as_json)


def _parse_rate(text: str) -> float:
    from outbox.schemas.units import parse_rate

    try:
        return parse_rate(text)
    except ValueError as error:
        raise ConfigError(f"--rate: {error}.") from None


def _preview(plan: "ReplayPlan", *, err: bool) -> None:
    if plan.count:
        show_sample(plan.sample, plan.count, err=err)
    for target in plan.targets:
        if target.count:
            warning = " An effect can repeat there." if target.has_effects else ""
            say(f"To {target.destination}: {plural(target.count, 'event')}.{warning}", err=err)
        if target.unsent:
            left_out = plural(target.unsent, "event")
            say(f"Left out: {left_out} not yet sent to {target.destination}.", err=err)
    if not plan.count:
        say(_NOTHING, err=err)


def _should_wait(admin: "Admin", names: Sequence[str], asked: bool | None) -> bool:
    served = admin.served_destinations()
    for name in names:
        if name not in served:
            say(f"{name} is paused or has no relay. The replay will wait for that.", err=True)
    return served.issuperset(names) and sys.stderr.isatty() if asked is None else asked


def _follow(admin: "Admin", ids: list[int], *, as_json: bool) -> None:
    from rich import progress

    replays = admin.replays(ids)
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console(err=True),
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )
    tasks = {
        r.id: bars.add_task(safe(f"Replay {r.id} to {r.destination}"), total=r.total)
        for r in replays
    }
    try:
        with bars:
            for replays in admin.follow_replays(ids):
                for replay in replays:
                    bars.update(tasks[replay.id], completed=replay.done)
    except KeyboardInterrupt:
        for number in ids:
            say(
                f"Replay {number} goes on. Stop it with `outbox replay --cancel {number}`.",
                err=True,
            )
        raise typer.Exit(130) from None
    _report(replays, as_json=as_json)
    for replay in replays:
        if replay.state == "cancelled":
            raise OutboxError(f"Replay {replay.id} was cancelled.")
        if replay.state == "stuck":
            raise OutboxError(
                f"{replay.failed:,} of replay {replay.id}'s events are dead or in doubt. "
                "Use `outbox retry`, `discard` or `resolve`."
            )


def _cancel(admin: "Admin", number: int, *, dry_run: bool, yes: bool, as_json: bool) -> None:
    [replay] = admin.replays([number])
    if (left := replay.remaining + replay.failed) and not dry_run:
        confirm(f"Cancel replay {number}, with {plural(left, 'event')} to go?", yes=yes)
        admin.cancel_replay(number)
    _report(admin.replays([number]), as_json=as_json)


def _report(replays: Sequence["Replay"], *, as_json: bool) -> None:
    if as_json:
        print_json({"count": sum(replay.total for replay in replays), "replays": replays})
    elif replays:
        headings = [">Replay", "Destination", "State", ">Done", ">Of", ">Failed", "Started"]
        rows = [
            (str(r.id), r.destination, r.state, r.done, r.total, r.failed, r.created_at)
            for r in replays
        ]
        show(table(headings, rows))
    else:
        say("There are no replays.")
