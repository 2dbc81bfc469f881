"""Everything that moves events from PostgreSQL to Kafka, behind one interface."""

import asyncio
import functools
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from confluent_kafka import Producer
from txoutbox.adapters.postgres import PostgresStorage

from tests.bench.backlog import TOPIC, TYPE
from tests.bench.peers import with_pgqueuer
from tests.bench.servers import connect

PEERS = Path(__file__).with_name("peers")


class Contender:
    """`start(bench, url, topic)` returns the processes that send the events to `topic`."""

    name: str
    note = ""
    tables = ""
    insert = ""
    """Inserts the rows of `backlog`: see `Backlog.load`."""
    works_on_mock = True

    def install(self, url):
        with connect(url) as connection:
            connection.execute(self.tables)

    def database(self, bench, backlog):
        def fill(url):
            self.install(url)
            backlog.load(url, self.insert)

        return bench.database(fill, reuse_as=(type(self), backlog))

    @contextmanager
    def writer(self, bench, url, topic):
        """Yield a function that commits one event, given its key and payload."""
        row = f"""SELECT gen_random_uuid() AS id, '{TOPIC}' AS topic, '{TYPE}' AS type,
                         %s::text AS key, %s::text AS payload"""
        with connect(url) as connection:
            statement = f"WITH backlog AS ({row}) {self.insert}"
            yield lambda key, payload: connection.execute(statement, [key, payload])

    @contextmanager
    def running(self, bench, url, topic):
        processes = self.start(bench, url, topic)
        try:
            yield processes
        finally:
            for process in processes:
                process.kill()


@dataclass
class Ours(Contender):
    """`outbox relay` on its defaults, but for the destination's `options` and `config`."""

    name: str = "outbox-relay"
    options: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    relays: int = 1
    insert = "SELECT outbox.emit(topic, payload, key => key, type => type) FROM backlog"

    @property
    def works_on_mock(self):
        return not self.options.get("exactly_once")

    def database(self, bench, backlog):
        return bench.database(backlog.fill, reuse_as=backlog)

    def settings(self, bench, url, topic):
        stream = {
            "type": "kafka",
            "topics": [TOPIC],
            "bootstrap_servers": bench.kafka.bootstrap_servers,
            "topic_map": {TOPIC: topic},
        }
        return {
            "database_url": url,
            "destinations": {"stream": stream | self.options},
        } | self.config

    def start(self, bench, url, topic):
        settings = self.settings(bench, url, topic)
        return [bench.relays.start(settings, env=self.env) for _ in range(self.relays)]


class Bare(Contender):
    name = "Bare produce() loop"
    note = "The client's limit: the same headers, and no database"

    def database(self, bench, backlog):
        self._backlog = backlog
        return bench.database()

    @contextmanager
    def writer(self, bench, url, topic):
        producer = Producer(bench.client() | {"enable.idempotence": True, "linger.ms": 0})
        yield lambda key, payload: producer.produce(topic, payload, key)
        producer.flush()

    def start(self, bench, url, topic):
        servers, events = bench.kafka.bootstrap_servers, self._backlog.events
        return [bench.spawn("-m", "tests.bench.peers.bare", servers, topic, events)]


class Textbook(Contender):
    note = "SKIP LOCKED, produce with the same headers, flush, UPDATE; sleeps 100 ms when empty"
    tables = """
        CREATE TABLE outbox (
            seq bigserial PRIMARY KEY, id uuid NOT NULL, topic text NOT NULL, key text, type text,
            payload bytea, created_at timestamptz NOT NULL DEFAULT now(), sent_at timestamptz);
        CREATE INDEX ON outbox (seq) WHERE sent_at IS NULL"""
    insert = """INSERT INTO outbox (id, topic, key, type, payload)
                SELECT id, topic, key, type, convert_to(payload, 'UTF8') FROM backlog"""

    def __init__(self, batch):
        self.name = f"Textbook loop, batches of {batch:,}"
        self._batch = batch

    def start(self, bench, url, topic):
        servers = bench.kafka.bootstrap_servers
        return [bench.spawn("-m", "tests.bench.peers.textbook", url, servers, topic, self._batch)]


