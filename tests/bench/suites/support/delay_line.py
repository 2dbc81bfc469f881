"""Usage: delay_line PORT TARGET_PORT SECONDS. Adds SECONDS to each loopback round trip.

The rig's proxy holds one chunk at a time, which would also cap the bandwidth.
"""

import asyncio
import sys
from collections import deque
from contextlib import suppress

import uvloop

port, target, one_way = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]) / 2
# Kafka's metadata names the broker's own port, which would lead clients around the delay.
ADVERTISED = [b"127.0.0.1" + each.to_bytes(4) for each in (target, port)]


async def pump(reader, writer, rewrite):
    loop, held = asyncio.get_running_loop(), deque()
    with suppress(ConnectionError):
        while chunk := await reader.read(1 << 22):
            held.append(chunk.replace(*ADVERTISED) if rewrite else chunk)
            loop.call_later(one_way, lambda: writer.is_closing() or writer.write(held.popleft()))
    await asyncio.sleep(2 * one_way)
    writer.close()


async def link(from_client, to_client):
    from_server, to_server = await asyncio.open_connection("127.0.0.1", target, limit=1 << 22)
    await asyncio.gather(pump(from_client, to_server, False), pump(from_server, to_client, True))


async def main():
    server = await asyncio.start_server(link, "127.0.0.1", port, limit=1 << 22)
    await server.serve_forever()


uvloop.run(main())
