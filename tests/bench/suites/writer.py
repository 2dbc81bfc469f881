"""What the application pays: emit, emit_many, the inbox and jobs."""

import asyncio
import functools
import re
import statistics
import subprocess
import time
import uuid

import psycopg
import sqlalchemy as sa

import outbox
from tests.bench.backlog import TOPIC, TYPE, payload
from tests.bench.contenders import Textbook
from tests.bench.registry import Result, benchmark
from tests.bench.servers import connect
from tests.bench.suites.support import forms
from tests.rig.postgres import database_name

WRITERS = 32
_VALUES = f"gen_random_uuid(), '{TOPIC}', :key, '{TYPE}', convert_to(:payload, 'UTF8')"
BARE_INSERT = f"INSERT INTO outbox (id, topic, key, type, payload) VALUES ({_VALUES})"
CONCURRENT = {
    "emit's INSERT": f"""
        INSERT INTO outbox.event (id, topic, key, type, payload, lane, content_type)
        VALUES ({_VALUES}, :lane, 'application/json')""",
    "SQL function": f"SELECT outbox.emit('{TOPIC}', :payload::text, key => :key, type => '{TYPE}')",
}
BARE_CLAIM = """INSERT INTO outbox.inbox (consumer, event_id) VALUES (%s, %s)
                ON CONFLICT DO NOTHING RETURNING true"""
BARE_LOOKUP = sa.text("SELECT state, result FROM outbox.job_run WHERE job = :job AND key = :key")


@benchmark("writer")
def writer(bench):
    """What writing costs the application, beside hand-written code"""
    with bench.database(install) as url:
        # Waiting for the disk is the same on both sides, and its noise would hide the difference.
        name = database_name(url)
        bench.postgres.execute(f"ALTER DATABASE {name} SET synchronous_commit = off")
        for form in forms.FORMS:
            if bench.wants(row := f"emit, {form}"):
                yield added_time(bench, url, row, *forms.FORMS[form])
        for row, measure in ("inbox.claim", claim), ("Skipping a completed job", skip):
            if bench.wants(row):
                yield Result(row, *measure(url, bench.size(700, 5)))
        bench.postgres.execute(f"ALTER DATABASE {name} RESET synchronous_commit")
        if bench.wants(f"{WRITERS} writers"):
            yield from concurrent(bench, url)
        if bench.wants("emit_many"):
            yield from many(bench, url)


def install(url):
    outbox.migrations.migrate(url, schema="outbox")
    with connect(url) as sql:
        sql.execute(f"{Textbook.tables}; CREATE TABLE orders (id bigserial PRIMARY KEY)")


def take_rows(url, table):
    with connect(url) as sql:
        (count,) = sql.execute(f"SELECT count(*) FROM {table}").fetchone()
        sql.execute(f"TRUNCATE {table}")
    return count


async def medians_us(times, *calls):
    """Time the calls in turn, so that any disturbance falls on all alike."""
    durations = [[] for _ in calls]
    for turn in range(times):
        for offset in range(len(calls)):
            which = (turn + offset) % len(calls)
            started = time.perf_counter()
            if asyncio.iscoroutine(outcome := calls[which]()):
                await outcome
            durations[which].append(1e6 * (time.perf_counter() - started))
    return [statistics.median(each) for each in durations]


def costs(ours, baseline):
    return {"Ratio": ours / baseline, "Ours, µs": ours, "Baseline, µs": baseline}


def added_time(bench, url, row, form, baseline_name, *writes):
    times = bench.size(1_000, 5)

    async def measure():
        async with form(url) as transact:
            calls = (functools.partial(transact, write) for write in (None, *writes))
            return await medians_us(times, *calls)

    neither, baseline, ours = asyncio.run(measure())
    assert take_rows(url, "outbox") == take_rows(url, "outbox.event") == times
    note = f"Time added to a transaction, against {baseline_name}"
    return Result(row, costs(ours - neither, baseline - neither), note)


def claim(url, times):
    with psycopg.connect(url) as connection:

        def ours():
            assert outbox.inbox.claim(connection, "sales", str(uuid.uuid4()))

        def bare():
            assert connection.execute(BARE_CLAIM, ["sales", str(uuid.uuid4())]).fetchone()

        figures = costs(*asyncio.run(medians_us(times, ours, bare)))
    assert take_rows(url, "outbox.inbox") == 2 * times
    return figures, "Time of the call, against the bare statement on psycopg"


def skip(url, times):
    engine, runs, queries = forms.engine_for(url), [], []

    def work(run):
        runs.append(run.attempt)
        return "done"

    def ours():
        assert outbox.once(engine, "refund", "7", work) == "done"

    def bare():
        with engine.connect() as connection:
            assert connection.execute(BARE_LOOKUP, {"job": "refund", "key": "7"}).one()

    ours()
    figures = costs(*asyncio.run(medians_us(times, ours, bare)))
    sa.event.listen(engine, "before_cursor_execute", lambda *_: queries.append(1))
    ours()
    engine.dispose()
    assert runs == [1] and queries, (runs, queries)
    return figures | {"Queries": len(queries)}, "Time of `once`, against one SELECT"


def concurrent(bench, url):
    bare = pgbench(bench, url, BARE_INSERT, "outbox")
    for name, statement in CONCURRENT.items():
        ours = pgbench(bench, url, statement, "outbox.event")
        figures = {"Ratio": ours / bare, "Ours, /s": ours, "Baseline, /s": bare}
        note = "Durable commits a second from pgbench, against a bare outbox table"
        yield Result(f"{WRITERS} writers, {name}", figures, note)


def pgbench(bench, url, statement, table):
    each, script = bench.size(500, 2), bench.folder / "writer.sql"
    script.write_text(
        "\\set key random(0, 999)\n\\set lane :key % 32\n"
        f"BEGIN;\n{forms.ORDER};\n{statement};\nCOMMIT;\n"
    )
    options = ["--no-vacuum", "--protocol=prepared", f"--client={WRITERS}", "--jobs=2"]
    options += [f"--transactions={each}", f"--define=payload={payload(0)}", f"--file={script}"]
    command = [bench.postgres.binaries / "pgbench", *options, url]
    done = subprocess.run(command, capture_output=True, text=True)
    assert take_rows(url, table) == WRITERS * each, done.stderr
    return float(re.search(r"tps = ([\d.]+)", done.stdout)[1])


def many(bench, url):
    events = bench.size(50_000, 100)
    (raw, _), (ours, peak) = (bulk(bench, url, how, events) for how in ("copy", "emit_many"))
    figures = {"Ratio": ours / raw, "Ours, /s": ours, "Baseline, /s": raw, "Peak RSS MB": peak}
    note = "Events a second, against binary COPY of ready-made rows into the same table"
    yield Result(f"emit_many, {events:,} events", figures, note)
    yield a_million(bench)


@functools.cache
def a_million(bench):
    events = bench.size(1_000_000, 200)
    with bench.database(install) as url:
        rate, peak = bulk(bench, url, "emit_many", events)
    figures = {"Ours, /s": rate, "Peak RSS MB": peak}
    return Result(f"emit_many, {events:,} events", figures, "One run")


def bulk(bench, url, how, events):
    """Return the rate and the peak memory."""
    process = bench.spawn("-m", "tests.bench.suites.support.bulk", url, how, events)
    assert process.wait(300) == 0, process.log
    assert take_rows(url, "outbox.event") == events
    seconds, peak = map(float, process.log.split())
    return events / seconds, peak
