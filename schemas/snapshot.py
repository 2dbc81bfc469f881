"""The committed copy of an application's payload schemas, and how the code differs from it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from outbox.errors import ConfigError
from outbox.schemas.compatibility import breaking_changes
from outbox.schemas.registry import SchemaRegistry

__all__ = ["Differences", "Snapshot"]


@dataclass
class Differences:
    breaking: list[str] = field(default_factory=list)
    compatible: list[str] = field(default_factory=list)


@dataclass
class Snapshot:
    modules: list[str]
    """Importing these registers the schemas."""
    types: dict[str, dict[int, dict[str, Any]]]

    @classmethod
    def of(cls, registry: SchemaRegistry, modules: list[str]) -> "Snapshot":
        types = {
            name: {each.version: each.validator.schema for each in versions}
            for name, versions in registry.types.items()
        }
        return cls(modules, types)

    @classmethod
    def read(cls, path: Path) -> "Snapshot":
        try:
            saved = orjson.loads(path.read_text("utf-8-sig"))
            types = {
                name: {int(version): dict(schema) for version, schema in versions.items()}
                for name, versions in saved["types"].items()
            }
            return cls([str(module) for module in saved["modules"]], types)
        except FileNotFoundError:
            raise ConfigError(
                f"There is no {path}. Run `outbox schemas export MODULE`, and commit it."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ConfigError(
                f"{path} is not as `outbox schemas export` writes it. "
                "Restore it from version control."
            ) from None

    def write(self, path: Path) -> None:
        options = orjson.OPT_INDENT_2 | orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(orjson.dumps(vars(self), option=options) + b"\n")

    def compared_with(self, committed: "Snapshot") -> Differences:
        found = Differences()
        for name in sorted(self.types.keys() | committed.types.keys()):
            before, after = committed.types.get(name, {}), self.types.get(name, {})
            for version in sorted(before.keys() | after.keys()):
                label = f"{name} v{version}"
                if version not in before:
                    found.compatible.append(f"{label}: new")
                elif version > max(after, default=0):
                    found.breaking.append(f"{label}: no longer registered")
                elif version not in after:
                    found.compatible.append(f"{label}: replaced by v{max(after)}")
                elif changes := breaking_changes(before[version], after[version]):
                    found.breaking += [f"{label}: {change}" for change in changes]
                elif before[version] != after[version]:
                    found.compatible.append(f"{label}: changed compatibly")
        return found
