"""HTTP destinations, beside a bare aiohttp loop to the same receiver."""

import base64
import json
from contextlib import contextmanager

from standardwebhooks import Webhook

from outbox.relay.demo.process import reserve_port
from tests.bench.backlog import TOPIC, Backlog
from tests.bench.drain import watch
from tests.bench.registry import Result, benchmark
from tests.bench.servers import connect
from tests.rig import wait_until
from tests.rig.network import listening
from tests.telemetry.clients import get

CONCURRENCY = 64
SECRET = "whsec_" + base64.b64encode(b"not a secret: for the benchmark!").decode()
WEBHOOK = {"type": "webhook", "secrets": [SECRET]}
API = {"type": "api", "provider": "ietf"}
SLOW = 0.1


@benchmark("webhooks")
def webhooks(bench):
    """Signed, ordered webhooks and API calls, beside a bare aiohttp loop on uvloop"""
    bare = bare_loop(bench, 15_000, CONCURRENCY)
    yield Result("Bare loop", bare, "No database, signature or order")

    def against(baseline, figures):
        return figures | {"Of the bare loop's rate": figures["Events/s"] / baseline["Events/s"]}

    if bench.wants(row := "outbox-relay, webhooks"):
        yield Result(row, against(bare, relayed(bench, WEBHOOK, 12_000)))
    if bench.wants(row := "outbox-relay, API calls"):
        note = "Each call is recorded before it is made, and its answer afterwards"
        yield Result(row, against(bare, relayed(bench, API, 4_000)), note)
    if bench.wants(row := "outbox-relay, 1% failing"):
        soon = WEBHOOK | {"retry": {"initial_delay": "20ms"}}
        note = "Those get one 500 and hold back their keys; retry.initial_delay is 20 ms"
        yield Result(row, against(bare, relayed(bench, soon, 6_000, fail_every=100)), note)
    if bench.wants(row := "outbox-relay, one key"):
        serial, figures = bare_loop(bench, 2_000, 1), relayed(bench, WEBHOOK, 2_000, keys=1)
        yield Result(row, against(serial, figures), "Against a bare loop with one call in flight")
    if bench.wants(row := "outbox-relay, 100 ms receiver"):
        figures = relayed(bench, WEBHOOK, 20 * CONCURRENCY, keys=10_000, delay=SLOW)
        busy = 100 * figures["Events/s"] * SLOW / CONCURRENCY
        yield Result(row, figures | {"Concurrency busy, %": busy})


class Receiver:
    def __init__(self, bench, process, port):
        self._bench, self._pid = bench, process.pid
        self.url = f"http://127.0.0.1:{port}"

    def take(self, sender, events):
        """Wait for each event to be accepted once. Return the figures and the report."""
        try:
            figures, _ = watch(
                self._bench, [sender], lambda: self._get("count"), events, broker=self._pid
            )
        finally:
            sender.kill()
        report = self._get("report")
        assert sorted(report["accepted"]) == list(range(events)), sender.log[-4000:]
        return figures, report

    def _get(self, path):
        return json.loads(get(f"{self.url}/{path}")[1])


@contextmanager
def receiving(bench, delay=0, fail_every=0):
    port = reserve_port()
    process = bench.spawn("-m", "tests.bench.suites.support.receiver", port, delay, fail_every)
    try:
        wait_until(lambda: listening(port))
        yield Receiver(bench, process, port)
    finally:
        process.kill()


def bare_loop(bench, events, concurrency):
    events = bench.size(events, 200)
    with receiving(bench) as receiver:
        loop = bench.spawn(
            "-m", "tests.bench.suites.support.poster", receiver.url, events, concurrency
        )
        return receiver.take(loop, events)[0]


def relayed(bench, destination, events, *, keys=1_000, delay=0, fail_every=0):
    backlog = Backlog(bench.size(events, 200), keys=keys)
    with (
        bench.database(backlog.fill, reuse_as=backlog) as url,
        receiving(bench, delay, fail_every) as receiver,
    ):
        partner = destination | {"topics": [TOPIC], "url": receiver.url}
        relay = bench.relays.start({"database_url": url, "destinations": {"partner": partner}})
        figures, report = receiver.take(relay, backlog.events)
        check_order(url, report["accepted"])
    assert report["refused"] == (backlog.events // fail_every if fail_every else 0)
    head, body = report["first"]
    headers = dict(line.split(": ", 1) for line in head.splitlines()[1:])
    if destination["type"] == "webhook":
        Webhook(SECRET).verify(body, headers)
    else:
        assert "idempotency-key" in map(str.lower, headers)
    return figures


def check_order(url, accepted):
    with connect(url) as sql:
        keys = [key for (key,) in sql.execute("SELECT key FROM outbox.event ORDER BY seq")]
    latest = {}
    for n in accepted:
        assert latest.get(keys[n], -1) < n, f"Event {n} was overtaken"
        latest[keys[n]] = n
