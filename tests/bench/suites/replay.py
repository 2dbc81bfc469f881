"""A replay, beside the first delivery of the same events."""

import time
from contextlib import suppress

import psutil

from tests.bench.contenders import Ours
from tests.bench.drain import high_watermarks
from tests.bench.registry import Result, benchmark
from tests.bench.suites.support import log
from tests.bench.suites.support.rounds import own_rounds
from tests.bench.usage import resident_mb


@benchmark("replay")
@own_rounds
def replay(bench):
    """A million events sent for the first time, and then replayed"""
    events = bench.size(1_000_000, 2_000)
    with log.database(bench, events) as url:
        for _ in range(bench.runs):
            with log.drained(bench, Ours(), url, events) as (live, relay, topic):
                figures = send_again(bench, url, relay, topic, events)
            yield Result("Live drain", live)
            ratios = {
                "Of the live rate": figures["Events/s"] / live["Events/s"],
                "The same, from the command's start": events
                / figures["Seconds"]
                / live["Events/s"],
            }
            yield Result("Replay", figures | ratios)
            log.unsend(url)


def send_again(bench, url, relay, topic, events):
    started, memory = time.monotonic(), []
    options = ["--database-url", url, "--destination", "stream", "--yes", "--wait"]
    command = bench.spawn("-m", "outbox", "replay", *options)

    def replayed():
        assert command.running or command.wait() == 0, command.log
        with suppress(psutil.NoSuchProcess):
            memory.append(resident_mb(command.pid))
        return high_watermarks(bench, topic) - events

    try:
        figures = log.follow(bench, [relay], replayed, events)
        seconds = time.monotonic() - started
        assert command.wait() == 0, command.log
    finally:
        command.kill()
    assert replayed() == events, "Some events were replayed twice"
    return figures | {"Seconds": seconds, "Command's peak RSS MB": max(memory)}
