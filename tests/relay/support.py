from collections import Counter

import psycopg

import outbox
from tests.rig import wait_until

QUICK_RETRY = {"initial_delay": "20ms", "max_delay": "100ms", "max_attempts": 3}


def config(url, lease="3s", settings=None, **destinations):
    return {"database_url": url, "lease": lease, "destinations": destinations} | (settings or {})


def emit(url, numbers, *, topic="orders", keys=1, **options):
    """Commit one event for each number. Its key is the number modulo `keys`, or `keys` itself."""
    with psycopg.connect(url) as connection:
        events = (
            outbox.Event(topic, n, key=str(n % keys) if isinstance(keys, int) else keys, **options)
            for n in numbers
        )
        outbox.emit_many(connection, events)


def query(url, statement, parameters=None):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.rownumber is not None else None


def states(url, destination=None):
    rows = query(url, "SELECT destination, state FROM outbox.event_state")
    return Counter(state for name, state in rows if destination in (None, name))


def wait_for_states(url, destination=None, timeout=30, **expected):
    wait_until(lambda: states(url, destination), timeout, matches=lambda found: found == expected)


def lanes_by_relay(url):
    """How many lanes each live relay holds, by process id."""
    rows = query(
        url,
        """SELECT split_part(relay, ':', 2)::int, count(lane) FROM outbox.lease
           LEFT JOIN outbox.lane ON owner = token GROUP BY 1""",
    )
    return dict(rows)


def wait_for_lanes(url, expected):
    wanted = {relay.pid: lanes for relay, lanes in expected.items()}
    wait_until(lambda: lanes_by_relay(url), matches=wanted.__eq__)


def wait_for_data(receiver, expected, timeout=30):
    wait_until(lambda: len(receiver.effects), timeout, matches=len(expected).__le__)
    assert receiver.data() == list(expected)


def first_arrivals(numbers):
    return list(dict.fromkeys(numbers))


def assert_in_order_per_key(numbers, keys):
    for key in range(keys):
        arrived = [n for n in first_arrivals(numbers) if n % keys == key]
        assert arrived == sorted(arrived), f"key {key}"
