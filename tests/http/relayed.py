"""A database, and relays with one destination, for scenarios that go the whole way."""

from collections import Counter

from psycopg.rows import namedtuple_row

import outbox
from tests.rig import wait_until

QUICK = {"max_attempts": 3, "initial_delay": "20ms", "max_delay": "200ms"}


class Relayed:
    def __init__(self, url, connection, relays):
        self.url, self.sql, self.relays = url, connection, relays

    def config(self, destination, name="out", lease="2s"):
        destinations = {name: {"retry": QUICK} | destination}
        return {"database_url": self.url, "lease": lease, "destinations": destinations}

    def start(self, destination, env=None, **options):
        return self.relays.start(self.config(destination, **options), env=env)

    def emit(self, payload, key=None, topic="orders", **options):
        with self.sql.transaction():
            return outbox.emit(self.sql, topic, payload, key=key, **options)

    def row(self, event):
        query = "SELECT * FROM outbox.event_state WHERE id = %s"
        return self.sql.cursor(row_factory=namedtuple_row).execute(query, [event]).fetchone()

    def states(self):
        query = "SELECT state, count(*) FROM outbox.event_state GROUP BY 1"
        return Counter(dict(self.sql.execute(query).fetchall()))

    def wait_for(self, event, state):
        return wait_until(lambda: self.row(event), matches=lambda row: row.state == state)

    def wait_for_states(self, **counts):
        wait_until(self.states, matches=lambda states: states == counts)

    def let_another_through(self):
        """Shows that the relay is at work, so that what it leaves alone is left on purpose."""
        self.wait_for(self.emit({"n": "other"}), "sent")
