"""The index-driven queries must agree with the `event_state` view, which defines each state."""

import random
from collections import Counter
from fnmatch import fnmatchcase

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from psycopg.rows import namedtuple_row

from outbox.errors import ConfigError
from outbox.relay.admin import Admin, Filter, selection
from outbox.relay.admin.filters import STATES
from tests.cli.shop import ALL_LANES, ranges

TOPICS = ["orders", "users.new", "a_b", "axb", "lost"]
KEYS = ["1", "2", "it's %", ""]
UNFINISHED = ["pending", "retrying", "waiting", "scheduled", "dead", "in_doubt"]


def scramble(shop, rng):
    destinations = [
        shop.destination("crm", "orders", "a_b"),
        shop.destination("all", "*ers*", "a*"),
    ]
    seqs = [
        shop.event(
            rng.choice(TOPICS),
            rng.choice([*KEYS, None]),
            lane=rng.choice([0, 1, 31]),
            type=rng.choice(["x.made", "x.lost", None]),
            created_at=shop.now(f"-{rng.randrange(1, 9)}h").replace(second=0, microsecond=0),
            deliver_at=rng.choice([None, None, None, shop.now("1d"), shop.now("-1d")]),
        )
        for _ in range(150)
    ]
    for destination in destinations:
        for lanes in (1, 2, 2**31 + 1, ALL_LANES):
            shop.receipt(destination, rng.sample(seqs, 40), lanes)
    routed = "SELECT destination_id, seq FROM outbox.event_state WHERE destination IS NOT NULL"
    for destination, seq in rng.sample(sorted(shop.sql.execute(routed)), 70):
        shop.delivery(destination, seq, rng.choice([*UNFINISHED, "sending", "sent", "discarded"]))
    shop.sql.execute(
        "INSERT INTO outbox.unrouted (seq, dismissed_at) "
        "SELECT seq, now() FROM outbox.event WHERE topic = 'lost' AND seq % 3 = 0"
    )
    return (
        shop.sql.cursor(row_factory=namedtuple_row).execute("TABLE outbox.event_state").fetchall()
    )


def matches(row, where):
    return all(
        [
            not where.destinations or row.destination in where.destinations,
            not where.topics or any(fnmatchcase(row.topic, topic) for topic in where.topics),
            not where.types or any(fnmatchcase(row.type or "", type) for type in where.types),
            not where.keys or row.key in where.keys,
            not where.ids or row.id in where.ids,
            not where.states or row.state in where.states,
            not where.since or row.created_at >= where.since,
            not where.until or row.created_at < where.until,
        ]
    )


def test_every_filter_finds_what_the_view_holds_once_and_in_order(shop, admin, monkeypatch):
    monkeypatch.setattr(selection, "_FIRST_BATCH", 3)
    rows = scramble(shop, random.Random(4))
    times = sorted({row.created_at for row in rows})

    def some(values, most=2):
        return st.just([]) | st.lists(st.sampled_from(values), max_size=most)

    @seed(4)
    @settings(max_examples=100, deadline=None, database=None, suppress_health_check=HealthCheck)
    @given(
        st.builds(
            Filter,
            destinations=some(["crm", "all"]),
            topics=some([*TOPICS, "*ers*"]),
            keys=some(KEYS),
            types=some(["x.*", "x.made"], 1),
            ids=st.just([]) | some([row.id for row in rows[:20]], 9),
            states=some(STATES, 4),
            since=st.none() | st.sampled_from(times[:3]),
            until=st.none() | st.sampled_from(times[4:]),
        ),
        st.booleans(),
    )
    def agree(where, newest_first):
        expected = Counter((r.seq, r.destination, r.state) for r in rows if matches(r, where))
        listed = list(admin.events(where, newest_first=newest_first))
        selected = admin.execute(*selection.selection(admin, where)).fetchall()
        for found in (listed, selected):
            assert Counter((r.seq, r.destination, r.state) for r in found) == expected
        orders = [[row.seq for row in listed], [(row.created_at, row.seq) for row in listed]]
        assert any(order == sorted(order, reverse=newest_first) for order in orders)

    agree()


