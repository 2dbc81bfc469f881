from datetime import UTC, datetime, timedelta
from itertools import pairwise, takewhile
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outbox.errors import ConfigError
from outbox.jobs.command import scheduled_time
from outbox.jobs.schedule import Schedule

QUARTER = timedelta(minutes=15)
# Havana and Santiago change at midnight; Lord Howe changes by half an hour.
CHANGES = {
    "America/New_York": ["2026-03-08", "2026-11-01"],
    "Europe/Berlin": ["2026-03-29", "2026-10-25"],
    "Europe/London": ["2026-03-29", "2026-10-25"],
    "America/Havana": ["2026-03-08", "2026-11-01"],
    "America/Santiago": ["2026-04-05", "2026-09-06"],
    "Australia/Lord_Howe": ["2026-04-05", "2026-10-04"],
}
changes = st.sampled_from([(tz, day) for tz, days in CHANGES.items() for day in days])
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def slots_around(schedule, day):
    start, end = utc(day) - timedelta(days=2), utc(day) + timedelta(days=2)
    return list(takewhile(lambda slot: slot <= end, schedule.slots_after(start)))


@pytest.mark.parametrize("tz", CHANGES)
@pytest.mark.parametrize("cron", ["30 1 * * *", "30 2 * * *", "0 0 * * *"])
def test_a_daily_job_runs_once_a_day_through_both_clock_changes(cron, tz):
    for day in CHANGES[tz]:
        slots = slots_around(Schedule(cron, tz), day)
        dates = [slot.astimezone(ZoneInfo(tz)).date() for slot in slots]
        assert len(dates) >= 3
        assert {later - earlier for earlier, later in pairwise(dates)} == {timedelta(days=1)}


def test_a_missing_time_runs_at_the_change_and_a_repeated_one_runs_first_time_round():
    assert Schedule("30 2 * * *", "Europe/Berlin").after(utc("2026-03-29")) == utc("2026-03-29T01")
    autumn = Schedule("30 2 * * *", "Europe/Berlin")
    assert autumn.after(utc("2026-10-25")) == utc("2026-10-25T00:30")
    assert autumn.slot_for(utc("2026-10-25T01:30")) == utc("2026-10-25T00:30")
    assert autumn.after(utc("2026-10-25T01:10")) == utc("2026-10-26T01:30")


@seeded
@given(changes, st.sampled_from([0, 30]), st.sampled_from([1, 2, 3, 6]))
def test_a_wildcard_schedule_follows_the_wall_clock(change, minute, every):
    tz, day = change
    moments = (utc(day) - timedelta(days=2) + QUARTER * n for n in range(1, 385))
    on_the_clock = [
        moment
        for moment in moments
        if (local := moment.astimezone(ZoneInfo(tz))).minute == minute and local.hour % every == 0
    ]
    assert slots_around(Schedule(f"{minute} */{every} * * *", tz), day) == on_the_clock


@settings(seeded, max_examples=400)
@given(
    changes,
    st.sampled_from(["0", "30", "0,30", "*/15", "15-45/15"]),
    st.sampled_from(["*", "0", "1", "2", "23", "0-3", "*/2"]),
    st.integers(-20 * 3600, 12 * 3600),
)
def test_every_moment_agrees_on_one_strictly_increasing_series(change, minute, hour, offset):
    tz, day = change
    schedule, moment = Schedule(f"{minute} {hour} * * *", tz), utc(day) + timedelta(seconds=offset)
    slots = slots_around(schedule, day)
    assert all(earlier < later for earlier, later in pairwise(slots))
    assert schedule.after(moment) == min(slot for slot in slots if slot > moment)
    assert schedule.latest(moment) == max(slot for slot in slots if slot <= moment)


@pytest.mark.parametrize(
    ("cron", "start", "slot"),
    [
        ("0 2 * * *", "2026-05-02T01:59:10", "2026-05-02T02:00"),
        ("0 2 * * *", "2026-05-02T01:55", "2026-05-01T02:00"),
        ("0 2 * * *", "2026-05-02T20:00", "2026-05-02T02:00"),
        ("* * * * *", "2026-05-02T01:59:57", "2026-05-02T02:00"),
        ("* * * * *", "2026-05-02T02:00:45", "2026-05-02T02:00"),
        ("@monthly", "2026-05-20", "2026-05-01"),
        ("0 0 29 2 ?", "2026-05-20", "2024-02-29"),
        ("0 0 13 * FRI", "2026-05-14", "2026-05-13"),
        ("0 0 13 * FRI", "2026-05-16", "2026-05-15"),
    ],
)
def test_a_start_a_little_early_or_late_belongs_to_its_slot(cron, start, slot):
    assert Schedule(cron).slot_for(utc(start)) == utc(slot)


@pytest.mark.parametrize("cron", ["", "* * *", "61 * * * *", "0 0 30 2 *", "@reboot"])
def test_a_bad_expression_is_refused(cron):
    with pytest.raises(ConfigError, match="cron expression"):
        Schedule(cron)


@pytest.mark.parametrize("tz", ["", "Mars/Olympus", "../etc", "Europe"])
def test_a_bad_zone_is_refused(tz):
    with pytest.raises(ConfigError, match="time zone"):
        Schedule("@daily", tz)


def test_only_a_plausible_job_name_gives_a_time():
    now = utc("2026-05-02T05:00")
    minutes = int(utc("2026-05-02T02:00").timestamp()) // 60
    assert scheduled_time(f"billing-{minutes}", now) == utc("2026-05-02T02:00")
    for name in ["billing-manual", "billing-20260502", f"billing-{minutes * 60}", "b-99999999"]:
        assert scheduled_time(name, now) is None
