"""Writes the tables directly, for states and ages that a relay would take days to reach."""

ALL_LANES = 2**32 - 1
DAY = 86_400


def multirange(seqs):
    return "{" + ",".join(f"[{seq},{seq + 1})" for seq in seqs) + "}"


class Tables:
    def __init__(self, connection):
        self.connection = connection

    def column(self, query, *parameters):
        return [row[0] for row in self.connection.execute(query, parameters or None)]

    def value(self, query, *parameters):
        return self.column(query, *parameters)[0]

    def count(self, table):
        return self.value(f"SELECT count(*) FROM outbox.{table}")

    def seqs(self, table="event"):
        return self.column(f"SELECT seq FROM outbox.{table} ORDER BY seq")

    def states(self):
        return self.column("SELECT state FROM outbox.event_state ORDER BY seq, destination")

    def destination(self, name, *patterns, has_effects=False):
        number = self.value(
            "INSERT INTO outbox.destination (name, type, has_effects)"
            " VALUES (%s, 'test', %s) RETURNING id",
            name,
            has_effects,
        )
        for pattern in patterns:
            self.route(number, pattern)
        return number

    def route(self, destination, pattern, start=0):
        return self.value(
            "INSERT INTO outbox.route (destination, pattern, seqs)"
            " VALUES (%s, %s, int8multirange(int8range(%s, NULL))) RETURNING id",
            destination,
            pattern,
            start,
        )

    def events(self, seqs, topic="orders", *, age=10 * DAY, key=None, size=2):
        """An event's lane is its `seq` modulo 32."""
        self.connection.execute(
            "INSERT INTO outbox.event (seq, created_at, id, lane, topic, key, payload)"
            " OVERRIDING SYSTEM VALUE"
            " SELECT seq, clock_timestamp() - make_interval(secs => %s), gen_random_uuid(),"
            " seq %% 32, %s, %s, %s FROM unnest(%s::bigint[]) seq",
            (age, topic, key, b"x" * size, list(seqs)),
        )

    def receipt(self, destination, seqs, *, lanes=ALL_LANES, age=9 * DAY, sent=1):
        spans = f"{{[{seqs.start},{seqs.stop})}}" if isinstance(seqs, range) else multirange(seqs)
        self.connection.execute(
            "INSERT INTO outbox.receipt (destination, lanes, seqs, at, sent, acknowledged_at)"
            " SELECT %s, %s, %s::int8multirange, at, %s, at"
            " FROM (SELECT clock_timestamp() - make_interval(secs => %s) AS at) t",
            (destination, lanes, spans, sent, age),
        )

    def deliveries(self, destination, seqs, state, *, replay=0, age=9 * DAY, queued=False):
        self.connection.execute(
            "INSERT INTO outbox.delivery"
            " (seq, destination, replay, lane, topic, key, state, updated_at, position)"
            " SELECT seq, %s, %s, lane, topic, key, %s, now() - make_interval(secs => %s),"
            " CASE WHEN %s THEN seq END FROM outbox.event WHERE seq = ANY (%s)"
            " ON CONFLICT DO NOTHING",
            (destination, replay, state, age, queued, list(seqs)),
        )

    def to_replay(self):
        return self.column(
            "SELECT generate_series(lower(span), upper(span) - 1) AS seq"
            " FROM outbox.replay_part, unnest(seqs) span ORDER BY replay, part, seq"
        )
