"""Drains of inputs that nothing was tuned to. `--only TEXT` runs the cases so named."""

import functools
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import psutil

import outbox.migrations
from outbox.relay.demo.process import reserve_port
from tests.bench.backlog import TOPIC, Backlog
from tests.bench.contenders import Contender, Ours, Textbook
from tests.bench.drain import check_arrivals, drain, high_watermarks
from tests.bench.registry import Result, benchmark
from tests.bench.servers import connect
from tests.bench.suites.support import log
from tests.rig import wait_until
from tests.rig.network import listening, port_of, with_port

EVENTS = 400_000
ROUND_TRIP = 0.02
_SHARES = "SELECT count(*) FROM outbox.lane JOIN outbox.lease ON token = owner GROUP BY owner"


@benchmark("wide", by_default=False)
def wide(bench):
    """Drains that differ in one way from the usual: 256 bytes, 1,000 keys, one of everything"""
    usual = Backlog(bench.size(EVENTS, 1_000))
    chosen = {row: case for row, case in cases(bench, usual).items() if bench.wants(row)}
    for number, (row, case) in enumerate(chosen.items()):
        if number % 6 == 0:
            baseline = beside(bench, usual, Textbook(1_000) if number == 0 else None)
            yield Result("The usual", baseline)
        figures = case()
        ratio = figures["Events/s"] / baseline["Events/s"]
        yield Result(row, figures | {"Of the usual rate": ratio}, NOTES.get(row, ""))


NOTES = {
    "A million keys": "Drawn from a million, so nearly every event has its own",
    "5 destinations": "Each takes every event, and the rate counts deliveries",
    "50 destinations": "The same",
    "2 relays": "The backlog is committed at once under running relays, so it is not vacuumed",
    "8 relays": "The same",
    "20 ms to the broker": "A round trip, through a proxy on the same cores",
    "20 ms to the database": "The same",
    "1% failing": "Those are for a Kafka topic that does not exist; the rate counts the others",
}


def cases(bench, usual):
    def like(textbook=None, *, far=None, **changes):
        return functools.partial(beside, bench, replace(usual, **changes), textbook, far)

    def sized(size, events, batch):
        return like(Textbook(batch), payload_bytes=size, events=bench.size(*events))

    listed = {
        "100 B": sized(100, (EVENTS, 1_000), 1_000),
        "10 kB": sized(10_000, (60_000, 100), 1_000),
        "900 kB": sized(900_000, (750, 6), 10),
        "One key": like(keys=1),
        "Skewed keys": like(keys=100_000, skewed=True),
        "A million keys": like(keys=1_000_000),
        "No key": like(keys=0),
        "One event per transaction": lambda: singly(bench, usual.events // 2),
        "5 destinations": lambda: fanned_out(bench, 5, usual.events // 3),
        "50 destinations": lambda: fanned_out(bench, 50, usual.events // 25),
        "2 relays": lambda: ours(bench, Together(relays=2), usual),
        "8 relays": lambda: ours(bench, Together(relays=8), usual),
        "20 ms to the broker": like(Textbook(5_000), far="broker"),
        "20 ms to the database": like(Textbook(5_000), far="database"),
    }
    # The mock makes any topic that it is asked for.
    return listed | (
        {"1% failing": lambda: failing(bench, usual)} if bench.broker == "real" else {}
    )


def ours(bench, contender, backlog):
    figures = drain(bench, contender, backlog, time_cap=300).figures
    assert not figures.get("Repeated") and not figures.get("Out of order"), figures
    return brief(figures)


def brief(figures):
    return {name: figures[name] for name in ("Events/s", "Peak RSS MB", "Relay CPU µs/event")}


def beside(bench, backlog, textbook, far=None):
    figures = ours(bench, Distant(Ours(), far) if far else Ours(), backlog)
    if textbook is None:
        return figures
    shorter = replace(backlog, events=backlog.events // 3)
    peer = drain(bench, Distant(textbook, far) if far else textbook, shorter).figures
    return figures | {
        "Textbook, events/s": peer["Events/s"],
        "Textbook, RSS MB": peer["Peak RSS MB"],
        "Of the textbook's rate": figures["Events/s"] / peer["Events/s"],
    }


def singly(bench, events):
    def fill(url):
        outbox.migrations.migrate(url, schema="outbox")
        one = log.insert("(SELECT i::bigint AS n)")
        with connect(url) as sql:
            sql.execute("SET synchronous_commit = off")
            sql.execute(f"DO $$ BEGIN FOR i IN 1..{events} LOOP {one}; COMMIT; END LOOP; END $$")
            log.advance_sequence(sql, events)

    with bench.database(fill) as url, log.drained(bench, Ours(), url, events) as (figures, _, _):
        return brief(figures)


def fanned_out(bench, destinations, events):
    class Many(Ours):
        def settings(self, *arguments):
            settings = super().settings(*arguments)
            stream = settings["destinations"]["stream"]
            return settings | {"destinations": {f"d{n}": stream for n in range(destinations)}}

    with (
        log.database(bench, events) as url,
        log.drained(bench, Many(), url, events * destinations) as (figures, _, _),
    ):
        return brief(figures)


def failing(bench, backlog):
    def fill(url):
        backlog.fill(url)
        with connect(url) as sql:
            sql.execute("UPDATE outbox.event SET topic = 'missing' WHERE seq % 100 = 0")

    contender, good = Ours(options={"topics": [TOPIC, "missing"]}), backlog.events // 100 * 99
    failed = "SELECT count(*) FROM outbox.delivery WHERE state IN ('retrying', 'waiting')"
    with (
        bench.database(fill) as url,
        bench.topic() as topic,
        contender.running(bench, url, topic) as relays,
        connect(url) as sql,
    ):
        figures = log.follow(bench, relays, lambda: high_watermarks(bench, topic), good)
        assert not any(check_arrivals(bench, topic, good).values())
        wait_until(lambda: sql.execute(failed).fetchone()[0], 60)
    return brief(figures)


class Together(Ours):
    """Relays that share the lanes before the backlog is committed, or the first would take all."""

    def database(self, bench, backlog):
        self._backlog = replace(backlog, per_transaction=backlog.events)
        return super().database(bench, Backlog(0))

    def start(self, bench, url, topic):
        relays = super().start(bench, url, topic)
        even = [(32 // self.relays,)] * self.relays
        with connect(url) as sql:
            wait_until(lambda: sql.execute(_SHARES).fetchall(), 60, matches=even.__eq__)
        self._backlog.load(url)
        return relays


class Distant(Contender):
    """A contender whose "broker" or "database" is `ROUND_TRIP` away."""

    def __init__(self, contender, far):
        self._contender, self._far = contender, far
        self.name, self.database = contender.name, contender.database

    @contextmanager
    def running(self, bench, url, topic):
        addresses = {"database": url, "broker": bench.kafka.bootstrap_servers}
        port, target = reserve_port(), port_of(addresses[self._far])
        addresses[self._far] = with_port(addresses[self._far], port)
        kafka = SimpleNamespace(bootstrap_servers=addresses["broker"])
        seen = SimpleNamespace(kafka=kafka, relays=bench.relays, spawn=bench.spawn)
        line = bench.spawn("-m", "tests.bench.suites.support.delay_line", port, target, ROUND_TRIP)
        try:
            wait_until(lambda: listening(port))
            with self._contender.running(seen, addresses["database"], topic) as processes:
                yield processes
                links = psutil.Process(processes[0].pid).net_connections("tcp")
                ports = {link.raddr.port for link in links if link.raddr}
                assert port in ports and target not in ports, "It went around the delay"
        finally:
            line.kill()
