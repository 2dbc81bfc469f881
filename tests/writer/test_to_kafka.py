"""From `emit` through a relay and a real broker, and back to an event."""

from decimal import Decimal

from outbox import inbox


def test_events_arrive_exactly_and_in_commit_order(db, sql, connect, kafka, relays):
    topic = kafka.create_topic()
    stream = {"type": "kafka", "topics": [topic], "bootstrap_servers": kafka.bootstrap_servers}
    sql.execute("CREATE TABLE account AS SELECT 0 AS balance")
    key, headers = "é\r\n", {"tenant": "é \U0001f600"}
    early, late = connect("Session psycopg"), connect("async Session asyncpg")

    def race():
        second = early.emit(topic, {"nul": "\0", "price": Decimal("0.10"), "n": 2**63 - 1}, key=key)
        first = late.emit(topic, b"\xff" * 1_000_000, key=key, headers=headers)
        for app in (late, early):
            app.execute("UPDATE account SET balance = balance + 1")
            app.commit()
        return [str(first), str(second)]

    ids = race()
    relays.start({"database_url": db, "destinations": {"stream": stream}})
    kafka.wait_for(topic, 2)
    ids += race()

    events = [inbox.from_kafka(message) for message in kafka.wait_for(topic, 4)]
    assert [event.id for event in events] == ids
    assert [(event.key, event.headers, event.payload) for event in events] == 2 * [
        (key, headers, b"\xff" * 1_000_000),
        (key, {}, b'{"nul":"\\u0000","price":"0.10","n":9223372036854775807}'),
    ]
