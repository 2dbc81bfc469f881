"""Finds the changes between two JSON Schemas that could break a consumer of the older one.

A change is safe if every payload of the new schema also fits the old, apart from new fields.
Whatever cannot be shown to be safe counts as breaking.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

from outbox.errors import ConfigError

__all__ = ["breaking_changes", "references", "resolve"]

Schema = dict[str, Any]

_MOST_CHANGES = 50
_NOTES = {
    *("title", "description", "examples", "default", "deprecated", "readOnly", "writeOnly"),
    *("$comment", "$schema", "$id", "$defs", "definitions", "discriminator"),
}
_LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_UNDERSTOOD = {"type", "enum", "const", "properties", "required", "additionalProperties", "items"}
# These change what `items` and `additionalProperties` apply to.
_SCOPES = ("prefixItems", "patternProperties")
_DATA = ("const", "enum", "default", "examples")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def breaking_changes(old: Schema, new: Schema) -> list[str]:
    return list(dict.fromkeys(_Comparison(old, new).compare(old, new, "payload")))


def references(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from references(item)
    elif isinstance(node, dict):
        for keyword, value in node.items():
            if keyword in ("$ref", "$dynamicRef"):
                yield value
            elif keyword not in _DATA:
                yield from references(list(value.values()) if keyword in _MAPS else value)


def resolve(root: Schema, reference: str) -> Any:
    node: Any = root
    start, *steps = unquote(reference).split("/")
    try:
        if start != "#":
            raise KeyError(start)
        for step in steps:
            name = step.replace("~1", "/").replace("~0", "~")
            node = node[int(name) if isinstance(node, list) else name]
    except (LookupError, TypeError, ValueError):
        raise ConfigError(
            f"The JSON Schema refers to {reference!r}, which is not in it. "
            "Put the definition under $defs, and refer to it as '#/$defs/name'."
        ) from None
    return node


class _Comparison:
    def __init__(self, old_root: Schema, new_root: Schema) -> None:
        self._old_root = old_root
        self._new_root = new_root
        # Pairs found safe, or taken as safe while a recursive schema's comparison is under way.
        self._safe: dict[str, None] = {}
        self._unsafe: dict[str, list[str]] = {}

    def compare(self, old: Any, new: Any, path: str) -> list[str]:
        old, new = _plain(self._old_root, old), _plain(self._new_root, new)
        pair = repr((old, new))
        if pair not in self._safe and pair not in self._unsafe:
            known = len(self._safe)
            self._safe[pair] = None
            if changes := list(islice(self._changes(old, new, ""), _MOST_CHANGES)):
                self._unsafe[pair] = changes
                # Whatever was found safe meanwhile may have relied on this pair.
                while len(self._safe) > known:
                    self._safe.popitem()
        return [path + change for change in self._unsafe.get(pair, ())]

    def _changes(self, old: Schema | None, new: Schema | None, path: str) -> Iterator[str]:
        if new is None:
            return
        if old is None:
            yield f"{path} was not allowed"
        elif branches := _branches(new):
            for branch in branches:
                yield from self.compare(old, branch, path)
        elif branches := _branches(old):
            yield from min((self.compare(branch, new, path) for branch in branches), key=_distance)
        elif values := list(_value_changes(old, new, path)):
            yield from values
        else:
            yield from self._rule_changes(old, new, path)
            yield from self._field_changes(old, new, path)

    def _rule_changes(self, old: Schema, new: Schema, path: str) -> Iterator[str]:
        for keyword in sorted(old.keys() - _UNDERSTOOD | new.keys() & set(_SCOPES)):
            before, after = old.get(keyword), new.get(keyword)
            if after is None:
                yield f"{path} no longer has {keyword} {before!r:.80}"
            elif keyword in _LOWER or keyword in _UPPER:
                if after < before if keyword in _LOWER else after > before:
                    yield f"{path} has {keyword} {after}, which was {before}"
            elif not self._same(before, after):
                yield f"{path} has a changed {keyword}"
        if isinstance(old.get("items"), list) or isinstance(new.get("items"), list):
            if not self._same(old.get("items"), new.get("items")):
                yield f"{path} has changed items"
        elif "items" in old:
            yield from self.compare(old["items"], new.get("items", True), f"{path}[]")

    def _field_changes(self, old: Schema, new: Schema, path: str) -> Iterator[str]:
        before, after = old.get("properties", {}), new.get("properties", {})
        for name in before:
            if name in after:
                yield from self.compare(before[name], after[name], f"{path}.{name}")
            else:
                yield f"{path}.{name} was removed"
        for name in old.get("required", ()):
            if name not in new.get("required", ()) and (name in after or name not in before):
                yield f"{path}.{name} is no longer required"
        if (others := old.get("additionalProperties", True)) is not True:
            for name in after:
                if name not in before:
                    yield from self.compare(others, after[name], f"{path}.{name}")
            yield from self.compare(others, new.get("additionalProperties", True), f"{path}.*")

    def _same(self, before: Any, after: Any) -> bool:
        """Equal, and so is everything that they refer to."""
        pending, seen = list(references(before)), set()
        while before == after and pending:
            if (reference := pending.pop()) not in seen:
                seen.add(reference)
                before, after = (resolve(r, reference) for r in (self._old_root, self._new_root))
                pending += references(before)
        return bool(before == after)


def _plain(root: Schema, node: Any) -> Schema | None:
    """The node's own rules, with a lone reference followed. None allows nothing."""
    followed = set()
    while not isinstance(node, bool):
        rules = {k: v for k, v in node.items() if k not in _NOTES and not k.startswith("x-")}
        if rules.keys() == {"oneOf"} and "discriminator" in node:
            return {"anyOf": rules["oneOf"]}  # Its alternatives cannot overlap.
        if rules.keys() == {"allOf"} and len(rules["allOf"]) == 1:
            node = rules["allOf"][0]
        elif rules.keys() == {"$ref"} and rules["$ref"] not in followed:
            followed.add(rules["$ref"])
            node = resolve(root, rules["$ref"])
        elif "$ref" in rules:
            reference = {"$ref": rules.pop("$ref")}
            return rules | {"allOf": [*rules.get("allOf", ()), reference]}
        else:
            return rules
    return {} if node else None


def _branches(schema: Schema) -> list[Any]:
    """The alternatives, if the schema is nothing but a choice."""
    if schema.keys() == {"anyOf"}:
        return list(schema["anyOf"])
    if isinstance(schema.get("type"), list):
        return [schema | {"type": each} for each in schema["type"]]
    return []


def _distance(changes: list[str]) -> tuple[int, int]:
    """Ranks first the alternative of the same kind, whose changes say the most."""
    return sum(" can now be " in change for change in changes), len(changes)


def _value_changes(old: Schema, new: Schema, path: str) -> Iterator[str]:
    if "type" in old and (old["type"], new.get("type")) not in (
        (old["type"], old["type"]),
        ("number", "integer"),
    ):
        yield f"{path} can now be {new.get('type', 'anything')}, and was {old['type']}"
    elif (before := _choices(old)) is not None:
        if (after := _choices(new)) is None:
            yield f"{path} is no longer limited to {', '.join(before):.80}"
        elif added := [choice for choice in after if choice not in before]:
            yield f"{path} can now be {', '.join(added):.80}"


def _choices(schema: Schema) -> list[str] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return None if values is None else [repr(value) for value in values]
