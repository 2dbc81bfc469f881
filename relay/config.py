"""The relay's configuration."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from uuid import UUID

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)

from outbox.adapters.protocol import Adapter, Destination
from outbox.adapters.registry import adapter_class
from outbox.adapters.settings import DestinationSettings, Duration, Section
from outbox.database import DEFAULT_SCHEMA, connection_options, quote_schema
from outbox.errors import ConfigError
from outbox.relay.config_errors import describe
from outbox.relay.config_file import config_path, read_settings

__all__ = ["Config", "load_config"]


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,62}", name):
        raise ValueError("name a destination with up to 63 letters, digits, '_', '.' and '-'")
    return name


def _use_the_adapters_settings(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    if not isinstance(table.get("type"), str):
        raise ValueError('give it a type: "kafka", "webhook", "api" or "package.module:Class"')
    try:
        return adapter_class(table["type"]).Settings.model_validate(table)
    except ConfigError as error:
        raise ValueError(str(error)) from error


_Name = Annotated[str, AfterValidator(_check_name)]
_Destination = Annotated[DestinationSettings, BeforeValidator(_use_the_adapters_settings)]


class Config(Section):
    database_url: SecretStr
    schema_name: str = Field(default=DEFAULT_SCHEMA, alias="schema")
    source: str = "/outbox"
    retention: Duration = 7 * 86_400.0
    inbox_retention: Duration | None = None
    """By default 30 days, or twice `retention` if that is longer."""
    job_retention: Duration = 30 * 86_400.0
    lease: Duration = 7.0
    """How long a silent relay keeps its lanes."""
    database_timeout: Duration = 30.0
    shutdown_timeout: Duration = 25.0
    listen: str | None = None
    """`host:port` for health and metrics."""
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    destinations: dict[_Name, _Destination] = Field(default_factory=dict)

    @field_validator("database_url")
    @classmethod
    def _check_url(cls, url: SecretStr) -> SecretStr:
        connection_options(url.get_secret_value())
        return url

    @field_validator("schema_name")
    @classmethod
    def _check_schema(cls, schema: str) -> str:
        quote_schema(schema)
        return schema

    @field_validator("source")
    @classmethod
    def _check_source(cls, source: str) -> str:
        if not re.fullmatch(r"[!-~]{1,1024}", source):
            raise ValueError('write a URI or a path in ASCII without spaces, such as "/shop"')
        return source

    @field_validator("lease")
    @classmethod
    def _check_lease(cls, lease: float) -> float:
        if not 0.5 <= lease <= 3_600:
            raise ValueError(
                'choose between "500ms" and "1h": a relay must renew it in time, and a dead '
                "relay's events wait this long"
            )
        return lease

    @field_validator("listen")
    @classmethod
    def _check_listen(cls, listen: str | None) -> str | None:
        address = re.fullmatch(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})", listen or "")
        if listen is not None and not (address and int(address[1]) < 65_536):
            raise ValueError('write a host and a port, such as "0.0.0.0:9464" or "[::]:9464"')
        return listen

    @model_validator(mode="after")
    def _check_renames(self) -> Self:
        heirs: dict[str, str] = {}
        for name, destination in self.destinations.items():
            if (former := destination.renamed_from) is None:
                continue
            if former in self.destinations:
                raise ValueError(
                    f"{name} is renamed_from {former}, which is still configured. "
                    f"Remove either renamed_from or [destinations.{former}]"
                )
            if heirs.setdefault(former, name) != name:
                raise ValueError(
                    f"{heirs[former]} and {name} are both renamed_from {former}. "
                    "Keep it on the one that carries on"
                )
        return self

    def adapter(self, name: str, identity: UUID) -> Adapter[Any]:
        """The adapter for a destination, not yet open."""
        settings = self.destinations[name]
        return adapter_class(settings.type)(settings, Destination(name, identity, self.source))


def load_config(
    path: Path | str | None = None,
    *,
    database_url: str | None = None,
    schema: str | None = None,
    destinations: bool = True,
) -> Config:
    """Reads `path`, OUTBOX_CONFIG or outbox.toml. Raises ConfigError, which names every mistake.

    With `destinations=False` they are left out, so neither their secrets nor a file is needed.
    """
    file = config_path(path)
    if destinations and file is None:
        raise ConfigError(
            "There is no outbox.toml here. Write one with `outbox init`, "
            "or name one with --config or OUTBOX_CONFIG."
        )
    without = () if destinations else ("destinations",)
    settings, variables = read_settings(file, database_url, schema, without=without)
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise ConfigError(f"{file}: {describe(error, Config, settings, variables)}") from None
