"""Usage: poster URL EVENTS CONCURRENCY. A bare aiohttp loop: no database, signature or order."""

import asyncio
import sys

import aiohttp
import uvloop

url, events, concurrency = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
BODY = b'{"type":"order.placed","timestamp":"2027-01-01T00:00:00Z","data":{"n":%d,"pad":"%s"}}'
PADDING = b"x" * 234
HEADERS = {"Content-Type": "application/json"}


async def post(session, numbers):
    for n in numbers:
        async with session.post(url, data=BODY % (n, PADDING), headers=HEADERS) as response:
            await response.read()


async def main():
    numbers = iter(range(events))
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as session:
        await asyncio.gather(*(post(session, numbers) for _ in range(concurrency)))
    await asyncio.Event().wait()


uvloop.run(main())
