"""Usage: bulk URL copy|emit_many EVENTS. Prints the seconds taken and the peak memory in MB."""

import re
import sys
import time
from pathlib import Path

import psycopg

from outbox import Event, emit_many

COPY = """COPY outbox.event (id, lane, topic, key, type, content_type, payload)
          FROM STDIN (FORMAT BINARY)"""
PADDING = "x" * 234


def with_copy(connection, count):
    payload = f'{{"n":1000000,"pad":"{PADDING}"}}'.encode()
    with connection.cursor().copy(COPY) as copy:
        copy.set_types(["bytea", "int2", "text", "text", "text", "text", "bytea"])
        for n in range(count):
            id, key = n.to_bytes(16), str(n % 1000)
            copy.write_row((id, n % 32, "orders", key, "order.placed", "application/json", payload))


def with_emit_many(connection, count):
    events = (
        Event("orders", {"n": n, "pad": PADDING}, key=str(n % 1000), type="order.placed")
        for n in range(count)
    )
    emit_many(connection, events)


url, how, count = sys.argv[1:]
with psycopg.connect(url) as connection:
    started = time.perf_counter()
    {"copy": with_copy, "emit_many": with_emit_many}[how](connection, int(count))
    connection.commit()
    seconds = time.perf_counter() - started
# getrusage would count the memory of the parent that this process was forked from.
peak_kib = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
print(seconds, int(peak_kib) * 1024 / 1e6)
