"""`outbox schemas`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outbox.errors import ConfigError, OutboxError
from outbox.relay.cli.modules import import_application
from outbox.relay.cli.options import Json
from outbox.relay.cli.output import plural, print_json, say

if TYPE_CHECKING:
    from outbox.schemas.snapshot import Differences, Snapshot

app = typer.Typer(no_args_is_help=True, help="Guard payload schemas against breaking changes.")

DEFAULT_FILE = Path("outbox-schemas.json")
Modules = Annotated[
    list[str] | None,
    typer.Argument(metavar="[MODULE]...", help="What registers them. Default: as in the file."),
]
File = Annotated[Path, typer.Option("--file", help="The committed schemas.")]


@app.command()
def check(
    modules: Modules = None,
    file: File = DEFAULT_FILE,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also fail if the file is merely out of date.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Fail if the code's schemas would break consumers of the committed ones."""
    from outbox.schemas.snapshot import Snapshot

    committed = Snapshot.read(file)
    current = _registered(modules or committed.modules)
    differences = current.compared_with(committed)
    if as_json:
        print_json(differences)
    else:
        _list(differences)
    _refuse_breaking(differences)
    if differences.compatible and strict:
        raise OutboxError(f"{file} is out of date. Run `outbox schemas export`.")
    if not as_json:
        advice = " Record these with `outbox schemas export`." if differences.compatible else ""
        say(f"No breaking change in {plural(len(current.types), 'event type')}.{advice}")


@app.command()
def export(
    modules: Modules = None,
    file: File = DEFAULT_FILE,
    force: Annotated[bool, typer.Option("--force", help="Accept breaking changes.")] = False,
) -> None:
    """Write the code's schemas to the file that `check` compares with."""
    from outbox.schemas.snapshot import Snapshot

    committed = Snapshot.read(file) if file.exists() else Snapshot([], {})
    current = _registered(modules or committed.modules)
    differences = current.compared_with(committed)
    _list(differences)
    if not force:
        _refuse_breaking(differences)
    current.write(file)
    say(f"Wrote {plural(len(current.types), 'event type')} to {file}.")


def _registered(modules: list[str]) -> "Snapshot":
    from outbox.schemas.registry import default_registry
    from outbox.schemas.snapshot import Snapshot

    for module in modules:
        import_application(module)
    if not default_registry.types:
        raise ConfigError("No schema is registered. Name a module that calls register_schema.")
    return Snapshot.of(default_registry, modules)


def _list(differences: "Differences") -> None:
    for change in differences.compatible:
        say(f"ok        {change}")
    for change in differences.breaking:
        say(f"BREAKING  {change}")


def _refuse_breaking(differences: "Differences") -> None:
    if differences.breaking:
        raise OutboxError(
            f"{plural(len(differences.breaking), 'change')} would break consumers. Register the "
            "new shape as a new version, or accept it with `outbox schemas export --force`."
        )
