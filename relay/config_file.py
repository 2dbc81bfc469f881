"""Reads outbox.toml. The admin commands need no more than this, so it loads no heavy library."""

import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from outbox.database import DEFAULT_SCHEMA, quote_schema
from outbox.errors import ConfigError

__all__ = ["DEFAULT_PATH", "config_path", "load_database", "read_settings", "spell", "suggest"]

DEFAULT_PATH = Path("outbox.toml")
MAX_BYTES = 1_000_000
NO_DATABASE = (
    "No database is named. Set OUTBOX_DATABASE_URL, pass --database-url, or put database_url in "
    "outbox.toml, which `outbox init` writes."
)

_REFERENCE = re.compile(
    r"\$(?:(?P<escape>\$\{)|\{(?:(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^{}]*))?\})?)", re.ASCII
)

Location = Sequence[str | int]


def config_path(path: Path | str | None = None) -> Path | None:
    """The file that was asked for, or else outbox.toml if it is here."""
    if chosen := path or os.environ.get("OUTBOX_CONFIG"):
        return Path(chosen)
    return DEFAULT_PATH if DEFAULT_PATH.exists() else None


def load_database(
    path: Path | str | None = None, *, database_url: str | None = None, schema: str | None = None
) -> tuple[str, str]:
    """The database's URL and the schema. The rest of the file may refer to unset variables."""
    settings, _ = read_settings(path, database_url, schema, only=("database_url", "schema"))
    url, name = settings["database_url"], settings.get("schema", DEFAULT_SCHEMA)
    if not (isinstance(url, str) and isinstance(name, str)):
        raise ConfigError(f"{config_path(path)}: put database_url and schema in quotes.")
    quote_schema(name)
    return url, name


def read_settings(
    path: Path | str | None,
    database_url: str | None,
    schema: str | None,
    *,
    only: Sequence[str] = (),
    without: Sequence[str] = (),
) -> tuple[dict[str, Any], dict[str, str]]:
    """The file's settings under the environment's and the arguments', and the variables used."""
    overrides = {
        "database_url": database_url or os.environ.get("OUTBOX_DATABASE_URL"),
        "schema": schema or os.environ.get("OUTBOX_SCHEMA"),
    }
    given = {key: value for key, value in overrides.items() if value}
    file = config_path(path)
    written = _parse(file) if file and not (only and given.keys() >= set(only)) else {}
    for key in overrides.keys() - written.keys() - given.keys():
        # A misspelt `schema` would otherwise send an admin command to the wrong tables.
        for near in get_close_matches(key, written, n=1, cutoff=0.8):
            raise ConfigError(f"{file}: {spell([near])}: unknown key. Did you mean {key}?")
    wanted = {
        key: value
        for key, value in written.items()
        if key in (only or written) and key not in (*given, *without)
    }
    problems: list[str] = []
    used: dict[str, str] = {}
    settings = _expand(wanted, (), problems, used) | given
    if problems:
        raise ConfigError(f"{file}: {' '.join(problems)}")
    if not settings.get("database_url"):
        raise ConfigError(NO_DATABASE)
    return settings, used


def spell(location: Location) -> str:
    """A setting's place in the file, such as `destinations.crm.secrets[0]`."""

    def parts() -> Iterator[str]:
        for part in location:
            if isinstance(part, int):
                yield f"[{part}]"
            else:
                yield f".{part}" if re.fullmatch(r"[\w-]+", part, re.ASCII) else f".{part!a}"

    return "".join(parts()).removeprefix(".")


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the known words, or else all of them."""
    choices = {choice.lower(): choice for choice in sorted(known)}
    if nearest := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {choices[nearest[0]]}?"
    return f"Use one of {', '.join(choices.values())}." if choices else "There are none yet."


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{path} is over 1 MB. Check that it is the configuration file.")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be read: {error.strerror}. Check --config and OUTBOX_CONFIG, "
            "or write a new file with `outbox init`."
        ) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path} is not UTF-8 (at line {line}). Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(
            f"{path} is not valid TOML: {error}. Write each key once, with plain spaces, text in "
            """straight quotes (also "${NAME}" and "15s"), and backslashes in 'single quotes'."""
        ) from None


def _expand(value: Any, location: Location, problems: list[str], used: dict[str, str]) -> Any:
    """Fills in variables after parsing, so that no character of a secret can act as TOML."""
    if isinstance(value, dict):
        return {key: _expand(item, (*location, key), problems, used) for key, item in value.items()}
    if isinstance(value, list):
        return [
            _expand(item, (*location, index), problems, used) for index, item in enumerate(value)
        ]

    def fill(reference: re.Match[str]) -> str:
        name, default = reference["name"], reference["default"]
        if reference["escape"]:
            return "${"
        if name is None:
            problem = "write a variable as ${NAME} or ${NAME:-default}, and a literal ${ as $${"
        elif found := os.environ.get(name):
            used[name] = found
            return found
        elif default is not None:
            return default
        else:
            problem = f"set the environment variable {name}, which is " + (
                "empty" if name in os.environ else "not set"
            )
        problems.append(f"{spell(location)}: {problem}.")
        return ""

    return _REFERENCE.sub(fill, value) if isinstance(value, str) else value
