"""Probes, metrics, traces and logs of real relay processes."""

import json
import re
import socket
import subprocess
import sys
import threading
import tomllib

from opentelemetry.proto.trace.v1.trace_pb2 import Span

import outbox
from outbox.relay.demo.process import reserve_port
from outbox.relay.telemetry.metrics import Metric
from outbox.relay.telemetry.prometheus import prometheus_name
from tests.deploy.chart import alert_rules, panel_queries
from tests.rig import wait_until
from tests.rig.docs import ROOT, code_block
from tests.rig.relays import environment
from tests.rig.tools import tool
from tests.telemetry.clients import Collector, Scrape, Server, attributes, get

SECRET = "whsec_" + "c2VjcmV0" * 4
SCRIPTED = {"type": "tests.telemetry.adapters:Scripted", "topics": ["orders"]}


def address():
    return f"127.0.0.1:{reserve_port()}"


def status(listen, path):
    return get(f"http://{listen}{path}")[0]


def wait_for_status(listen, path, expected):
    wait_until(lambda: status(listen, path), 60, matches=lambda s: s == expected, interval=0.1)


def emit(sql, keys, topic="orders"):
    with sql.transaction():
        outbox.emit_many(sql, [outbox.Event(topic, {"card": "4242-private"}, key=k) for k in keys])


def webhook(url, topic="orders"):
    retry = {"initial_delay": "20ms", "max_delay": "100ms"}
    return {"type": "webhook", "topics": [topic], "url": url, "secrets": [SECRET], "retry": retry}


def test_metrics_add_up_over_replicas_and_have_all_that_the_chart_names(db, sql, relays, cli):
    job = ["jobs", "run", "report", "--cron", "0 3 * * *", "--database-url", db]
    cli(*job, "--", "true", check=True)
    listens = [address(), address()]
    config = {"database_url": db, "destinations": {"crm": SCRIPTED}}
    for listen in listens:
        relays.start(config | {"listen": listen})
    for listen in listens:
        wait_for_status(listen, "/readyz", 200)
    emit(sql, [*map(str, range(100)), "reject", "reject", "reject", "doubt"])
    emit(sql, "abcde", topic="nobody")

    def totals(scrape):
        names = ["dead_events", "in_doubt_events", "unrouted_events", "lanes_held"]
        found = {name: sum(scrape.values(f"outbox_{name}")) for name in names}
        return found | {"waiting": sum(scrape.values("outbox_backlog_events", state="waiting"))}

    def wait_for_totals(*listens):
        expected = {"dead_events": 1, "in_doubt_events": 1, "unrouted_events": 5}
        expected |= {"lanes_held": 32, "waiting": 2}
        wait_until(lambda: totals(Scrape(*listens)), matches=expected.__eq__, interval=0.2)

    wait_for_totals(*listens)
    wait_until(lambda: sum(Scrape(*listens).values("outbox_events_sent_total")) == 100)
    both = Scrape(*listens)
    assert sum(both.values("outbox_delivery_latency_seconds_bucket", le="300.0")) == 100
    assert sum(both.values("outbox_events_failed_total", error_type="rejected")) == 1
    assert both.values("outbox_job_last_outcome", job_name="report", state="completed") == [1]

    for listen in listens:
        command = [tool("promtool"), "check", "metrics"]
        check = subprocess.run(command, input=Scrape(listen).text, capture_output=True, text=True)
        assert check.returncode == 0, check.stdout + check.stderr
    queries = [rule["expr"] for rule in alert_rules()["groups"][0]["rules"]] + panel_queries()
    for query in queries:
        named = set(re.findall(r"(\w+)\{", query))
        labels = {key for sample in both.samples if sample.name in named for key in sample.labels}
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        assert named and named <= {sample.name for sample in both.samples}, query
        assert grouped <= labels | {"namespace", "job", "instance"}, query

    reporter = 0 if Scrape(listens[0]).values("outbox_unrouted_events") else 1
    survivor = listens[1 - reporter]
    assert relays.started[reporter].term() == 0
    wait_for_totals(survivor)
    sql.execute("UPDATE outbox.destination SET paused_at = now()")
    wait_until(lambda: Scrape(survivor).values("outbox_destination_paused") == [1], interval=0.2)


def test_the_manual_lists_exactly_the_metrics_and_alerts():
    manual = (ROOT / "docs/telemetry.md").read_text()
    listed = set(re.findall(r"^\| `((?:outbox_|messaging_|Outbox)\w+)`", manual, re.MULTILINE))
    alerts = {rule["alert"] for rule in alert_rules()["groups"][0]["rules"]}
    assert listed == set(map(prometheus_name, Metric)) | alerts


def test_liveness_fails_for_a_stuck_loop_but_not_for_an_outage(db, sql, relays, proxy, tmp_path):
    listen, link, nowhere = address(), proxy(db), address()
    stream = {"type": "kafka", "topics": ["clicks"], "bootstrap_servers": nowhere}
    config = {"database_url": link.url, "listen": listen, "lease": "1s", "database_timeout": "2s"}
    emit(sql, "a", topic="clicks")
    relays.start(config | {"destinations": {"crm": SCRIPTED, "stream": stream}})
    wait_for_status(listen, "/readyz", 200)

    link.freeze()
    assert Scrape(listen).values("outbox_breaker_open", destination="crm") == [0]
    wait_for_status(listen, "/readyz", 503)
    assert status(listen, "/livez") == 200
    link.cut()
    link.restore()
    wait_for_status(listen, "/readyz", 200)

    emit(sql, [f"block:{tmp_path / 'go-on'}"])
    wait_for_status(listen, "/livez", 503)
    assert status(listen, "/readyz") == 503
    (tmp_path / "go-on").touch()
    wait_for_status(listen, "/livez", 200)


