"""How fast a backlog reaches its destination, and at what cost."""

import time
from contextlib import closing

import orjson
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from confluent_kafka.admin import OffsetSpec

from tests.bench.registry import Result
from tests.bench.servers import PARTITIONS
from tests.bench.usage import CpuMeter, resident_mb, wal_bytes

START_UP_LIMIT = 120
SAMPLE_INTERVAL = 0.04


def drain(bench, contender, backlog, *, time_cap=60):
    """Drain `backlog` into a new topic, check what arrived, and return the `Result`."""
    with contender.database(bench, backlog) as url, bench.topic() as topic:
        wal_before = wal_bytes(bench.postgres)
        with contender.running(bench, url, topic) as processes:
            figures, arrived = watch(
                bench,
                processes,
                lambda: high_watermarks(bench, topic),
                backlog.events,
                time_cap=time_cap,
                broker=bench.kafka.pid,
            )
            capped = arrived < backlog.events
            if capped:
                for process in processes:
                    process.kill()
                arrived = high_watermarks(bench, topic)
            events = min(arrived, backlog.events)
            # The mock keeps only the last few megabytes, so it can only be counted.
            checked = check_arrivals(bench, topic, events) if bench.broker == "real" else {}
            # The last events are recorded as sent a moment after they arrive.
            time.sleep(0.2)
            figures["WAL B/event"] = (wal_bytes(bench.postgres) - wal_before) / events
    note = "; ".join(filter(None, [contender.note, f"stopped after {time_cap} s" * capped]))
    return Result(contender.name, figures | checked | {"Backlog": backlog.events}, note)


def watch(bench, processes, count, total, *, time_cap=60, broker=None):
    """Follow `count()` from its first rise to `total`. Return the figures and the last count.

    Start-up is left out. `broker` is the id of the receiving process.
    """
    pids = [process.pid for process in processes]
    launched = time.monotonic()
    samples, meter, peak = [], None, 0.0
    while True:
        for process in processes:
            assert process.running, f"A contender exited:\n{process.log[-4000:]}"
        now, arrived = time.monotonic(), count()
        peak = max(peak, sum(map(resident_mb, pids)))
        if not arrived:
            assert now - launched < START_UP_LIMIT, f"Nothing came:\n{processes[0].log[-4000:]}"
            samples = [(now, 0)]
        elif meter is None:
            servers = {"postgres": [bench.postgres.process.pid], "broker": [broker] * bool(broker)}
            meter = CpuMeter(relay=pids, **servers)
            # A backlog that arrives all at once is timed from the sample before.
            samples = [(now, arrived)] if arrived < total else [*samples, (now, arrived)]
        else:
            samples.append((now, arrived))
        if meter and (arrived >= total or now - samples[0][0] > time_cap):
            break
        time.sleep(SAMPLE_INTERVAL)
    cpu = meter.seconds()
    events = max(arrived - samples[0][1], 1)
    halfway = [sample for sample in samples if sample[1] <= arrived / 2] or samples
    figures = {
        "Events/s": _rate(samples[0], samples[-1]),
        "Second half, events/s": _rate(halfway[-1], samples[-1]),
        "Relay CPU µs/event": cpu["relay"] / events * 1e6,
        "PostgreSQL CPU µs/event": cpu["postgres"] / events * 1e6,
        "Receiver's share of CPU, %": 100 * cpu["broker"] / (sum(cpu.values()) or 1),
        "Peak RSS MB": peak,
    }
    return figures, arrived


def _rate(first, last):
    return (last[1] - first[1]) / max(last[0] - first[0], SAMPLE_INTERVAL)


def high_watermarks(bench, topic):
    latest = {TopicPartition(topic, n): OffsetSpec.latest() for n in range(PARTITIONS)}
    requests = bench.kafka.admin.list_offsets(latest, request_timeout=60)
    return sum(request.result().offset for request in requests.values())


def consumer(bench, topic, **settings):
    quiet = {"group.id": "bench", "enable.auto.commit": False, "fetch.queue.backoff.ms": 1}
    reader = Consumer(bench.client() | quiet | settings)
    reader.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in range(PARTITIONS)])
    return closing(reader)


def check_arrivals(bench, topic, events):
    """Fail unless `events` different events are in the topic. Count repeats and late ones."""
    seen, latest = set(), {}
    records = late = 0
    progress_at = time.monotonic()
    with consumer(bench, topic) as reader:
        while len(seen) < events:
            assert time.monotonic() - progress_at < 30, f"Only {len(seen)} of {events} arrived"
            if fetched := reader.consume(1_000, 0.1):
                progress_at = time.monotonic()
            for record in fetched:
                assert not record.error(), record.error()
                key, n = record.key(), orjson.loads(record.value())["n"]
                records += 1
                if n in seen:
                    continue
                seen.add(n)
                if key is not None and n < latest.get(key, 0):
                    late += 1
                else:
                    latest[key] = n
    return {"Repeated": records - len(seen), "Out of order": late}