class Debezium(Contender):
    name = "Debezium 3.6.3"
    # Java's client cannot read the mock's answer to its first request.
    works_on_mock = False
    tables = """
        CREATE TABLE outbox (
            id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL, aggregateid varchar(255),
            type varchar(255) NOT NULL, payload jsonb);
        CREATE PUBLICATION debezium FOR TABLE outbox"""
    insert = "INSERT INTO outbox SELECT id, topic, key, type, payload::jsonb FROM backlog"

    def __init__(self, *, for_latency=False):
        self._tuning = (
            ["poll.interval.ms=5", "producer.linger.ms=0"]
            if for_latency
            else [
                *("max.batch.size=8192", "max.queue.size=32768"),
                *("poll.interval.ms=10", "producer.batch.size=262144"),
            ]
        )
        self.note = f"Embedded engine and outbox router, one header: {', '.join(self._tuning)}"

    def database(self, bench, backlog):
        def fill(url):
            self.install(url)
            with connect(url) as connection:
                connection.execute("SELECT pg_create_logical_replication_slot('bench', 'pgoutput')")
            replace(backlog, per_transaction=100).load(url, self.insert)

        # Its backlog is in the WAL, which a copy of the database would lack.
        return bench.database(fill)

    def start(self, bench, url, topic):
        settings = [
            f"database.port={bench.postgres.port}",
            f"database.dbname={url.rpartition('/')[2]}",
            f"offset.storage.file.filename={bench.folder / topic}.offsets",
            f"transforms.outbox.route.topic.replacement={topic}",
            f"producer.bootstrap.servers={bench.kafka.bootstrap_servers}",
        ]
        jvm = ["-Xmx2g", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
        main = ["-cp", _build_debezium(bench.folder), "DebeziumRelay", *settings, *self._tuning]
        return [bench.spawn(*jvm, *main, program="java")]


@functools.cache
def _build_debezium(folder):
    """Return its classpath. It is compiled beforehand, so that the compiler is not measured."""
    listing = folder / "debezium.classpath"
    goal = ["dependency:build-classpath", f"-Dmdep.outputFile={listing}"]
    maven = ["mvn", "--batch-mode", "--quiet", "--file", PEERS / "pom.xml", *goal]
    subprocess.run(maven, check=True, stdout=sys.stderr)
    classpath = f"{folder}:{listing.read_text()}"
    source = PEERS / "DebeziumRelay.java"
    subprocess.run(["javac", "-proc:none", "-cp", classpath, "-d", folder, source], check=True)
    return classpath


class Txoutbox(Contender):
    name = "txoutbox 0.2.2"
    insert = """INSERT INTO outbox (topic, key, payload)
                SELECT topic, key, convert_to(payload, 'UTF8') FROM backlog"""

    def __init__(self, *, for_latency=False):
        self._channel = "outbox" if for_latency else ""
        self.note = f"aiokafka, no headers, batch 100, concurrency 100{', NOTIFY' * for_latency}"

    @property
    def tables(self):
        return PostgresStorage(None, notify_channel=self._channel or None).schema_sql()

    def start(self, bench, url, topic):
        servers = bench.kafka.bootstrap_servers
        program = "tests.bench.peers.with_txoutbox"
        return [bench.spawn("-m", program, url, servers, topic, self._channel)]


class Pgqueuer(Contender):
    name = "pgqueuer 1.6.0"
    note = "aiokafka, no headers, batch 100; it promises no order"
    insert = """INSERT INTO pgqueuer (priority, entrypoint, status, payload)
                SELECT 0, 'send', 'queued', convert_to(key || ' ' || payload, 'UTF8')
                FROM backlog"""

    def install(self, url):
        asyncio.run(with_pgqueuer.install(url))

    def start(self, bench, url, topic):
        servers = bench.kafka.bootstrap_servers
        return [bench.spawn("-m", "tests.bench.peers.with_pgqueuer", url, servers, topic)]
