"""Events made in SQL. Each payload is JSON whose `n` numbers it, from 0, in the order written."""

import random
from dataclasses import dataclass

import outbox.migrations
from tests.bench.servers import connect

TOPIC = "orders"
TYPE = "order.placed"
_ENVELOPE = len('{"n":1000000,"pad":""}')
_OFFSETS = 1024

_ROWS = """
SELECT n, {key} AS key, %(topic)s::text AS topic, %(type)s::text AS type,
       -- Ascending, like UUIDv7.
       (lpad(to_hex(n), 12, '0') || left(md5(n::text), 20))::uuid AS id,
       '{{"n":' || n || ',"pad":"'
           || encode(substr(%(noise)s::bytea, 1 + (n * 7 %% {offsets})::int, %(padding)s), 'escape')
           || '"}}' AS payload
FROM generate_series(%(first)s::bigint, %(last)s::bigint) n
"""
_UNIFORM = "((hashint8(n) & 2147483647) %% {keys})::text"
# Log-uniform: the k-th key gets about 1/k of the first one's share.
_SKEWED = "floor(power({keys}, (hashint8(n) & 2147483647) / 2147483648.0::float8))::text"

_INTO_EVENT = """
INSERT INTO outbox.event (id, lane, topic, key, type, content_type, payload)
SELECT id,
       coalesce(get_byte(sha256(convert_to(key, 'UTF8')), 0), get_byte(uuid_send(id), 15)) %% 32,
       topic, key, type, 'application/json', convert_to(payload, 'UTF8')
FROM backlog
"""


@dataclass(frozen=True)
class Backlog:
    events: int
    payload_bytes: int = 256
    keys: int = 1_000
    """0 for events without a key."""
    skewed: bool = False
    per_transaction: int = 100_000
    topic: str = TOPIC

    def load(self, url, insert=_INTO_EVENT):
        """Run `insert` on `backlog`, which has the columns n, id, topic, key, type and payload."""
        key = (_SKEWED if self.skewed else _UNIFORM).format(keys=self.keys) if self.keys else "NULL"
        rows = _ROWS.format(key=f"{key}::text", offsets=_OFFSETS)
        padding = max(self.payload_bytes - _ENVELOPE, 0)
        values = {
            "topic": self.topic,
            "type": TYPE,
            "padding": padding,
            "noise": noise(padding + _OFFSETS).encode(),
        }
        with connect(url) as connection:
            connection.execute("SET synchronous_commit = off; SET jit = off")
            for first in range(0, self.events, self.per_transaction):
                bounds = {
                    "first": first,
                    "last": min(first + self.per_transaction, self.events) - 1,
                }
                connection.execute(f"WITH backlog AS ({rows}) {insert}", values | bounds)

    def fill(self, url):
        """Make the outbox's tables and load them: a `fill` for `Bench.database`."""
        outbox.migrations.migrate(url, schema="outbox")
        self.load(url)


def noise(length):
    """Text that compresses poorly."""
    return random.Random(0).randbytes(length // 2 + 1).hex()[:length]


_PADDING = noise(256 - _ENVELOPE)


def payload(n):
    """The 256-byte payload of event `n`, for events written one by one."""
    return f'{{"n":{n},"pad":"{_PADDING}"}}'
