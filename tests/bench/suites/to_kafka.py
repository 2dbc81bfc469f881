"""From PostgreSQL to Kafka, beside the peers."""

import signal
import threading
import time

from tests.bench.backlog import Backlog
from tests.bench.contenders import Bare, Debezium, Ours, Pgqueuer, Textbook, Txoutbox
from tests.bench.drain import drain
from tests.bench.latency import probe
from tests.bench.registry import Result, benchmark
from tests.bench.servers import connect
from tests.rig import wait_until


def can_run(bench, contender):
    return bench.wants(contender.name) and (bench.broker == "real" or contender.works_on_mock)


def drain_each(bench, *entries):
    for contender, events in entries:
        if can_run(bench, contender):
            result = drain(bench, contender, Backlog(bench.size(events, 3_000)), time_cap=30)
            if isinstance(contender, Ours):
                assert not result.figures.get("Repeated"), result
                assert not result.figures.get("Out of order"), result
            yield result


@benchmark("drain")
def head_to_head(bench):
    """A backlog of 256-byte events with 1,000 keys, drained by one process"""
    return drain_each(
        bench,
        (Ours(), 1_000_000),
        (Textbook(1_000), 500_000),
        (Textbook(20_000), 1_000_000),
        (Debezium(), 1_000_000),
        (Pgqueuer(), 50_000),
        (Txoutbox(), 50_000),
        (Bare(), 1_000_000),
    )


@benchmark("textbook", by_default=False)
def textbook_batches(bench):
    """The textbook loop at each batch size"""
    sizes = (100, 1_000, 5_000, 10_000, 20_000)
    return drain_each(bench, *((Textbook(batch), 500_000) for batch in sizes))


@benchmark("exactly-once")
def exactly_once(bench):
    """The same backlog with and without `exactly_once`"""
    transactional = Ours("outbox-relay, exactly_once", {"exactly_once": True})
    return drain_each(bench, (Ours(), 1_000_000), (transactional, 1_000_000))


def latency(bench, rate):
    direct = Bare()
    direct.name, direct.note = "Direct produce()", "The floor: broker and consumer, no database"
    peers = [Debezium(for_latency=True), Txoutbox(for_latency=True), Pgqueuer(), Textbook(1_000)]
    for contender in [Ours(), *peers, direct]:
        if can_run(bench, contender):
            with probe(bench, contender) as running:
                # A JVM needs thousands of events to compile its hot path.
                running.delays_ms(running.send(2_000, bench.size(5, 0.02)))
                running.send(rate, bench.size(2, 0.1))
                figures = running.measure(rate, bench.size(8, 0.2))
            yield Result(contender.name, figures, contender.note)


@benchmark("latency-200")
def light_load(bench):
    """Commit to consumer at 200 events a second, one to a transaction"""
    return latency(bench, 200)


@benchmark("latency-2000")
def heavy_load(bench):
    """Commit to consumer at 2,000 events a second, one to a transaction"""
    return latency(bench, 2_000)


@benchmark("idle")
def idle(bench):
    """An idle minute, and the first event after it"""
    seconds = bench.size(60, 1)
    with probe(bench, Ours()) as running:
        transactions, cpu = running.transactions(), running.cpu_meter()
        time.sleep(seconds)
        percent, polls = cpu.percent_of_a_core(), running.transactions() - transactions
        (delay,) = running.delays_ms(running.send(1, 1))
    figures = {
        "First event ms": delay,
        "Relay CPU, % of a core": percent["relay"],
        "PostgreSQL CPU, % of a core": percent["postgres"],
        "Relay transactions/s": polls / seconds,
    }
    yield Result("outbox-relay", figures)


@benchmark("takeover")
def takeover(bench):
    """One of two relays is stopped while 200 events a second flow"""
    for row, number in ("kill -9", signal.SIGKILL), ("SIGTERM", signal.SIGTERM):
        if bench.wants(row):
            with probe(bench, Ours(relays=2)) as running:
                yield Result(row, stop_one_relay(running, number))


def stop_one_relay(running, number):
    shares = "SELECT count(*) FROM outbox.lane JOIN outbox.lease ON token = owner GROUP BY owner"
    numbers, taken_over = [], threading.Event()

    def write():
        while not taken_over.is_set():
            numbers.extend(running.send(200, 0.1))

    writer = threading.Thread(target=write)
    with connect(running.url) as sql:
        wait_until(lambda: sql.execute(shares).fetchall() == [(16,), (16,)], 60)
        writer.start()
        try:
            wait_until(lambda: len(numbers) >= 200)
            stopped = time.monotonic()
            running.processes[0].send(number)
            wait_until(lambda: sql.execute(shares).fetchall() == [(32,)], 60)
            seconds = time.monotonic() - stopped
        finally:
            taken_over.set()
            writer.join()
    return {
        "Until the other holds every lane, s": seconds,
        "Longest delay of an event, s": max(running.delays_ms(numbers)) / 1000,
    }
