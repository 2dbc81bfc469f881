"""The application's own record of what it committed, and the events that each entry stands for."""

from typing import NamedTuple

STREAMS = 24
KEYS_PER_STREAM = 8

# A transaction takes its event numbers from one stream's row, and so holds that row's lock. Within
# a stream, then, numbers rise in commit order whichever writer emitted them.
CREATE = f"""
CREATE TABLE stream AS SELECT id, 0 AS emitted FROM generate_series(0, {STREAMS}) id;
ALTER TABLE stream ADD PRIMARY KEY (id);
CREATE TABLE ledger (
    nonce text PRIMARY KEY, topic text, stream int, first int, count int, kind text, id text);
"""
TAKE_NUMBERS = "UPDATE stream SET emitted = emitted + %s WHERE id = %s RETURNING emitted"
INSERT = "INSERT INTO ledger VALUES (%s, %s, %s, %s, %s, %s, %s)"
SELECT = "SELECT nonce, topic, stream, first, count, kind, id FROM ledger"


class Entry(NamedTuple):
    """A run of events. Numbers come round again after a rollback; the nonce never does."""

    nonce: str
    topic: str
    stream: int
    first: int
    count: int
    kind: str = "ordered"  # Or "keyless" or "scheduled", which promise no order.
    id: str | None = None  # What `emit` returned, for a single event.

    @property
    def numbers(self):
        return range(self.first, self.first + self.count)

    def key(self, number):
        return None if self.kind == "keyless" else f"{self.stream}-{number % KEYS_PER_STREAM}"

    def payload(self, number):
        return {"nonce": self.nonce, "number": number, "text": f"é{number:099}"}
