"""The servers and processes of one run, and the links between them."""

import json
import sys
import threading
import uuid
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

from outbox.migrations import migrate
from outbox.relay.demo.process import Child, reserve_port
from tests.faults import ledger
from tests.faults.checker import Arrival, Promise, identify
from tests.faults.plan import LEASE
from tests.rig import wait_until
from tests.rig.kafka import Kafka, KafkaCluster
from tests.rig.network import listening
from tests.rig.pgbouncer import PgBouncer
from tests.rig.postgres import Postgres
from tests.rig.proxy import Proxy
from tests.rig.relays import Relays, environment

SECRET = "whsec_" + "A" * 32
RETRY = {"max_attempts": 1000, "initial_delay": "50ms", "max_delay": "500ms"}


@contextmanager
def linked_kafka(brokers):
    """A cluster whose clients reach each broker through one of its `links`."""
    with ExitStack() as stack:
        cluster = KafkaCluster(brokers)
        cluster.links = [stack.enter_context(Proxy(broker)) for broker in cluster.brokers]
        for broker, link in zip(cluster.brokers, cluster.links, strict=True):
            cluster.advertise(broker, link.port)
        yield stack.enter_context(cluster)


class World(ExitStack):
    def __init__(self, plan, folder, kafka):
        super().__init__()
        self.plan = plan
        self.folder = folder
        self.kafka = kafka
        self.trap = folder / "trap"
        self._configured = {}
        self._deploying = threading.Lock()
        suffix = uuid.uuid4().hex[:8]
        self.topics = {
            name: f"{name}-{suffix}" for name in ("orders", "bulk", "exact", "widened", "added")
        }

    def start(self):
        self._start_postgres()
        self._start_receiver()
        self._describe_destinations()
        self.launcher = self.enter_context(Relays(self.folder))
        self.relays = [self._start_relay(slot) for slot in range(self.plan.relays)]
        wait_until(self._relays_are_working, 120)
        self._start_writers()
        self.note("started")

    def note(self, text):
        with (self.folder / "run.log").open("a") as log:
            log.write(f"{datetime.now(UTC):%T.%f} {text}\n")

    def _start_postgres(self):
        self.postgres = self.enter_context(Postgres({"max_wal_size": "256MB"}))
        migrate(self.postgres.url())
        self.postgres.execute(ledger.CREATE)
        # The address that follows a promotion, as a virtual IP would.
        self.primary = self.enter_context(Proxy(self.postgres.url()))
        url = self.postgres.url()
        self.pool = self.enter_context(PgBouncer(url)) if self.plan.pooled else None
        self.database_links = [
            self.enter_context(Proxy(self.pool.url if self.pool else url))
            for _ in range(self.plan.relays)
        ]

    def fail_over(self, standby):
        self.postgres = standby
        for front in [self.primary, *([self.pool] if self.pool else self.database_links)]:
            front.repoint(standby)

    def _start_receiver(self):
        port = reserve_port()
        self._spawn("receiver", port, self.folder, self.plan.seed, self.plan.misbehaviour)
        wait_until(lambda: listening(port), 60)
        self.http_link = self.enter_context(Proxy(f"http://127.0.0.1:{port}"))

    def _describe_destinations(self):
        orders, bulk, exact, widened, added = self.topics.values()
        self.promises = {
            "webhook": Promise([orders, widened]),
            "added": Promise([added]),
            "keyed": Promise([orders], once=True, event_ids=False),
            "keyless": Promise([orders], once=True, event_ids=False),
        }
        webhook = {"type": "webhook", "secrets": [SECRET], "format": "raw"}
        self.destinations = {
            "webhook": self._http("webhook", orders) | webhook,
            "keyed": self._http("keyed", orders)
            | {"type": "api", "provider": "ietf", "idempotency": {"window": "24h"}},
            "keyless": self._http("keyless", orders) | {"type": "api", "provider": "none"},
        }
        # Until these are made, the events of two topics are unrouted.
        self.route_changes = [
            {"webhook": self.destinations["webhook"] | {"topics": [orders, widened]}},
            {"added": self._http("added", added) | webhook},
            {"keyed": None, "renamed": self.destinations["keyed"] | {"renamed_from": "keyed"}},
        ]
        if self.kafka:
            for topic in (orders, bulk, exact):
                self.kafka.create_topic(name=topic)
            servers = ",".join(f"127.0.0.1:{link.port}" for link in self.kafka.links)
            kafka = {"type": "kafka", "bootstrap_servers": servers, "retry": RETRY}
            self.destinations["kafka"] = kafka | {"topics": [orders, bulk]}
            self.destinations["exact"] = kafka | {"topics": [exact], "exactly_once": True}
            self.promises["kafka"] = Promise([orders, bulk], keyed=True)
            self.promises["exact"] = Promise([exact], keyed=True, once=True)

    def _http(self, name, topic):
        url = f"{self.http_link.url}/{name}"
        return {"topics": [topic], "url": url, "timeout": "2s", "retry": RETRY}

    def change_route(self):
        """Make the next change in the configuration that relays start with from now on."""
        with self._deploying:
            # A relay still starting on the narrower configuration would rightly refuse to.
            wait_until(
                lambda: all("is serving" in r.log or not r.running for r in self.relays), 120
            )
            changed = self.destinations | self.route_changes.pop(0)
            self.destinations = {name: table for name, table in changed.items() if table}

    def config(self, url):
        return {
            "database_url": url,
            "lease": f"{LEASE}s",
            "retention": "5s" if self.plan.expiring else "1h",
            "database_timeout": "10s",
            "shutdown_timeout": "3s",
            "destinations": self.destinations,
        }

    def _start_relay(self, slot):
        spared = slot == self.plan.spared
        orders = {"trap": str(self.trap), "spared": spared, "bug": self.plan.bug}
        self._configured[slot] = self.destinations
        return self.launcher.start(
            self.config(self.database_links[slot].url),
            command=[sys.executable, "-m", "tests.faults.saboteur", json.dumps(orders)],
        )

    def replace_relay(self, slot):
        with self._deploying:
            self.relays[slot] = self._start_relay(slot)

    def has_current_relay(self):
        return self.destinations in self._configured.values()

    def _relays_are_working(self):
        for relay in self.relays:
            assert relay.running, relay.log
        joined = self.postgres.execute("SELECT count(DISTINCT relay) FROM outbox.lease")
        logs = self.launcher.logs()
        working = all(f"Destination {name}: holding" in logs for name in self.destinations)
        return working and joined == [(len(self.relays),)]

    def _start_writers(self):
        orders, bulk, exact, widened, added = self.topics.values()
        work = {
            "url": self.primary.url,
            "seed": self.plan.seed,
            "small": {
                "topics": [orders] * 6 + [widened, added] + [exact] * (3 if self.kafka else 0),
                "late_commits": self.plan.late_commits,
            },
            "bulk": {
                "topics": [bulk, exact],
                "events": self.plan.events,
                "seconds": self.plan.seconds,
            },
        }
        self.writers = self._spawn("writer", json.dumps(work))
        wait_until(lambda: self.writers.log, 60)

    def _spawn(self, module, *arguments):
        command = [sys.executable, "-m", f"tests.faults.{module}", *map(str, arguments)]
        child = Child(command, self.folder / f"{module}.log", env=environment())
        self.callback(child.kill)
        return child

    def committed(self):
        return [ledger.Entry(*row) for row in self.postgres.execute(ledger.SELECT)]

    def arrivals(self, destination):
        if destination in ("kafka", "exact"):
            direct = Kafka(self.kafka.address("INTERNAL"))
            for topic in self.promises[destination].topics:
                for record in direct.stream(topic):
                    id, key = dict(record.headers())["ce_id"], record.key()
                    yield Arrival(id.decode(), record.value(), key and key.decode())
            return
        # The last piece is empty, or a line still being written.
        *lines, _ = (self.folder / "requests.jsonl").read_text().split("\n")
        for line in map(json.loads, lines):
            if line["destination"] == destination:
                yield Arrival(line["id"], line["body"].encode(), effect=line["effect"])

    def effects(self, destination):
        return {identify(arrival.body) for arrival in self.arrivals(destination)}