def test_a_port_in_use_is_refused_with_the_remedy(db, relays):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        relay = relays.start(
            {"database_url": db, "listen": listen, "destinations": {"c": SCRIPTED}}
        )
        assert relay.wait() == 1
    assert f"Cannot listen on {listen}" in relay.log


def test_an_outage_logs_a_few_json_lines_without_payloads_or_secrets(db, sql, relays):
    calls, listen = [], address()
    settings = tomllib.loads(code_block("docs/telemetry.md", "log_format")) | {"listen": listen}
    with Server(lambda *_: calls.append(1) or 503) as receiver:
        emit(sql, map(str, range(300)))
        crm = webhook(f"{receiver.url}/hook?token=in-the-url")
        relay = relays.start(settings | {"database_url": db, "destinations": {"crm": crm}})
        wait_until(lambda: Scrape(listen).values("outbox_breaker_open") == [1], interval=0.1)
        wait_until(lambda: len(calls) > 40)
        assert [status(listen, "/livez"), status(listen, "/readyz")] == [200, 200]
        assert relay.term() == 0
    lines = [json.loads(line) for line in relay.log.splitlines()]
    warnings = [line for line in lines if line["level"] != "info"]
    assert 1 <= len(warnings) <= 10
    assert {line["destination"] for line in warnings} == {"crm"}
    assert not re.search(f"private|in-the-url|{SECRET[6:]}", relay.log)


def test_a_collector_that_hangs_holds_up_neither_delivery_nor_shutdown(db, sql, relays):
    reached, released = threading.Event(), threading.Event()

    def hang(*_):
        reached.set()
        released.wait(120)
        return 200

    with Server(hang) as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
        env |= {"OTEL_BSP_SCHEDULE_DELAY": "20", "OTEL_METRIC_EXPORT_INTERVAL": "20"}
        relay = relays.start({"database_url": db, "destinations": {"crm": SCRIPTED}}, env=env)
        assert reached.wait(60)
        emit(sql, map(str, range(200)))
        query = "SELECT count(*) FROM outbox.event_state WHERE state = 'sent'"
        wait_until(lambda: sql.execute(query).fetchone() == (200,), interval=0.1)
        assert relay.term(25) == 0
        released.set()


def test_one_trace_runs_from_the_request_through_a_retry_to_the_consumer(db, kafka, relays):
    topic, requests = kafka.create_topic(), []

    def fail_once(_, headers, __):
        requests.append(headers["traceparent"])
        return 500 if len(requests) == 1 else 200

    with Collector() as collector, Server(fail_once) as receiver:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        command = [sys.executable, "-m", "tests.telemetry.shop", db, kafka.bootstrap_servers, topic]
        with subprocess.Popen(command, env=environment(env)) as shop:
            stream = {"type": "kafka", "topics": [topic]}
            stream["bootstrap_servers"] = kafka.bootstrap_servers
            crm = webhook(f"{receiver.url}/in-the-url", topic)
            config = {"database_url": db, "destinations": {"stream": stream, "crm": crm}}
            # The relay's own sampler would drop everything: the application's decision holds.
            own = {"OTEL_TRACES_SAMPLER": "parentbased_always_off", "OTEL_SERVICE_NAME": "relay-eu"}
            relay = relays.start(config, env=env | own)
            assert shop.wait(90) == 0
        wait_until(lambda: len(requests) == 2)
        assert relay.term() == 0

    def named(name):
        return [span for span in collector.spans if span.name == name]

    (request,), (create,) = named("POST /orders"), named(f"create {topic}")
    (process,), sends = named(f"process {topic}"), named(f"send {topic}")
    assert create.parent_span_id == request.span_id
    for span in [*sends, process]:
        assert (span.trace_id, span.parent_span_id) == (request.trace_id, create.span_id)
    assert all([link.span_id for link in span.links] == [create.span_id] for span in sends)
    assert {span.kind for span in sends} == {Span.SPAN_KIND_CLIENT}
    outcomes = [(a["messaging.system"], "error.type" in a) for a in map(attributes, sends)]
    assert sorted(outcomes) == [("kafka", False), ("webhook", False), ("webhook", True)]
    assert {attributes(span).get("server.address") for span in sends} == {None, "127.0.0.1"}
    assert len(set(requests)) == 1
    assert requests[0].startswith(f"00-{create.trace_id.hex()}-{create.span_id.hex()}-")

    sent = [metric for metric in collector.metrics if metric.name == "outbox.events.sent"][-1]
    totals = {attributes(point)["destination"]: point.as_int for point in sent.sum.data_points}
    assert totals == {"stream": 1, "crm": 1}
    assert "relay-eu" in {resource["service.name"] for resource in collector.resources}
    assert not re.search(b"private|in-the-url", collector.received)
