"""The rendered pods' own commands, environment and configuration, against real servers."""

import json
import os
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
import yaml

import outbox
from outbox.relay.config import load_config
from outbox.relay.demo.process import Scratch, reserve_port
from tests.deploy.chart import render
from tests.deploy.image import Image
from tests.deploy.node import Node
from tests.rig import wait_until
from tests.rig.docs import ROOT
from tests.telemetry.clients import Scrape

KEYS = 64


def write_until(stop, url, topic):
    """Return how many rounds were written, each with one event for every key."""
    rounds = 0
    writer = outbox.Outbox(schema="shop-events")
    with psycopg.connect(url) as connection:
        while not stop.wait(0.03):
            writer.emit_many(
                connection, [outbox.Event(topic, rounds, key=str(key)) for key in range(KEYS)]
            )
            connection.commit()
            rounds += 1
    return rounds


@pytest.mark.timeout(600)
def test_an_install_and_a_rolling_upgrade_under_load_deliver_each_event_once_in_order(
    blank_db, kafka
):
    topic, port = kafka.create_topic(), reserve_port()
    stream = {"topics": [topic], "bootstrap_servers": "${BROKERS}"}
    values = {
        "config": {"schema": "shop-events", "destinations": {"stream": stream}},
        "listen": {"host": "${POD_IP}", "port": port},
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "envFrom": [{"secretRef": {"name": "kafka"}}],
    }
    first = render(values=values)
    second = render(values=values | {"config": values["config"] | {"retention": "3d"}})
    secrets = {"outbox-database": {"url": blank_db}, "kafka": {"BROKERS": kafka.bootstrap_servers}}

    def migrate(release):
        # Hooks run before the release's ConfigMap exists.
        assert node.start([], release.find("Job", "migrate")).wait() == 0

    def start(release):
        return node.start(release, release.find("Deployment"))

    def wait_until_ready(pod):
        for probe in ("startup", "readiness", "liveness"):
            wait_until(lambda probe=probe: pod.probe(probe), 90, interval=0.1)
        assert Path(f"/proc/{pod.pid}").stat().st_uid != 0
        return pod

    def wait_until_sending(pod):
        sent = "outbox_events_sent_total"
        wait_until(lambda: sum(Scrape(f"{pod.ip}:{port}").values(sent)), 60, interval=0.2)

    stop = threading.Event()
    with (
        closing(Scratch("image")) as folder,
        Node(Image.build(folder.path), secrets) as node,
        ThreadPoolExecutor() as pool,
    ):
        migrate(first)
        load = pool.submit(write_until, stop, blank_db, topic)
        try:
            replicas = first.find("Deployment")["spec"]["replicas"]
            old_pods = list(pool.map(wait_until_ready, [start(first) for _ in range(replicas)]))
            for pod in old_pods:
                wait_until_sending(pod)
            migrate(second)
            for pod in old_pods:
                replacement = wait_until_ready(start(second))
                assert pod.delete() == 0
                wait_until_sending(replacement)
        finally:
            stop.set()
        rounds = load.result()
        kafka.wait_for(topic, rounds * KEYS)
        assert [pod.delete() for pod in node.pods if pod.running] == [0] * replicas
        lines = [json.loads(line) for pod in old_pods for line in pod.log.splitlines()]
        assert {line["level"] for line in lines} == {"info"}

    arrived = {}
    for record in kafka.read(topic):
        arrived.setdefault(int(record.key()), []).append(int(record.value()))
    assert arrived == {key: list(range(rounds)) for key in range(KEYS)}


def test_a_cronjob_started_twice_for_one_slot_runs_its_command_once(db, tmp_path):
    runs = tmp_path / "runs"
    job = {"command": ["sh", "-c", f"echo ran >> {runs}"]}
    release = render("jobs", {"cronJobs": {"nightly-report": job}})
    cronjob = release.find("CronJob", "cronjob")
    # In minutes, as in a Job's name. It falls in that day's slot in summer and winter alike.
    noon = (int(time.time()) // 86_400 - 3) * 1440 + 720
    with Node(Image.of_this_checkout(), {"outbox-database": {"url": db}}) as node:
        for minute, total in [(noon, 1), (noon, 1), (noon + 1440, 2)]:
            name = f"{cronjob['metadata']['name']}-{minute}"
            assert node.start(release, cronjob, name).wait() == 0
            assert runs.read_text().count("ran") == total


def test_the_scheduler_serves_the_module_and_stops_cleanly(db, sql, tmp_path):
    (tmp_path / "shop_jobs.py").write_text(
        'import outbox\n\n@outbox.job("tidy", cron="0 3 * * *")\ndef tidy(run): ...\n'
    )
    path = {"name": "PYTHONPATH", "value": f"{ROOT}{os.pathsep}{tmp_path}"}
    release = render("jobs", {"scheduler": {"module": "shop_jobs", "env": [path]}})
    with Node(Image.of_this_checkout(), {"outbox-database": {"url": db}}) as node:
        pod = node.start(release, release.find("Deployment", "scheduler"))
        wait_until(lambda: sql.execute("SELECT FROM outbox.job WHERE name = 'tidy'").rowcount)
        assert pod.delete() == 0


def test_the_keda_query_counts_what_more_relays_could_send(db, sql, kafka, relays):
    release = render("monitoring", {"keda": {"backlogPerReplica": 50}})
    query = release.find("ScaledObject")["spec"]["triggers"][0]["metadata"]["query"]
    topic = kafka.create_topic()
    stream = {"type": "kafka", "topics": [topic], "bootstrap_servers": kafka.bootstrap_servers}

    def backlog_after_writing(topic, count):
        with sql.transaction():
            outbox.emit_many(sql, [outbox.Event(topic, n, key=str(n)) for n in range(count)])
        return sql.execute(query).fetchone()[0]

    assert backlog_after_writing(topic, 100) == 0  # No destination is recorded yet.
    relays.drain({"database_url": db, "destinations": {"stream": stream}})
    assert backlog_after_writing("routed-nowhere", 20) == 0
    assert backlog_after_writing(topic, 70) == 70
    assert backlog_after_writing(topic, 400) == 6 * 50
    sql.execute("UPDATE outbox.destination SET paused_at = now()")
    assert sql.execute(query).fetchone() == (0,)


def test_the_relay_accepts_the_compose_files_configuration(tmp_path):
    compose = yaml.safe_load((ROOT / "compose.yaml").read_text())
    relay, text = compose["services"]["relay"], compose["configs"]["outbox"]["content"]
    (tmp_path / "outbox.toml").write_text(text)
    url = relay["environment"]["OUTBOX_DATABASE_URL"]
    config = load_config(tmp_path / "outbox.toml", database_url=url)
    assert config.shutdown_timeout < int(relay["stop_grace_period"].removesuffix("s"))
    broker = tomllib.loads(text)["destinations"]["stream"]["bootstrap_servers"]
    assert broker in compose["services"]["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
