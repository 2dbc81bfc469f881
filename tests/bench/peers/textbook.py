"""Usage: textbook URL SERVERS TOPIC BATCH. The usual hand-written relay, written with care."""

import sys
import time

import psycopg

from tests.bench.peers.producing import headers, new_producer

CLAIM = """
SELECT seq, id::text, key, type, payload,
       to_char(created_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')
FROM (SELECT * FROM outbox WHERE sent_at IS NULL ORDER BY seq LIMIT %s FOR UPDATE SKIP LOCKED) batch
"""
MARK = "UPDATE outbox SET sent_at = now() WHERE seq = ANY(%s::bigint[])"

url, servers, topic, batch = sys.argv[1:]
producer = new_producer(servers)
with psycopg.connect(url) as connection:
    while True:
        rows = connection.execute(CLAIM, [int(batch)], binary=True).fetchall()
        for _, id, key, type, payload, created_at in rows:
            producer.produce(topic, payload, key, headers=headers(id, type, created_at))
        producer.flush()
        if rows:
            # psycopg adapts a list much more slowly than this.
            connection.execute(MARK, ["{" + ",".join(str(row[0]) for row in rows) + "}"])
        connection.commit()
        if not rows:
            time.sleep(0.1)
