"""The work of a poll does not grow with the rows that are waiting, scheduled or dead."""

import pytest

from tests.relay.support import config, emit, query, wait_for_data
from tests.rig import wait_until

ROWS = 1_000_000

# A third of the rows wait behind one dead event, a third are dead on keys of their own, and a
# third are scheduled. A poll never reaches their events, so those are left out.
FILL = f"""
INSERT INTO outbox.delivery (seq, destination, lane, topic, key, state, position, due_at)
SELECT -n, 1, CASE WHEN n % 3 = 1 THEN 0 ELSE n % 32 END, 'orders',
       CASE WHEN n % 3 = 1 THEN 'hot' ELSE 'key ' || n END,
       CASE WHEN n % 3 = 0 THEN 'scheduled' WHEN n % 3 = 2 OR n = 1 THEN 'dead' ELSE 'waiting' END,
       CASE WHEN n % 3 > 0 THEN n - {ROWS + 1} END,
       CASE WHEN n % 3 = 0 THEN now() + interval '1 day' END
FROM generate_series(1, {ROWS}) n
"""
ROWS_READ = """
SELECT seq_tup_read + (
    SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relname = 'delivery')
FROM pg_stat_user_tables WHERE relname = 'delivery'
"""
OTHER_SESSIONS = """
SELECT FROM pg_stat_activity
WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()
"""


def rows_read(url):
    wait_until(lambda: not query(url, OTHER_SESSIONS))  # A session reports its counts as it ends.
    return query(url, ROWS_READ)[0][0]


@pytest.mark.timeout(600)
def test_a_million_idle_deliveries_cost_a_poll_nothing(db, relays, receiver):
    def settings(url):
        return config(url, lease="30s", hook=receiver.destination(retry={"initial_delay": "20ms"}))

    relays.drain(settings(db))
    query(db, "ALTER TABLE outbox.delivery SET (autovacuum_enabled = off); ANALYZE")
    query(db, FILL)

    for statistics in ("stale", "fresh"):
        before = rows_read(db)
        receiver.effects.clear()
        receiver.script(500)
        relay = relays.start(settings(db))
        emit(db, [-1], keys="hot")
        for n in range(20):
            emit(db, [n])
            wait_for_data(receiver, range(n + 1), timeout=90)
        assert relay.term() == 0
        # Taking the lanes looks at up to 50,000 blocked keys, once.
        assert rows_read(db) - before < 120_000, statistics
        query(db, "ANALYZE outbox.delivery")
