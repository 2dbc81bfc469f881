"""An API destination's settings, laid over its provider's preset."""

import tomllib
from importlib.resources import files
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from outbox.adapters.api.answers import AnswerRule
from outbox.adapters.api.bodies import Encoding
from outbox.adapters.api.target import Target
from outbox.adapters.http.settings import HttpSettings
from outbox.adapters.settings import Duration, Section
from outbox.schemas.event import is_header_name

__all__ = ["PRESETS", "ApiSettings", "Idempotency"]

PRESETS = tomllib.loads(files("outbox.adapters.api").joinpath("presets.toml").read_text())

FieldPath = Annotated[str, Field(pattern=r"^[^.]+(\.[^.]+)*$")]
"""A field of a body, with dots between the names of nested ones."""


class Idempotency(Section):
    header: str | None = None
    field: FieldPath | None = None
    quoted: bool = False
    window: Duration
    """How long the provider remembers a key."""

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        if (self.header is None) == (self.field is None):
            raise ValueError("say where the key goes: give either header or field")
        if self.header is not None and not is_header_name(self.header):
            raise ValueError('header must be the name of a header, such as "Idempotency-Key"')
        return self


class ApiSettings(HttpSettings):
    provider: str
    method: str = "POST"
    encoding: Encoding = "json"
    idempotency: Idempotency | None = None
    error_fields: list[FieldPath] = Field(default=[])
    answers: list[AnswerRule] = Field(default=[])
    event_id_field: FieldPath | None = None
    """Where to put the event's id in the body, to find the call at the provider later."""
    reconcile: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _lay_over_preset(cls, table: Any) -> Any:
        if not isinstance(table, dict) or not isinstance(table.get("provider"), str):
            return table
        preset = PRESETS.get(table["provider"], {})
        merged = preset | table
        if isinstance(own := table.get("idempotency"), dict):
            if table["provider"] == "none":
                raise ValueError(
                    'provider "none" means that the API has no idempotency keys: '
                    'remove idempotency, or use provider = "custom"'
                )
            inherited = preset.get("idempotency", {})
            if own.keys() & {"header", "field"}:
                inherited = {"window": inherited["window"]} if inherited else {}
            merged["idempotency"] = inherited | own
        if isinstance(own := table.get("answers"), list):
            merged["answers"] = own + preset.get("answers", [])
        return merged

    @field_validator("provider")
    @classmethod
    def _check_provider(cls, name: str) -> str:
        if name not in PRESETS:
            raise ValueError(
                f"there is no preset {name!r}: use one of {', '.join(sorted(PRESETS))}"
            )
        return name

    @field_validator("reconcile")
    @classmethod
    def _check_function_name(cls, name: str | None) -> str | None:
        if name is not None and ":" not in name:
            raise ValueError('name the function as "package.module:function"')
        return name

    @model_validator(mode="after")
    def _check_request(self) -> Self:
        Target(self.method, self.url.get_secret_value())
        if self.provider != "none" and not self.idempotency:
            raise ValueError(
                'describe the provider\'s keys, as in idempotency = { header = "Idempotency-Key", '
                'window = "24h" }, or use provider = "none"'
            )
        if self.idempotency and (name := self.idempotency.header) and self.sets_header(name):
            raise ValueError(
                f"the relay sets {name} itself, for each event: remove it from headers"
            )
        if not self.error_fields and any(rule.code for rule in self.answers):
            raise ValueError("a code in answers needs error_fields, to say where codes are found")
        return self
