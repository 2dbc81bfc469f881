"""The rules of a key's queue in `delivery`, shared by relays and operators.

Whoever removes a queue's head must promote the next row in the same transaction. Relays work on
disjoint keys and share the lock. Anyone else takes it alone, or a row that a relay is appending
and a head that an operator is removing could miss each other and strand the key.
"""

_LOCK_KEY = "'{schema}.delivery'::regclass::oid::integer, %(destination)s::integer"
LOCK_SHARED = f"SELECT pg_advisory_xact_lock_shared({_LOCK_KEY})"
LOCK_EXCLUSIVE = f"SELECT pg_advisory_xact_lock({_LOCK_KEY})"

# `queues` is a JSON array of [topic, key] pairs.
PROMOTE_HEADS = """
UPDATE {schema}.delivery SET state = 'pending', due_at = now(), updated_at = now()
WHERE ctid = ANY (ARRAY(
    SELECT head.ctid
    FROM json_array_elements(%(queues)s::json) queue
    CROSS JOIN LATERAL (
        SELECT ctid, state FROM {schema}.delivery
        WHERE destination = %(destination)s AND key = queue ->> 1 AND topic = queue ->> 0
          AND position IS NOT NULL
        ORDER BY position LIMIT 1
    ) head
    WHERE head.state = 'waiting'))
"""

# Formatted with `events`, a query for (seq, lane, topic, key, deliver_at, rank): it appends them to
# their queues in the order of `rank`. For use while no relay holds the destination's lanes.
ENQUEUE = """
INSERT INTO {schema}.delivery (seq, destination, lane, topic, key, state, due_at, position)
SELECT seq, %(destination)s, lane, topic, key,
       CASE WHEN later THEN 'scheduled' WHEN head THEN 'pending' ELSE 'waiting' END,
       CASE WHEN later THEN deliver_at WHEN head THEN now() END,
       CASE WHEN key IS NOT NULL AND NOT later THEN nextval('{schema}.delivery_position') END
FROM (
    SELECT *, key IS NULL OR (
        row_number() OVER (PARTITION BY topic, key, later ORDER BY rank) = 1
        AND NOT EXISTS (
            SELECT FROM {schema}.delivery queued
            WHERE queued.destination = %(destination)s AND queued.key = event.key
              AND queued.topic = event.topic AND queued.position IS NOT NULL)) AS head
    FROM (SELECT *, coalesce(deliver_at > now(), false) AS later FROM ({events}) given) event
    ORDER BY rank
) ranked
"""
