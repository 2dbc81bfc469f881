"""Real relays that send orders to a webhook and charges to an API without idempotency keys."""

import json

from tests.http.fakes import SECRET
from tests.http.relayed import QUICK, Relayed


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
        return [r.json for r in self.crm.effects if ("outbox-replay" in r.headers) == replayed]
