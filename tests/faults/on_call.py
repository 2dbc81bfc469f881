"""What an operator does meanwhile, through the admin API."""

import time

import psycopg

from outbox.errors import OutboxError
from outbox.relay.admin import Admin, Filter
from outbox.relay.config import load_config
from outbox.relay.routes import record_routes
from tests.faults.checker import identify

_IN_DOUBT = """
SELECT e.id, e.payload FROM outbox.delivery v JOIN outbox.event e USING (seq)
WHERE v.state = 'in_doubt'
  AND v.destination = (SELECT id FROM outbox.destination WHERE name = 'keyless')
"""
_TAKEN_FOR_DEADLY = """
SELECT e.id FROM outbox.delivery v JOIN outbox.event e USING (seq)
WHERE v.state = 'dead' AND v.error LIKE 'the relay died %'
"""
_SENDING = "SELECT max(acknowledged_at) > now() - interval '0.5 s' FROM outbox.receipt"
_UNFINISHED = ("pending", "retrying", "waiting", "scheduled", "dead", "in_doubt", "replaying")


class Operator:
    def __init__(self, world):
        self.world = world

    def do(self, action):
        """Try until PostgreSQL stays up for long enough."""
        deadline = time.monotonic() + 120
        while True:
            try:
                with Admin.connect(self.world.primary.url, schema="outbox") as admin:
                    return action(admin)
            except psycopg.OperationalError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def sees_sends(self):
        return self.do(lambda admin: admin.connection.execute(_SENDING).fetchone()[0])

    def unfinished(self):
        """Return the counts of `outbox status` that are not zero."""
        status = self.do(Admin.status)
        counts = {"unrouted": status.unrouted} | {
            f"{name} {state}": getattr(destination, state)
            for name, destination in status.destinations.items()
            for state in _UNFINISHED
        }
        return {name: count for name, count in counts.items() if count}

    def replay(self, destination):
        where = Filter(destinations=[destination], topics=[self.world.topics["orders"]])
        try:
            return bool(self.do(lambda admin: admin.replay(where)))
        except OutboxError as error:
            if "is still taking some of these events" not in str(error):
                raise
            return False

    def prune(self):
        """Delete all that can be, however new."""
        self.do(lambda admin: admin.prune(admin.retention(self._config(), older_than=0.001)))

    def resolve(self, *, calls_in_flight):
        """Ask the API without keys about each call in doubt. Return how many were settled.

        While a stopped relay or a frozen link may still hold a call, a "no" proves nothing.
        """
        doubts = self.do(lambda admin: admin.connection.execute(_IN_DOUBT).fetchall())
        effects = self.world.effects("keyless")
        settled = self._resolve([id for id, body in doubts if identify(body) in effects], True)
        if not calls_in_flight:
            missing = [id for id, body in doubts if identify(body) not in effects]
            settled += self._resolve(missing, False)
        return settled

    def retry_bystanders(self):
        """Traps can kill four relays in a row on one event, which then looks like the cause."""
        found = self.do(lambda admin: admin.connection.execute(_TAKEN_FOR_DEADLY).fetchall())
        if ids := [id for (id,) in found]:
            self.world.note(f"retrying {len(ids)} that relays died sending")
            self.do(lambda admin: admin.retry(Filter(ids=ids)))

    def _resolve(self, ids, happened):
        where = Filter(destinations=["keyless"], ids=ids)
        return self.do(lambda admin: admin.resolve(where, happened=happened)) if ids else 0

    def change_route(self):
        """Begin a rolling deploy: running relays keep their old configuration until replaced."""
        self.world.change_route()
        self.do(lambda admin: record_routes(admin.connection, self._config()))

    def _config(self):
        config = self.world.config(self.world.primary.url)
        return load_config(self.world.launcher.write_config(config))
