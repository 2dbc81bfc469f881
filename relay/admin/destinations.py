"""Pausing, resuming and forgetting destinations."""

from outbox.errors import ConfigError
from outbox.relay.admin.changes import Tally
from outbox.relay.admin.filters import STATES, Filter
from outbox.relay.admin.replay_progress import ReplayProgress
from outbox.relay.admin.selection import selection
from outbox.relay.admin.status import LIVE_LEASE
from outbox.relay.config_file import suggest

__all__ = ["Destinations"]

_UNSENT = [state for state in STATES if state not in ("sent", "discarded", "unrouted")]

_PAUSE = """
UPDATE {schema}.destination SET paused_at = clock_timestamp(), paused_reason = %(reason)s
WHERE id = %(id)s AND paused_at IS NULL
"""
_RESUME = """
UPDATE {schema}.destination SET paused_at = NULL, paused_reason = NULL
WHERE id = %(id)s AND paused_at IS NOT NULL
"""
_SERVED = f"""
SELECT name FROM {{schema}}.destination d
WHERE forgotten_at IS NULL AND paused_at IS NULL
  AND EXISTS (SELECT FROM {{schema}}.lease WHERE destination = d.id AND {LIVE_LEASE})
"""
_PATTERNS = "SELECT pattern FROM {schema}.route WHERE destination = %(id)s AND ended_at IS NULL"
_LOST = """
SELECT count(*) FROM ({unsent}) e
WHERE %(pattern)s::text IS NULL OR NOT e.topic LIKE ANY (ARRAY(
    SELECT like_pattern FROM {{schema}}.route
    WHERE destination = %(id)s AND ended_at IS NULL AND pattern <> %(pattern)s))
"""


class Destinations(ReplayProgress):
    def pause(self, name: str, *, reason: str | None = None) -> bool:
        """Returns False if it was paused already. Sends that have begun still finish."""
        tally = Tally(self, "pause", destination=name, reason=reason)
        return self._switch(_PAUSE, name, tally, reason or f"by {self.actor}")

    def resume(self, name: str) -> bool:
        """Returns False if it was not paused."""
        return self._switch(_RESUME, name, Tally(self, "resume", destination=name), None)

    def served_destinations(self) -> set[str]:
        """Those that have a live relay and are not paused."""
        return {row.name for row in self.execute(_SERVED)}

    def plan_forget(self, name: str, *, topic: str | None = None) -> int:
        """How many events `forget` would leave unsent there."""
        this = {"id": self.destination(name).id, "pattern": topic}
        patterns = [row.pattern for row in self.execute(_PATTERNS, this)]
        if topic is not None and topic not in patterns:
            raise ConfigError(f"{name} has no route {topic!r}. {suggest(topic, patterns)}")
        unsent, parameters = selection(self, Filter(destinations=[name], states=_UNSENT))
        return int(self.scalar(_LOST.format(unsent=unsent), parameters | this))

    def forget(self, name: str, *, topic: str | None = None) -> int:
        """Ends a destination's routes, or one of them. Returns how many events that left unsent.

        Their deliveries are discarded. Those that nobody had read or takes become unrouted.
        """
        from outbox.relay import routes  # It loads the adapters, which would slow every command.

        unsent = self.plan_forget(name, topic=topic)
        if topic is None:
            for replay in self.replays():
                if replay.destination == name:
                    self.cancel_replay(replay.id)
        routes.forget(self.connection, self.schema, name, topic)
        with self.transaction():
            Tally(self, "forget", destination=name, topic=topic).add(unsent)
        return unsent

    def _switch(self, statement: str, name: str, tally: Tally, reason: str | None) -> bool:
        with self.transaction():
            this = {"id": self.destination(name).id, "reason": reason}
            if self.execute(statement, this).rowcount:
                tally.add(1)
        return bool(tally.total)
