"""Options that many commands share."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from outbox.relay.cli.output import STATE_STYLES
from outbox.relay.cli.times import parse_time

if TYPE_CHECKING:
    from outbox.relay.admin import Admin, Filter, State

__all__ = ["ConfigPath", "DatabaseUrl", "DryRun", "Json", "Schema", "Yes", "admin_command"]

ConfigPath = Annotated[
    Path | None,
    typer.Option("--config", envvar="OUTBOX_CONFIG", help="Default: outbox.toml, if it is here."),
]
DatabaseUrl = Annotated[
    str | None,
    typer.Option(
        "--database-url", envvar="OUTBOX_DATABASE_URL", metavar="URL", help="Overrides the file's."
    ),
]
Schema = Annotated[
    str | None,
    typer.Option("--schema", envvar="OUTBOX_SCHEMA", metavar="NAME", help="Default: outbox."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would change, and stop.")]

_Many = list[str] | None


def _states() -> list[str]:
    return list(STATE_STYLES)


def _filter(
    destination: Annotated[
        _Many, typer.Option("--destination", metavar="NAME", help="Only this destination.")
    ] = None,
    topic: Annotated[
        _Many, typer.Option("--topic", metavar="TOPIC", help="Only this topic; * is a wildcard.")
    ] = None,
    key: Annotated[_Many, typer.Option("--key", metavar="KEY", help="Only this key.")] = None,
    type_: Annotated[
        _Many, typer.Option("--type", metavar="TYPE", help="Only this type; * is a wildcard.")
    ] = None,
    id_: Annotated[_Many, typer.Option("--id", metavar="ID", help="Only this event.")] = None,
    state: Annotated[
        _Many,
        typer.Option(
            "--state",
            metavar="STATE",
            autocompletion=_states,
            help="pending, retrying, waiting, scheduled, dead, in_doubt, sent, discarded or "
            "unrouted. Repeat this or any option above to match several.",
        ),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            "--since", metavar="TIME", help="Written at or after: 2h, yesterday, 2027-01-02, ISO."
        ),
    ] = None,
    until: Annotated[
        str | None, typer.Option("--until", metavar="TIME", help="Written before.")
    ] = None,
) -> "Filter":
    from outbox.relay.admin.filters import Filter, parse_id

    return Filter(
        destinations=destination or (),
        topics=topic or (),
        keys=key or (),
        types=type_ or (),
        ids=[parse_id(text) for text in id_ or ()],
        states=[
            cast("State", name.strip().lower().replace("-", "_"))
            for names in state or ()
            for name in names.split(",")
        ],
        since=None if since is None else parse_time(since),
        until=None if until is None else parse_time(until),
    )


def _database(
    config: ConfigPath = None, database_url: DatabaseUrl = None, schema: Schema = None
) -> "AbstractContextManager[Admin]":
    from outbox.relay.admin import Admin

    return Admin.connect(database_url, schema=schema, config=config)


def admin_command(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the shared options in place of its parameters `admin` and `where`.

    `admin` becomes a connected `Admin`, and `where` a `Filter`. A command that also has a
    parameter `config` gets that option's value.
    """
    own = dict(inspect.signature(command).parameters)
    filters = inspect.signature(_filter).parameters if "where" in own else {}
    database = inspect.signature(_database).parameters
    options = {**filters, **own, **database}
    options.pop("where", None)
    del options["admin"]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        if filters:
            given["where"] = _filter(**{name: given[name] for name in filters})
        with _database(**{name: given[name] for name in database}) as given["admin"]:
            command(**{name: given[name] for name in own})

    keywords = [option.replace(kind=option.KEYWORD_ONLY) for option in options.values()]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {option.name: option.annotation for option in keywords}
    return run
