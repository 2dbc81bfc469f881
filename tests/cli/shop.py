"""An outbox put into a known state by writing what relays write, so that nothing moves."""

from uuid import uuid4

from psycopg.types.multirange import Int8Multirange
from psycopg.types.range import Int8Range

ALL_LANES = 2**32 - 1


def ranges(seqs):
    return Int8Multirange([Int8Range(seq, seq + 1) for seq in seqs])


class Shop:
    def __init__(self, sql):
        self.sql = sql
        self.ids = {}

    def insert(self, table, returning="NULL", **values):
        marks = ", ".join(["%s"] * len(values))
        statement = (
            f"INSERT INTO outbox.{table} ({', '.join(values)}) OVERRIDING SYSTEM VALUE "
            f"VALUES ({marks}) RETURNING {returning}"
        )
        return self.sql.execute(statement, list(values.values())).fetchone()[0]

    def now(self, offset="0s"):
        return self.sql.execute("SELECT clock_timestamp() + %s::interval", [offset]).fetchone()[0]

    def destination(self, name, *patterns, type="webhook", **columns):
        number = self.insert(
            "destination", "id", name=name, type=type, has_effects=False, **columns
        )
        for pattern in patterns:
            self.insert("route", destination=number, pattern=pattern, seqs="{[0,)}")
        return number

    def event(self, topic="orders", key=None, lane=0, payload=b"{}", **columns):
        event_id = uuid4()
        seq = self.insert(
            "event", "seq", id=event_id, topic=topic, key=key, lane=lane, payload=payload, **columns
        )
        self.ids[seq] = str(event_id)
        return seq

    def receipt(self, destination, seqs, lanes=ALL_LANES, **columns):
        columns = {"at": self.now()} | columns
        self.insert("receipt", destination=destination, seqs=ranges(seqs), lanes=lanes, **columns)

    def delivery(self, destination, seq, state, **columns):
        query = "SELECT lane, topic, key FROM outbox.event WHERE seq = %s"
        lane, topic, key = self.sql.execute(query, [seq]).fetchone()
        if key is not None and state not in ("sent", "discarded", "scheduled"):
            columns["position"] = seq + 1_000_000 * columns.get("replay", 0)
        event = {"seq": seq, "lane": lane, "topic": topic, "key": key}
        self.insert("delivery", destination=destination, state=state, **event, **columns)

    def lease(self, destination, relay, lasts="1h", **columns):
        lease = {"token": uuid4(), "exclusive": False, "expires_at": self.now(lasts)}
        self.insert("lease", destination=destination, relay=relay, **lease, **columns)
