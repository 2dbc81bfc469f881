"""Real relays that send orders to a webhook and charges to an API without idempotency keys."""

import json
from collections import Counter

from tests.http.fakes import SECRET
from tests.http.relayed import QUICK, Relayed
from tests.rig import wait_until

OTHER = {"n": "other"}


class Shop(Relayed):
    def __init__(self, url, connection, relays, cli, crm, payments):
        super().__init__(url, connection, relays)
        self.crm, self.payments, self._cli = crm, payments, cli
        self.env = {"OUTBOX_DATABASE_URL": url, "OUTBOX_ACTOR": "on call"}
        common = {"retry": QUICK}
        self.destinations = {
            "crm": common
            | {"type": "webhook", "topics": ["orders", "refunds"], "url": crm.origin}
            | {"secrets": [SECRET], "format": "raw"},
            "payments": common
            | {"type": "api", "provider": "none", "topics": ["charges"], "url": payments.origin},
        }

    def settings(self, **more):
        return {"database_url": self.url, "lease": "5s", "destinations": self.destinations} | more

    def open(self, **more):
        return self.relays.start(self.settings(**more))

    def drain(self):
        self.relays.drain(self.settings())

    def run(self, *arguments, status=0, **options):
        result = self._cli(*arguments, env=self.env, **options)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    def arrived(self, *, replayed=False):
        """The payloads that the webhook accepted, in order."""
        wanted = [r.json for r in self.crm.effects if ("outbox-replay" in r.headers) == replayed]
        return [payload for payload in wanted if payload != OTHER]

    def states(self):
        query = "SELECT state FROM outbox.event_state WHERE type IS DISTINCT FROM 'other'"
        return Counter(state for (state,) in self.sql.execute(query))

    def wait_for_dead(self, count):
        """A webhook's failures count against an event only while other events get through."""

        def dead():
            self.emit(OTHER, type="other")
            query = "SELECT count(*) FROM outbox.delivery WHERE state = 'dead'"
            return self.sql.execute(query).fetchone()[0]

        wait_until(dead, 60, matches=lambda found: found == count, interval=0.1)
