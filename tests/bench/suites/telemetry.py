"""What metrics and tracing cost a drain."""

import threading

from outbox.relay.demo.process import reserve_port
from tests.bench.contenders import Ours
from tests.bench.registry import Result, benchmark
from tests.bench.suites.support import log
from tests.bench.suites.support.rounds import own_rounds
from tests.rig import wait_until
from tests.telemetry.clients import Collector, Scrape, get

# As from an application that samples 1%: every event has a context, and few have the flag.
TRACEPARENT = """'00-' || md5(n::text) || '-' || lpad(to_hex(n), 16, '0')
                 || CASE WHEN n % 100 = 0 THEN '-01' ELSE '-00' END"""


@benchmark("telemetry")
@own_rounds
def telemetry(bench):
    """A drain with metrics, with tracing, and with neither"""
    events = bench.size(600_000, 2_000)
    with (
        log.database(bench, events) as untraced,
        log.database(bench, events, traceparent=TRACEPARENT) as traced,
    ):
        rows = [
            ("Neither", with_neither, untraced, ""),
            ("Metrics", with_metrics, untraced, "Scraped every second"),
            ("Contexts alone", with_neither, traced, "Every event has one; nothing is exported"),
            ("Tracing", with_tracing, traced, "Every event has a context; 1% go to OTLP over HTTP"),
        ]
        for run in range(bench.runs):
            figures, turn = {}, run % len(rows)
            for row, drain, url, _ in rows[turn:] + rows[:turn]:
                figures[row] = drain(bench, url, events)
                log.unsend(url)
            for row, _, _, note in rows:
                rate = figures[row]["Events/s"]
                ratios = {"Of the rate with neither": rate / figures["Neither"]["Events/s"]}
                if row == "Tracing":
                    alone = figures["Contexts alone"]["Events/s"]
                    ratios["Of the rate with contexts alone"] = rate / alone
                yield Result(row, figures[row] | ratios, note)


def with_neither(bench, url, events):
    with log.drained(bench, Ours(), url, events) as (figures, _, _):
        return figures


def with_metrics(bench, url, events):
    address, stop = f"127.0.0.1:{reserve_port()}", threading.Event()

    def scrape():
        while not stop.wait(1):
            get(f"http://{address}/metrics")

    scraper = threading.Thread(target=scrape)
    scraper.start()
    try:
        with log.drained(bench, Ours(config={"listen": address}), url, events) as (figures, _, _):
            wait_until(lambda: Scrape(address).values("outbox_events_sent_total") == [events])
    finally:
        stop.set()
        scraper.join()
    return figures


def with_tracing(bench, url, events):
    with Collector() as collector:
        env = {
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.url}/v1/traces",
            "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": "0.01",
        }
        with log.drained(bench, Ours(env=env), url, events) as (figures, relay, _):
            assert relay.term() == 0
    linked = {link.trace_id for span in collector.spans for link in span.links}
    assert 0 < len(linked) <= events // 100, f"{len(linked)} events were traced"
    return figures | {"Sampled events with a span, %": 100 * len(linked) / (events // 100)}
