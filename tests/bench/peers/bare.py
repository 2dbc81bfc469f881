"""Usage: bare SERVERS TOPIC EVENTS. Nothing but `produce()`."""

import signal
import sys

from tests.bench.peers.producing import headers, new_producer

servers, topic, events = sys.argv[1:]
producer = new_producer(servers)
template = b'{"n":%d,"pad":"' + b"x" * 234 + b'"}'
keys = [b"%d" % key for key in range(1_000)]
same = headers("0" * 36, "order.placed", "2026-01-01T00:00:00.000000Z")
for first in range(0, int(events), 1_000):
    for n in range(first, min(first + 1_000, int(events))):
        producer.produce(topic, template % n, keys[n - first], -1, None, None, 0, same)
    producer.poll(0)
    while len(producer) > 50_000:
        producer.poll(0.01)
producer.flush()
print("done")
signal.pause()
