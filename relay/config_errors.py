"""Words for pydantic's findings about outbox.toml. No value from the environment is repeated."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from outbox.adapters.registry import adapter_class
from outbox.relay.config_file import Location, spell, suggest

__all__ = ["describe"]

_MOST_SHOWN = 8
_ADVICE = {
    "missing": "this key is required, so add it",
    "list_type": 'write a list, such as ["a", "b"]',
    "tuple_type": 'write a list, such as ["a", "b"]',
    "dict_type": "write a table, as [its.name] or { key = value }",
    "model_type": "write a table, as [its.name] or { key = value }",
    "string_type": "write text, in quotes",
}


def describe(
    error: ValidationError,
    root: type[BaseModel],
    settings: Mapping[str, Any],
    variables: Mapping[str, str],
) -> str:
    problems: dict[Location, str] = {}
    meant: set[Location] = set()
    for found in error.errors(include_url=False):
        location = tuple(part for part in found["loc"] if part != "[key]")
        if found["type"] != "extra_forbidden":
            problems.setdefault(location, _conceal(_advice(found), variables))
            continue
        table, key = location[:-1], str(location[-1])
        known = _known_keys(root, settings, table)
        meant.update((*table, near) for near in get_close_matches(key.lower(), known, n=1))
        if table and key in _keys(root):
            problems[location] = "unknown key here. Move it above the first [table]"
        else:
            problems[location] = f"unknown key. {suggest(key, known)}"

    sentences = [
        f"{spell(location)}: {text}".removeprefix(": ") + ("" if text[-1:] in ".?" else ".")
        for location, text in problems.items()
        # A misspelt key is one mistake, not an unknown key and a missing one.
        if not (location in meant and text == _ADVICE["missing"])
    ]
    more = len(sentences) - _MOST_SHOWN
    return " ".join(sentences[:_MOST_SHOWN]) + (f" And {more} more." if more > 0 else "")


def _advice(found: ErrorDetails) -> str:
    message = found["msg"].removeprefix("Value error, ").replace("Input should", "it should", 1)
    return _ADVICE.get(found["type"], message)


def _conceal(text: str, variables: Mapping[str, str]) -> str:
    for name, value in sorted(variables.items(), key=lambda item: -len(item[1])):
        text = text.replace(repr(value.strip()), f"${{{name}}}")
        if len(value) >= 8:  # A shorter one could be a word of the message.
            text = text.replace(repr(value)[1:-1], f"${{{name}}}").replace(value, f"${{{name}}}")
    return text


def _known_keys(root: type[BaseModel], settings: Mapping[str, Any], table: Location) -> list[str]:
    models = [root]
    if len(table) >= 2 and table[0] == "destinations":
        models = [adapter_class(settings["destinations"][table[1]]["type"]).Settings]
        table = table[2:]
    for part in table:
        # A part that is no field is a list's index, a dict's key or a union's member.
        fields = [_keys(model)[part] for model in models if part in _keys(model)]
        models = [model for annotation in fields for model in _models_in(annotation)] or models
    return [key for model in models for key in _keys(model)]


def _keys(model: type[BaseModel]) -> dict[Any, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
