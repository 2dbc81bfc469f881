"""Webhooks and APIs that misbehave: `python -m tests.faults.receiver PORT FOLDER SEED SHARE`.

Every request that is taken becomes a line of FOLDER/requests.jsonl. A SHARE of the requests is
refused, and as many lose their reply, until the file FOLDER/calm exists.
"""

import asyncio
import json
import random
import sys
from pathlib import Path

from aiohttp import web


def main(port, folder, seed, share):
    chance = random.Random(seed).random
    journal = (folder / "requests.jsonl").open("a", buffering=1)
    keys = set()

    def misbehaves():
        return chance() < share and not (folder / "calm").exists()

    async def receive(request):
        body = await request.text()
        if misbehaves():
            return web.Response(status=502)
        if misbehaves():
            await asyncio.sleep(0.2)
        key = request.headers.get("Idempotency-Key")
        line = {
            "destination": request.match_info["destination"],
            "id": request.headers.get("webhook-id", key),
            "body": body,
            "effect": key is None or key not in keys,
        }
        keys.add(key)
        journal.write(json.dumps(line) + "\n")
        if misbehaves() and request.transport:
            request.transport.abort()
        return web.json_response({})

    app = web.Application()
    app.router.add_post("/{destination}", receive)
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, backlog=1024)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], float(sys.argv[4]))