@pytest.mark.parametrize("number", range(3))
def test_status_counts_what_the_view_holds(shop, admin, number):
    counts = Counter((row.destination, row.state) for row in scramble(shop, random.Random(number)))
    status = admin.status()
    assert status.unrouted == counts[None, "unrouted"] > 0
    for name, destination in status.destinations.items():
        assert {s: getattr(destination, s) for s in UNFINISHED} == {
            s: counts[name, s] for s in UNFINISHED
        }


def test_an_event_written_under_an_old_receipt_is_pending(shop, admin):
    crm = shop.destination("crm", "orders")
    shop.receipt(crm, range(100))
    seq = shop.event()
    assert admin.status().destinations["crm"].pending == 1
    assert [event.seq for event in admin.events(Filter(states=["pending"]))] == [seq]


def test_a_replays_dead_and_unread_events_can_be_found(shop, admin):
    crm = shop.destination("crm", "orders")
    failed, unread = shop.event(key="1"), shop.event(key="2")
    shop.receipt(crm, [failed, unread])
    replay = shop.insert("replay", "id", destination=crm)
    shop.insert("replay_part", replay=replay, part=1, seqs=ranges([unread]))
    shop.delivery(crm, failed, "dead", replay=replay)

    status = admin.status().destinations["crm"]
    assert (status.dead, status.replaying, status.oldest_pending_seconds) == (1, 1, None)
    assert [(e.seq, e.replay) for e in admin.events(Filter(states=["dead"]))] == [(failed, replay)]
    story = admin.show(shop.ids[unread])
    assert [(d.replay, d.state) for d in story.deliveries] == [(0, "sent"), (replay, "pending")]


@pytest.mark.parametrize("analyzed", [True, False])
def test_looking_reads_few_rows_of_a_long_log(shop, admin, analyzed):
    shop.sql.execute("ALTER TABLE outbox.event SET (autovacuum_enabled = false)")
    crm = shop.destination("crm", "orders")
    shop.sql.execute(
        "INSERT INTO outbox.event (id, lane, topic, key) "
        "SELECT gen_random_uuid(), n % 32, 'orders', n % 3 FROM generate_series(1, 60000) n"
    )
    shop.insert("receipt", destination=crm, lanes=ALL_LANES, seqs="{[0,59991)}", at=shop.now())
    shop.sql.execute(
        "UPDATE outbox.housekeeping SET surveyed = '{[0,60001)}', surveyed_at = clock_timestamp()"
    )
    shop.delivery(crm, 59_000, "dead")
    if analyzed:
        shop.sql.execute("ANALYZE")
    middle = "SELECT id, created_at FROM outbox.event WHERE seq = 30000"
    event_id, time = shop.sql.execute(middle).fetchone()
    filters = [Filter(), Filter(keys=["1"]), Filter(keys=["absent"]), Filter(since=time)]
    filters += [Filter(destinations=["crm"])]
    filters += [Filter(states=[state]) for state in STATES]

    with admin.transaction():
        assert admin.status().destinations["crm"].pending == 10
        admin.show(event_id)
        for where in filters:
            next(admin.events(where), None)
        read = admin.scalar(
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables "
            "WHERE relname = 'event'"
        )
    assert 0 < read < 10_000


def test_the_api_works_through_a_transaction_pooler(db, troubled, pgbouncer):
    with Admin.connect(pgbouncer(db).url) as admin:
        assert admin.status().destinations["crm"].dead == 1
        (dead,) = admin.events(Filter(states=["dead"]))
        assert admin.show(dead.id).payload == b'{"id": 7}'


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"keys": "7"}, "as a list"), ({"states": ["ded"]}, "Did you mean dead")],
)
def test_a_wrong_filter_is_refused(fields, message):
    with pytest.raises(ConfigError, match=message):
        Filter(**fields)


def test_a_backlog_is_estimated_only_beyond_the_limit(admin, shop):
    crm = shop.destination("crm", "orders")
    shop.receipt(crm, [shop.event() for _ in range(30)])
    shop.event(created_at=shop.now("-1h"))
    for topic in ["orders", "other"] * 50 + ["other"] * 100:
        shop.event(topic)

    def backlog(limit):
        found = admin.status(exact_up_to=limit).destinations["crm"]
        assert found.oldest_pending_seconds >= 3_600
        return found.pending

    assert backlog(None) == backlog(52) == 51
    assert backlog(21) == round(21 / 40 * 201)
    assert [admin.status(exact_up_to=limit).unrouted for limit in (None, 52, 21)] == [150, 150, 0]
