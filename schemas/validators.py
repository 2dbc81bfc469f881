"""Checks a payload's encoded bytes, which are what consumers will read.

Errors name fields and rules but quote no value, since they end up in logs.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import orjson

from outbox.errors import ConfigError, InvalidEventError

__all__ = ["Validator", "validator_for"]

_MOST_PROBLEMS = 5

Problem = tuple[Iterable[object], str]


class Validator(ABC):
    model: type | None = None
    schema: dict[str, Any]

    def validate(self, encoded: bytes, name: str) -> None:
        if problems := list(islice(self._problems(encoded), _MOST_PROBLEMS)):
            found = "; ".join(
                "payload" + "".join(f"[{step!r:.80}]" for step in path) + f": {rule}"
                for path, rule in problems
            )
            raise InvalidEventError(f"The payload does not fit the schema of {name}. {found}.")

    @abstractmethod
    def _problems(self, encoded: bytes) -> Iterator[Problem]: ...


def validator_for(definition: object) -> Validator:
    if isinstance(definition, type):
        return _ModelValidator(definition)
    if isinstance(definition, str | os.PathLike):
        path = Path(definition)
        try:
            definition = orjson.loads(path.read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise ConfigError(f"The JSON Schema in {path} cannot be read: {error}.") from None
    if not isinstance(definition, dict):
        raise ConfigError(
            "A payload schema is a pydantic model, a dataclass, or a JSON Schema object or file."
        )
    return _JsonSchemaValidator(definition)


class _ModelValidator(Validator):
    def __init__(self, model: type) -> None:
        import pydantic

        self.model = model
        self._invalid = pydantic.ValidationError
        try:
            self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(model)
            self.schema = self._adapter.json_schema()
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
            raise ConfigError(f"{model.__name__} cannot be a payload schema: {error}") from None

    def _problems(self, encoded: bytes) -> Iterator[Problem]:
        try:
            # Strict, because the bytes go out as they are: "7" would not become 7.
            self._adapter.validate_json(encoded, strict=True)
        except self._invalid as error:
            return ((each["loc"], each["msg"]) for each in error.errors(include_input=False))
        return iter(())


class _JsonSchemaValidator(Validator):
    def __init__(self, schema: dict[str, Any]) -> None:
        import jsonschema

        from outbox.schemas.compatibility import references, resolve

        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        try:
            kind.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ConfigError(
                f"The JSON Schema is not valid at {error.json_path}: {error.message}."
            ) from None
        # Otherwise a bad reference would fail at `emit`, and a remote one be fetched there.
        for reference in references(schema):
            resolve(schema, reference)
        self.schema = schema
        self._validator = kind(schema, format_checker=kind.FORMAT_CHECKER)

    def _problems(self, encoded: bytes) -> Iterator[Problem]:
        try:
            value = orjson.loads(encoded)
        except orjson.JSONDecodeError:
            yield (), "is not JSON"
            return
        for error in self._validator.iter_errors(value):
            if error.validator in ("required", "dependentRequired", "additionalProperties"):
                yield error.absolute_path, f"{error.message:.200}"
            else:
                yield (
                    error.absolute_path,
                    f"breaks {error.validator}: {error.validator_value!r:.200}",
                )
