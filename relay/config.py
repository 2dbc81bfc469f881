"""The relay's configuration."""

import os
import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, SecretStr, field_validator

from outbox.adapters.registry import adapter_class
from outbox.adapters.settings import DestinationSettings, Duration, Section
from outbox.database import DEFAULT_SCHEMA

__all__ = ["Config", "load_config"]


class Config(Section):
    database_url: SecretStr
    schema_name: str = Field(default=DEFAULT_SCHEMA, alias="schema")
    source: str = "/outbox"
    retention: Duration = 7 * 86_400.0
    lease: Duration = 7.0
    """How long a silent relay keeps its lanes."""
    database_timeout: Duration = 30.0
    shutdown_timeout: Duration = 25.0
    listen: str | None = None
    """`host:port` for health and metrics."""
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    destinations: dict[str, DestinationSettings] = {}

    @field_validator("destinations", mode="before")
    @classmethod
    def _use_each_adapters_settings(cls, tables: dict[str, Any]) -> dict[str, Any]:
        return {
            name: adapter_class(table["type"]).Settings.model_validate(table)
            for name, table in tables.items()
        }


def load_config(
    path: Path | None = None, *, database_url: str | None = None, schema: str | None = None
) -> Config:
    text = os.path.expandvars((path or Path("outbox.toml")).read_text())
    given = {"database_url": database_url, "schema": schema}
    return Config.model_validate(tomllib.loads(text) | {k: v for k, v in given.items() if v})
