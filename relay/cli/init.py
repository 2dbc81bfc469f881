"""`outbox init`."""

from pathlib import Path

from outbox.errors import OutboxError
from outbox.relay.cli.options import ConfigPath
from outbox.relay.cli.output import say


def init(config: ConfigPath = None) -> None:
    """Write a starter outbox.toml."""
    from outbox.relay.config_file import DEFAULT_PATH

    path = config or DEFAULT_PATH
    starter = Path(__file__).with_name("starter.toml").read_bytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write(starter)
    except FileExistsError:
        raise OutboxError(
            f"{path} exists and was left alone. Edit it, or name a new file with --config."
        ) from None
    say(f"Wrote {path}. Set DATABASE_URL and edit the destinations, then run:")
    for command in ("migrate", "doctor", "relay"):
        say(f"  outbox {command}" + (f" --config {config}" if config else ""))
