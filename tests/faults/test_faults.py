"""A short run of the fault harness, and proof that it sees real bugs."""

import pytest

from tests.faults import checker
from tests.faults.plan import LEASE, Plan, links
from tests.faults.run import run
from tests.faults.world import linked_kafka


@pytest.mark.timeout(400)
def test_every_guarantee_holds_under_a_short_run_of_faults(tmp_path):
    relay_faults = [
        "kill relay after an ack",
        "stop relay before a send",
        "term relay during a send",
        "kill relay during a send",
    ]
    tracks = [
        relay_faults,
        ["crash postgres", "promote standby"],
        links("database"),
        links("kafka") + links("http"),
        ["change route", "replay", "pause", "change route", "prune", "change route"],
    ]
    plan = Plan(
        seed=1, seconds=10, tracks=tracks, events=20_000, brokers=1, pooled=True, patience=60
    )
    with linked_kafka(plan.brokers) as kafka:
        result = run(plan, tmp_path, kafka)

    assert not result.violations, f"{result}\nThe logs are in {tmp_path}"
    assert result.faults.keys() >= set(relay_faults)
    assert result.events > 20_000


def run_with(bug, fault, folder, **options):
    plan = Plan(seed=1, seconds=5, tracks=[[fault] * 2], bug=bug, **{"relays": 1} | options)
    return run(plan, folder).violations


def test_the_harness_catches_marking_before_acknowledgement(tmp_path):
    found = run_with("mark_before_acknowledgement", "cut http link", tmp_path, misbehaviour=0.05)
    assert ("webhook", checker.LOST) in found, str(found)
    assert ("keyed", checker.LOST) not in found, str(found)


def test_the_harness_catches_closing_holes_on_a_timeout(tmp_path):
    found = run_with("close_holes_on_a_timeout", "prune", tmp_path, late_commits=0.3)
    assert ("webhook", checker.LOST) in found, str(found)


def test_the_harness_catches_a_relay_without_fencing(tmp_path):
    # Two owners of a lane may never let the backlog drain, which is not worth waiting for.
    options = {"relays": 2, "pauses": [LEASE + 2], "patience": 60, "stall": 3, "longest_drain": 15}
    found = run_with("no_fencing", "stop relay before a send", tmp_path, **options)
    assert ("keyless", checker.TWICE) in found, str(found)


def test_the_harness_catches_a_new_idempotency_key_on_retry(tmp_path):
    found = run_with("new_key_on_retry", "deafen http link", tmp_path, misbehaviour=0.15)
    assert ("keyed", checker.TWICE) in found, str(found)
