"""Retention and replay judge whole batches at once. They must agree with the `event_state` view."""

from collections import Counter
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from outbox.relay.admin import Filter
from outbox.relay.retention import events, receipts, unrouted
from outbox.relay.retention.periods import Periods
from tests.repair.tables import ALL_LANES, DAY, Tables

SEQS = st.integers(1, 12)
SOME_SEQS = st.sets(SEQS).map(sorted) | st.just(range(13))
DESTINATION = st.integers(0, 1)
EVEN_LANES = 0x55555555
# Events are 10 days old, so a receipt of 11 days is what a rewound sequence leaves.
RECEIPT_AGES = st.sampled_from([9 * DAY, 9 * DAY + 1, 8 * DAY, 11 * DAY])

WORLDS = st.fixed_dictionaries(
    {
        "events": st.dictionaries(SEQS, st.sampled_from(["a", "b", "c"]), min_size=4),
        "routes": st.lists(
            st.tuples(DESTINATION, st.sampled_from(["a", "b", "*"]), st.sampled_from([0, 6])),
            min_size=1,
            max_size=3,
        ),
        "receipts": st.lists(
            st.tuples(
                DESTINATION,
                SOME_SEQS,
                st.sampled_from([ALL_LANES, EVEN_LANES, ALL_LANES - EVEN_LANES]),
                RECEIPT_AGES,
            ),
            min_size=2,
            max_size=7,
        ),
        "deliveries": st.lists(
            st.tuples(
                DESTINATION,
                SEQS,
                st.sampled_from(["sent", "discarded", "dead", "waiting", "sending"]),
                st.sampled_from([0, 0, 7]),
            ),
            max_size=4,
        ),
        "dismissed": st.sets(SEQS, max_size=3),
    }
)
quick = settings(
    max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(events, "BATCH_EVENTS", 5)
    monkeypatch.setattr(unrouted, "BATCH_SURVEYED", 3)
    monkeypatch.setattr(receipts, "BATCH_RECEIPTS", 4)


@contextmanager
def built(admin, world):
    with admin.connection.transaction(force_rollback=True):
        admin.execute("SET LOCAL jit = off")
        tables = Tables(admin.connection)
        ids = [tables.destination("first"), tables.destination("second")]
        for seq, topic in world["events"].items():
            tables.events([seq], topic)
        for destination, pattern, start in world["routes"]:
            tables.route(ids[destination], pattern, start)
        for destination, seqs, lanes, age in world["receipts"]:
            tables.receipt(ids[destination], seqs, lanes=lanes, age=age)
        for destination, seq, state, replay in world["deliveries"]:
            tables.deliveries(ids[destination], [seq], state, replay=replay)
        admin.execute(
            "INSERT INTO outbox.unrouted (seq, dismissed_at)"
            " SELECT seq, now() - interval '9 days' FROM outbox.event WHERE seq = ANY (%(seqs)s)",
            {"seqs": list(world["dismissed"])},
        )
        yield tables


def view(tables):
    return tables.connection.execute(
        "SELECT seq, destination, state FROM outbox.event_state ORDER BY 1, 2"
    ).fetchall()


@quick
@given(WORLDS)
def test_exactly_the_finished_events_are_pruned(admin, world):
    with built(admin, world) as tables:
        unfinished = "state NOT IN ('sent', 'discarded')"
        kept = tables.column(
            f"SELECT seq FROM outbox.event_state WHERE {unfinished}"
            f" UNION SELECT seq FROM outbox.delivery WHERE {unfinished} ORDER BY 1"
        )
        before = view(tables)
        admin.prune(Periods(7 * DAY, DAY, DAY))
        assert tables.seqs() == kept
        assert view(tables) == [row for row in before if row[0] in kept]
        assert {*tables.seqs("delivery"), *tables.seqs("unrouted")} <= set(kept)


@quick
@given(WORLDS)
def test_the_unrouted_events_are_exact_at_every_step_of_the_survey(admin, world):
    def survey_and_compare():
        more = True
        while more:
            compare()
            more = unrouted.survey(admin)
        compare()

    def compare():
        expected = [seq for seq, _, state in view(tables) if state == "unrouted"]
        assert tables.seqs("unrouted_event") == expected

    with built(admin, world) as tables:
        survey_and_compare()
        tables.events(set(range(1, 13)) - world["events"].keys(), "c", age=0)  # Rewound.
        survey_and_compare()
        admin.execute(
            "UPDATE outbox.route SET ended_at = clock_timestamp(), seqs = '{{[0,4)}}'"
            " WHERE id = (SELECT min(id) FROM outbox.route)"
        )
        survey_and_compare()
        tables.route(tables.destination("third"), "c")
        survey_and_compare()


@quick
@given(WORLDS)
def test_status_counts_exactly_the_pending_events(admin, world):
    # Status looks for a rewind only since the latest receipt. The audit finds any other.
    world = world | {"receipts": [r for r in world["receipts"] if r[3] < 10 * DAY]}
    world |= {"deliveries": [d for d in world["deliveries"] if not d[3]]}
    with built(admin, world) as tables:
        tables.events(set(range(1, 15)) - world["events"].keys(), "a", age=0)  # Rewound.
        expected = Counter(name for _, name, state in view(tables) if state == "pending")
        found = {name: each.pending for name, each in admin.status().destinations.items()}
        assert Counter(found) == expected


@quick
@given(WORLDS)
def test_merging_receipts_changes_no_lanes_ranges_and_no_events_state(admin, world):
    def facts():
        return view(tables), [
            tables.connection.execute(query).fetchall()
            for query in (
                "SELECT DISTINCT destination, lane, seq FROM outbox.receipt,"
                " generate_series(0, 31) lane, generate_series(0::bigint, 13) seq"
                " WHERE seqs @> seq AND (lanes >> lane) & 1 = 1 ORDER BY 1, 2, 3",
                "SELECT destination, sum(sent), max(acknowledged_at), max(at)"
                " FROM outbox.receipt GROUP BY 1 ORDER BY 1",
            )
        ]

    with built(admin, world) as tables:
        admin.execute("DELETE FROM outbox.event WHERE seq < 8")
        before = facts()
        while receipts.merge_by_minute(admin)[1]:
            pass
        while receipts.fold_emptied(admin, 7 * DAY)[1]:
            pass
        assert facts() == before


@quick
@given(WORLDS)
def test_a_replay_takes_what_was_sent_and_nothing_that_is_still_to_come(admin, world):
    # A relay's audit has found any rewound sequence, and replay then refuses.
    world = world | {"receipts": [r for r in world["receipts"] if r[3] < 10 * DAY]}
    with built(admin, world) as tables:
        rows = view(tables)
        patterns = {pattern for destination, pattern, _ in world["routes"] if destination == 0}
        own = {seq: state for seq, destination, state in rows if destination == "first"}
        elsewhere = {seq for seq, destination, _ in rows if destination == "second"}
        expected = [
            seq
            for seq, topic in sorted(world["events"].items())
            if patterns & {topic, "*"}
            if own.get(seq) == "sent" or (seq not in own and seq in elsewhere)
        ]
        admin.execute("DELETE FROM outbox.delivery WHERE replay <> 0")
        where = Filter(destinations=["first"], states=["sent"])
        assert admin.plan_replay(where).count == len(expected)
        admin.replay(where)
        assert tables.to_replay() == expected
