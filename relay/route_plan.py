"""Compares a relay's configuration with the recorded routes."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from uuid import UUID

from outbox.adapters import DestinationSettings
from outbox.errors import ConfigError
from outbox.relay.patterns import covering, overlap


@dataclass(frozen=True, slots=True)
class Recorded:
    id: int
    identity: UUID
    name: str
    former_names: list[str]
    type: str
    has_effects: bool
    patterns: list[str]


@dataclass(frozen=True, slots=True)
class Wanted:
    name: str
    settings: DestinationSettings
    has_effects: bool
    recorded: Recorded | None

    @property
    def unrecorded(self) -> list[str]:
        known = self.recorded.patterns if self.recorded else []
        return [pattern for pattern in dict.fromkeys(self.settings.topics) if pattern not in known]

    @property
    def widening(self) -> list[str]:
        known = self.recorded.patterns if self.recorded else []
        return [pattern for pattern in self.unrecorded if not covering(pattern, known)]

    @property
    def renames(self) -> bool:
        return (
            self.recorded is not None
            and self.recorded.name == self.settings.renamed_from != self.name
        )

    @property
    def changes(self) -> bool:
        recorded = self.recorded
        return (
            recorded is None
            or bool(self.unrecorded)
            or self.renames
            or (recorded.type, recorded.has_effects) != (self.settings.type, self.has_effects)
        )


def match(
    configured: Mapping[str, DestinationSettings], records: Sequence[Recorded]
) -> dict[str, Recorded]:
    """Pairs names with records: by name, by `renamed_from`, then by a name from before a rename."""
    free = {record.name: record for record in records}
    found = {name: free.pop(name) for name in configured if name in free}
    for name, settings in configured.items():
        if name not in found and settings.renamed_from in free:
            found[name] = free.pop(settings.renamed_from)
    for name in configured.keys() - found.keys():
        if record := next((r for r in free.values() if name in r.former_names), None):
            found[name] = free.pop(record.name)
    return found


def refuse_narrowing(wanted: Wanted) -> None:
    if recorded := wanted.recorded:
        for pattern in recorded.patterns:
            if not covering(pattern, wanted.settings.topics):
                raise ConfigError(
                    f"Destination {wanted.name!r} is recorded as taking {pattern!r}, which this "
                    "configuration leaves out. Add it to `topics`, or stop sending it with "
                    f"`outbox forget {shlex.quote(recorded.name)} --topic {shlex.quote(pattern)}`."
                )


def refuse_unmarked_rename(wanted: Wanted, abandoned: Sequence[Recorded]) -> None:
    for other in abandoned if wanted.has_effects else ():
        if any(overlap(new, old) for new in wanted.widening for old in other.patterns):
            raise ConfigError(
                f"Destination {wanted.name!r} would take the topics of {other.name!r}, which is "
                "recorded but not configured, and could repeat its calls. If this is a rename, set "
                f'renamed_from = "{other.name}". If not, configure {other.name!r} too, or run '
                f"`outbox forget {shlex.quote(other.name)}`."
            )
