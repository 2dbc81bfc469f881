"""The servers that every contender shares, and fresh databases and topics on them."""

import functools
import os
import platform
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager

import confluent_kafka
import psutil
import psycopg
from confluent_kafka import TopicPartition
from confluent_kafka.admin import OffsetSpec

from outbox.relay.demo.process import Child, Scratch
from tests.rig import wait_until
from tests.rig.kafka import Kafka, KafkaCluster
from tests.rig.postgres import Postgres, database_name
from tests.rig.relays import Relays, environment

PARTITIONS = 4
POSTGRES = {
    "fsync": "on",
    "shared_buffers": "1GB",
    "max_wal_size": "8GB",
    "wal_level": "logical",
    # A timed checkpoint would be charged to whichever contender it met.
    "checkpoint_timeout": "1h",
    "maintenance_work_mem": "256MB",
}
BROKER = {"log.segment.delete.delay.ms": 0, "log.initial.task.delay.ms": 0}
WARM_UP_EVENTS = 1_000_000


class Bench(ExitStack):
    """Given to each benchmark. The broker starts when it is first used."""

    def __init__(self, broker="real", *, quick=False, only=(), runs=1):
        super().__init__()
        self.broker = broker
        self.quick = quick
        self.runs = runs
        self._only = only
        self._templates = {}

    def __enter__(self):
        scratch = Scratch("bench")
        self.callback(scratch.close)
        self.folder = scratch.path
        self.postgres = self.enter_context(Postgres(POSTGRES))
        self.relays = self.enter_context(Relays(self.folder))
        return self

    def size(self, full, quick):
        return quick if self.quick else full

    def wants(self, row):
        """Whether `--only` leaves this row in."""
        return not self._only or any(text.lower() in row.lower() for text in self._only)

    @functools.cached_property
    def kafka(self):
        """The broker, whose `pid` is its process's."""
        if self.broker == "mock":
            host = self.spawn("-m", "tests.bench.peers.mock_broker")
            self.callback(host.kill)
            kafka = Kafka(wait_until(lambda: host.log.strip()))
            kafka.pid = host.pid
            return kafka
        kafka = self.enter_context(KafkaCluster(properties=BROKER, jvm=("-Xms1g", "-Xmx1g")))
        kafka.pid = kafka.brokers[0].process.pid
        # Otherwise the first contender would pay for the broker's compiler.
        topic = kafka.create_topic(partitions=PARTITIONS)
        events = self.size(WARM_UP_EVENTS, 10)
        loop = self.spawn("-m", "tests.bench.peers.bare", kafka.bootstrap_servers, topic, events)
        wait_until(lambda: loop.log, 120, matches=lambda log: "done" in log, interval=0.2)
        loop.kill()
        kafka.admin.delete_topics([topic])[topic].result()
        return kafka

    def spawn(self, *arguments, program=sys.executable):
        log = self.folder / f"{uuid.uuid4().hex}.log"
        return Child([program, *map(str, arguments)], log, env=environment(), cwd=self.folder)

    @contextmanager
    def topic(self):
        name = f"bench-{uuid.uuid4().hex[:8]}"
        if self.broker == "mock":
            # It makes a topic of four partitions for any producer that asks.
            confluent_kafka.Producer(self.client()).list_topics(name, 30)
            yield name
            return
        try:
            self.kafka.create_topic(name=name, partitions=PARTITIONS)
            # Metadata names a leader before the broker has opened the partition.
            ends = {TopicPartition(name, n): OffsetSpec.latest() for n in range(PARTITIONS)}
            ask = self.kafka.admin.list_offsets
            wait_until(lambda: not any(answer.exception() for answer in ask(ends).values()))
            yield name
        finally:
            self.kafka.admin.delete_topics([name])[name].result()

    def client(self):
        return {"bootstrap.servers": self.kafka.bootstrap_servers, "log_level": 0}

    @contextmanager
    def database(self, fill=None, *, reuse_as=None):
        """Yield the URL of a new database, vacuumed and checkpointed after `fill(url)`.

        With a hashable `reuse_as`, later rounds of this benchmark copy it instead of filling it.
        """
        if reuse_as is None:
            url = self._filled(fill)
        else:
            if reuse_as not in self._templates:
                self._templates[reuse_as] = self._filled(fill)
            template = database_name(self._templates[reuse_as])
            url = self.postgres.create_database(template=template)
        self.postgres.execute("CHECKPOINT")
        try:
            yield url
        finally:
            self._drop(url)

    def drop_templates(self):
        while self._templates:
            self._drop(self._templates.popitem()[1])

    def _filled(self, fill):
        url = self.postgres.create_database()
        if fill:
            fill(url)
        self.postgres.execute("VACUUM ANALYZE", database=database_name(url))
        return url

    def _drop(self, url):
        active = "SELECT FROM pg_replication_slots WHERE active AND database = %s"
        wait_until(lambda: not self.postgres.execute(active, [database_name(url)]))
        self.postgres.drop_database(url)


def connect(url):
    return psycopg.connect(url, autocommit=True)


def describe_machine(bench):
    listing = subprocess.run(["lscpu"], capture_output=True, text=True).stdout.splitlines()
    models = [line.partition(":")[2].strip() for line in listing if line.startswith("Model name")]
    ((postgres,),) = bench.postgres.execute("SHOW server_version")
    return (
        f"{len(os.sched_getaffinity(0))} cores ({', '.join([*models, platform.machine()])}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, PostgreSQL {postgres.split()[0]}, "
        f"Python {platform.python_version()}, librdkafka {confluent_kafka.libversion()[0]}"
    )
