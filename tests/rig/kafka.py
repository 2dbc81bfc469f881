"""Real Apache Kafka brokers in KRaft mode, on loopback."""

import base64
import fcntl
import functools
import hashlib
import os
import signal
import socket
import socketserver
import subprocess
import threading
import uuid
from contextlib import ExitStack
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from outbox.relay.demo.process import Child, Scratch, reserve_port
from tests.rig.network import listening
from tests.rig.wait import wait_until

POM = Path(__file__).with_name("broker") / "pom.xml"
# The first compiler and the simplest collector start fastest on few cores.
QUICK_JVM = ("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")


@functools.cache
def classpath():
    """Return the classpath of Kafka's broker and Java client, which Maven fetches once."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outbox-relay"
    jars = cache / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:12]}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not jars.exists():
            partial = jars.with_suffix(".partial")
            goal = ["dependency:copy-dependencies", f"-DoutputDirectory={partial}"]
            _run("mvn", "--batch-mode", "--quiet", "--file", POM, *goal)
            partial.rename(jars)
    return f"{jars}/*"


def java(*arguments):
    """Run a Java class or source file with Kafka on the classpath, and return its output."""
    return _run("java", *QUICK_JVM, "-cp", classpath(), *arguments)


def _run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, f"{command[0]} failed:\n{result.stdout}{result.stderr}"
    return result.stdout


class Kafka:
    """Topics and records of a running cluster."""

    def __init__(self, bootstrap_servers):
        self.bootstrap_servers = bootstrap_servers
        self._client = {"bootstrap.servers": bootstrap_servers, "log_level": 0}

    @functools.cached_property
    def admin(self):
        return AdminClient(self._client)

    def create_topic(self, prefix="topic", *, partitions=3, replicas=-1, config=None, name=None):
        """Create a topic with a unique name, or with `name`. Return that once it has leaders."""
        name = name or f"{prefix}-{uuid.uuid4().hex[:10]}"
        config = {key: str(value) for key, value in (config or {}).items()}
        topic = NewTopic(name, partitions, replicas, config=config)
        self.admin.create_topics([topic], operation_timeout=60)[name].result()
        wait_until(lambda: self.leaders(name), matches=lambda ids: ids and -1 not in ids.values())
        # Metadata names a leader before that broker has opened the partition.
        ends = {TopicPartition(name, n): OffsetSpec.latest() for n in range(partitions)}
        wait_until(lambda: not any(f.exception() for f in self.admin.list_offsets(ends).values()))
        return name

    def leaders(self, topic):
        """Return the id of the leading broker, by partition."""
        partitions = self.admin.list_topics(topic, timeout=60).topics[topic].partitions
        return {number: partition.leader for number, partition in partitions.items()}

    def read(self, topic, *, isolation="read_committed"):
        """Return every `Message` in the topic now, in order within each partition."""
        return list(self.stream(topic, isolation=isolation))

    def stream(self, topic, *, isolation="read_committed", timeout=60):
        """The same as `read`, as an iterator."""
        unfinished = set(self.leaders(topic))
        if not unfinished:
            return
        settings = {
            "group.id": "rig",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "isolation.level": isolation,
            "fetch.wait.max.ms": 10,
            "fetch.queue.backoff.ms": 10,
        }
        consumer = Consumer(self._client | settings)
        try:
            consumer.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in unfinished])
            while unfinished:
                message = consumer.poll(timeout)
                assert message is not None, f"{topic}: partitions {unfinished} did not answer"
                if not message.error():
                    yield message
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    unfinished.discard(message.partition())
                else:
                    raise KafkaException(message.error())
        finally:
            consumer.close()

    def wait_for(self, topic, count, timeout=60):
        """Wait until the topic has at least `count` records, and return them all."""
        messages = []

        def records():
            messages[:] = self.read(topic)
            return len(messages)

        what = f"{count} records in {topic}"
        wait_until(records, timeout, matches=lambda n: n >= count, what=what, interval=0.1)
        return messages


class Broker:
    """One node. `ports` holds each listener's port; `properties` may change before a start."""

    def __init__(self, id, folder, listeners, jvm):
        self.id = id
        self.ports = {name: reserve_port() for name in listeners}
        self.port = self.ports["PLAINTEXT"]
        self.properties = {"node.id": id, "log.dirs": folder / f"data-{id}"}
        self.process = None
        self._file = folder / f"broker-{id}.properties"
        self._jvm = jvm

    def launch(self, *format_options):
        self._file.write_text("".join(f"{k}={v}\n" for k, v in self.properties.items()))
        command = ["java", *self._jvm, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
        # Formatting in the broker's own JVM saves starting a second one.
        command += ["-cp", f"{_launcher()}:{classpath()}", "FormatAndStart", self._file]
        self.process = Child([*command, *format_options], self._file.with_suffix(".log"))

    def wait_until_serving(self):
        wait_until(lambda: listening(self.port) or not self.process.running, 150, interval=0.1)
        assert self.process.running, f"Kafka did not start:\n{self.process.log[-4000:]}"

    def start(self):
        self.launch()
        self.wait_until_serving()

    def stop(self):
        self.process.send(signal.SIGTERM)
        self.process.wait()

    def kill(self):
        if self.process:
            self.process.kill()

    def restart(self):
        """Crash and start again."""
        self.kill()
        self.start()

    def pause(self):
        self.process.send(signal.SIGSTOP)

    def resume(self):
        self.process.send(signal.SIGCONT)


@functools.cache
def _launcher():
    source = POM.with_name("FormatAndStart.java")
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:12]
    classes = Path(classpath()).parent / f"launcher-{digest}"
    with (classes.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (classes / "FormatAndStart.class").exists():
            _run("javac", "-proc:none", "-cp", classpath(), "-d", classes, source)
    return classes


class KafkaCluster(Kafka):
    """`with KafkaCluster(brokers=3) as kafka`: a private cluster whose `brokers` can be broken.

    `listeners` adds listeners, as `{"SECURE": "SASL_SSL"}`, at `address("SECURE")`. `tls` is their
    `Certificate`, and `scram` gives SCRAM-SHA-512 passwords by user. The plain listener stays
    open, as `User:ANONYMOUS`. Until entering, `advertise(broker, port)` can put a proxy in front.
    """

    def __init__(
        self, brokers=1, *, properties=None, listeners=None, tls=None, scram=None, jvm=QUICK_JVM
    ):
        self._scratch = Scratch("kafka")
        self._scram = scram or {}
        protocols = dict.fromkeys(["PLAINTEXT", "INTERNAL", "CONTROLLER"], "PLAINTEXT")
        protocols |= listeners or {}
        self.brokers = [Broker(n, self._scratch.path, protocols, jvm) for n in range(brokers)]
        super().__init__(self.address("PLAINTEXT"))
        shared = self._cluster_properties(protocols) | self._security(protocols, tls)
        for broker in self.brokers:
            broker.properties |= {"listeners": _listeners(broker.ports)} | shared
            self.advertise(broker, broker.port)
            broker.properties |= properties or {}

    def __enter__(self):
        cluster_id = base64.urlsafe_b64encode(b"\0" + os.urandom(15)).decode().rstrip("=")
        options = [f"--cluster-id={cluster_id}"]
        for user, password in self._scram.items():
            options += ["--add-scram", f"SCRAM-SHA-512=[name={user},password={password}]"]
        with ExitStack() as on_failure:
            on_failure.push(self)
            for broker in self.brokers:
                broker.launch(*options)
            for broker in self.brokers:
                broker.wait_until_serving()
            self.wait_for_brokers()
            on_failure.pop_all()
        return self

    def __exit__(self, *_):
        self.__dict__.pop("admin", None)
        for broker in self.brokers:
            broker.kill()
        self._scratch.close()

    def address(self, listener):
        return ",".join(f"127.0.0.1:{broker.ports[listener]}" for broker in self.brokers)

    def advertise(self, broker, port):
        """Have clients of the plain listener reach `broker` at another port."""
        ports = broker.ports | {"PLAINTEXT": port}
        broker.properties["advertised.listeners"] = _listeners(ports)

    def wait_for_brokers(self):
        wait_until(
            lambda: self.admin.list_topics(timeout=90).brokers,
            90,
            matches=lambda known: len(known) == len(self.brokers),
        )

    def _cluster_properties(self, protocols):
        replicas = len(self.brokers)
        voters = (f"{b.id}@127.0.0.1:{b.ports['CONTROLLER']}" for b in self.brokers)
        return {
            "process.roles": "broker,controller",
            "controller.quorum.voters": ",".join(voters),
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "INTERNAL",
            "listener.security.protocol.map": ",".join(f"{k}:{v}" for k, v in protocols.items()),
            "auto.create.topics.enable": "false",
            "default.replication.factor": replicas,
            "min.insync.replicas": replicas // 2 + 1,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": replicas,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": replicas,
            "transaction.state.log.min.isr": replicas // 2 + 1,
            "group.initial.rebalance.delay.ms": 0,
            "log.cleaner.dedupe.buffer.size": 4 << 20,
            # A crashed broker can rejoin, or lose its partitions, only once its session ends.
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 4000,
        }

    @staticmethod
    def _security(protocols, tls):
        properties = {"sasl.enabled.mechanisms": "SCRAM-SHA-512"}
        for name, protocol in protocols.items():
            if protocol.startswith("SASL"):
                login = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
                properties[f"listener.name.{name.lower()}.scram-sha-512.sasl.jaas.config"] = login
        if tls:
            properties |= {"ssl.keystore.type": "PEM", "ssl.keystore.location": tls.pem}
        return properties


def _listeners(ports):
    return ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items())


class SharedKafka(socketserver.TCPServer):
    """Starts one broker when it is first asked for, and tells each test worker its address."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.port = self.server_address[1]
        self._cluster = None
        self._cleanup = ExitStack()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def finish_request(self, request, _):
        self._cluster = self._cluster or self._cleanup.enter_context(KafkaCluster())
        request.sendall(self._cluster.bootstrap_servers.encode())

    def close(self):
        self.shutdown()
        self.server_close()
        self._cleanup.close()

    @staticmethod
    def ask(port):
        with socket.create_connection(("127.0.0.1", port)) as connection:
            address = connection.recv(1024).decode()
        assert address, "Kafka did not start: the cause is on the test run's standard error"
        return Kafka(address)


if __name__ == "__main__":
    _launcher()
