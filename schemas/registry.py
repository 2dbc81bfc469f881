"""The payload schemas that an application has registered, by event type and version."""

import os
import re
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import quote

from outbox.errors import ConfigError

if TYPE_CHECKING:
    from outbox.schemas.validators import Validator

__all__ = ["SchemaRegistry", "default_registry", "register_schema"]

Definition: TypeAlias = type[Any] | dict[str, Any] | str | os.PathLike[str]

_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:[!-~]{1,1000}")


class PayloadSchema:
    def __init__(self, type: str, version: int, uri: str, validator: "Validator") -> None:
        self.type = type
        self.version = version
        self.uri = uri
        self.validator = validator


class SchemaRegistry:
    def __init__(self) -> None:
        # Newest version first.
        self.types: dict[str, list[PayloadSchema]] = {}

    def register(
        self, type: str, definition: Definition, *, version: int = 1, uri: str | None = None
    ) -> None:
        """From now on `emit` refuses a payload of this `type` that does not fit `definition`.

        That is a pydantic model, a dataclass, a JSON Schema or the path of one. `uri` travels
        with each event as CloudEvents' `dataschema`.
        """
        from outbox.schemas.validators import validator_for

        if not (isinstance(type, str) and type):
            raise ConfigError("Name the event type first: register_schema('order.placed', Model).")
        if not isinstance(version, int) or version < 1:
            raise ConfigError(f"The version of {type!r} must be a whole number from 1 up.")
        uri = uri or f"urn:outbox:schema:{quote(type, safe='')}:{version}"
        if not _URI.fullmatch(uri):
            raise ConfigError(
                f"The uri of {type!r} must be an absolute URI of at most 1,000 bytes."
            )
        new = PayloadSchema(type, version, uri, validator_for(definition))
        versions = {schema.version: schema for schema in self.types.get(type, ())}
        # The same one again is harmless, as when a module is reloaded.
        if version in versions and versions[version].validator.schema != new.validator.schema:
            raise ConfigError(
                f"Version {version} of {type!r} is already registered with another schema. "
                "Give this one a new version."
            )
        versions[version] = new
        self.types[type] = [versions[number] for number in sorted(versions, reverse=True)]

    def check(self, type: str, payload: object, encoded: bytes | None) -> str:
        """Validates a payload of a registered type, and returns its schema's URI.

        An instance of a registered class is held to that class's version, and anything else to
        the newest.
        """
        versions = self.types[type]
        schema = next((s for s in versions if s.validator.model is payload.__class__), versions[0])
        schema.validator.validate(
            b"null" if encoded is None else encoded, f"{type!r}, version {schema.version}"
        )
        return schema.uri


default_registry = SchemaRegistry()
register_schema = default_registry.register
