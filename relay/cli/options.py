"""Options that many commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigPath = Annotated[
    Path | None,
    typer.Option("--config", envvar="OUTBOX_CONFIG", help="Default: outbox.toml, if it is here."),
]
DatabaseUrl = Annotated[
    str | None, typer.Option("--database-url", envvar="OUTBOX_DATABASE_URL", metavar="URL")
]
Schema = Annotated[
    str | None, typer.Option("--schema", envvar="OUTBOX_SCHEMA", help="Default: outbox.")
]
