"""The record of who changed what."""

import getpass
import os
import socket
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, cast

from psycopg.types.json import Jsonb

from outbox.relay.admin.filters import Filter
from outbox.relay.admin.store import RecordedDestination, Store

__all__ = ["Change", "ChangeLog", "Tally"]

_RECORD = """
INSERT INTO {schema}.change (actor, action, details) VALUES (%(actor)s, %(action)s, %(details)s)
RETURNING id
"""
_COUNT = "UPDATE {schema}.change SET count = count + %(count)s WHERE id = %(id)s"
_CHANGES = """
SELECT id, at, actor, role, action, details, count FROM {schema}.change
WHERE at >= coalesce(%(since)s::timestamptz, '-infinity') ORDER BY id DESC LIMIT %(limit)s
"""


@dataclass(frozen=True)
class Change:
    id: int
    at: datetime
    actor: str
    """As the client gave it."""
    role: str
    """The PostgreSQL role that logged in."""
    action: str
    details: dict[str, Any]
    """The filter and the options."""
    count: int


class ChangeLog(Store):
    @cached_property
    def actor(self) -> str:
        """Who changes are recorded under: OUTBOX_ACTOR, or user@host. It can be assigned."""
        if given := os.environ.get("OUTBOX_ACTOR"):
            return given
        try:
            user = getpass.getuser()
        except (KeyError, OSError):  # Containers often run under an id that has no name.
            user = f"uid {os.getuid()}"
        return f"{user}@{socket.gethostname()}"

    def changes(self, *, since: datetime | None = None, limit: int | None = 50) -> list[Change]:
        """Newest first."""
        return self.fetch(Change, _CHANGES, {"since": since, "limit": limit})

    def now(self) -> datetime:
        """The database's clock."""
        return cast(datetime, self.scalar("SELECT clock_timestamp()"))

    def chosen_destinations(self, where: Filter) -> list[RecordedDestination]:
        """Those that the filter names, or else all."""
        named = [self.destination(name) for name in sorted(set(where.destinations))]
        return named or self.destinations()


class Tally:
    """One change, made in batches. Count each in its own transaction, so that the record is true
    after an interruption. Nothing is recorded until something is counted."""

    def __init__(self, log: ChangeLog, action: str, **details: Any) -> None:
        self._log = log
        given = {name: value for name, value in details.items() if value not in (None, {})}
        self._row = {"actor": log.actor, "action": action, "details": Jsonb(given)}
        self.id: int | None = None
        self.total = 0

    def add(self, count: int) -> None:
        self.id = self.id or self._log.scalar(_RECORD, self._row)
        self._log.execute(_COUNT, {"id": self.id, "count": count})
        self.total += count
