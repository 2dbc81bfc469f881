import time
from datetime import UTC, datetime

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from outbox.errors import ConfigError
from outbox.relay.cli.times import format_duration, format_time, parse_time

NOW = datetime(2027, 1, 2, 23, 30, tzinfo=UTC)


@pytest.fixture(autouse=True)
def _in_berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("typed", "utc"),
    [
        ("2h", "2027-01-02 21:30"),
        ("1h30m ago", "2027-01-02 22:00"),
        ("-7 days", "2026-12-26 23:30"),
        ("now", "2027-01-02 23:30"),
        ("today", "2027-01-02 23:00"),
        ("Yesterday", "2027-01-01 23:00"),
        ("yesterday 9:30", "2027-01-02 08:30"),
        ("00:15", "2027-01-02 23:15"),
        ("2027-01-02", "2027-01-01 23:00"),
        ("2026-07-01 12:00", "2026-07-01 10:00"),
        ("2027-01-02T09:30-05:00", "2027-01-02 14:30"),
        ("2027-01-02 09:30:00 +0530", "2027-01-02 04:00"),
        ("2027-01-02t09:30z", "2027-01-02 09:30"),
        (" 2027-01-02 09:30 UTC ", "2027-01-02 09:30"),
    ],
)
def test_times_are_read_as_people_type_them(typed, utc):
    assert parse_time(typed, NOW) == datetime.fromisoformat(f"{utc}Z")


@pytest.mark.parametrize(
    "typed",
    ["", "2", "1M", "01/02/2027", "2027-13-01", "25:00", "99999999999w", "2027-01-02+01:00"],
)
def test_an_unclear_time_is_refused(typed):
    with pytest.raises(ConfigError, match="is not a time"):
        parse_time(typed, NOW)


@pytest.mark.parametrize("typed", ["2026-10-25 02:30", "2026-03-29 02:30"])
def test_a_local_time_at_a_clock_change_needs_an_offset(typed):
    with pytest.raises(ConfigError, match="Add an offset"):
        parse_time(typed, NOW)


@seed(1)
@settings(database=None, deadline=None, suppress_health_check=HealthCheck)
@given(st.integers(0, 4_000_000_000))
def test_a_shown_time_can_be_typed_back(seconds):
    moment = datetime.fromtimestamp(seconds, UTC)
    assert parse_time(format_time(moment)) == moment


def test_durations_show_their_two_largest_units():
    shown = [format_duration(seconds) for seconds in (None, -1, 59.9, 60, 11_100, 90_000)]
    assert shown == ["-", "0s", "59s", "1m00s", "3h05m", "1d01h"]
