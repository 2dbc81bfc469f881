"""A TCP proxy on loopback whose link can be cut, frozen or slowed."""

import asyncio
import threading
from contextlib import suppress

from outbox.relay.demo.process import reserve_port
from tests.rig.network import port_of, with_port


class Proxy:
    """Forwards to `target`: a server, URL, `host:port` or port. `url` is that text through it."""

    def __init__(self, target):
        self.port = reserve_port()
        self.url = self.through(target) if isinstance(target, str) else None
        self._target = port_of(target)
        self._links = set()
        self._refusing = False
        self._delay = 0
        self._requests = asyncio.Event()
        self._replies = asyncio.Event()

    def __enter__(self):
        ready = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(ready)], daemon=True)
        self._thread.start()
        assert ready.wait(30), "The proxy did not start"
        self.restore()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def through(self, url):
        return with_port(url, self.port)

    def cut(self):
        """Drop every connection, and each new one until `restore`."""
        self._refusing = True
        self._call(self._drop_links)

    def freeze(self, *, replies_only=False):
        """Hold all bytes, or only the server's, with the sockets open, until `restore`."""
        self._call(self._replies.clear)
        if not replies_only:
            self._call(self._requests.clear)

    def delay(self, seconds):
        """Hold each chunk, in both directions, for this long."""
        self._delay = seconds

    def restore(self):
        self._refusing = False
        self._delay = 0
        self._call(self._requests.set)
        self._call(self._replies.set)

    def repoint(self, target):
        """Send new connections to another server."""
        self._target = port_of(target)

    def _call(self, function):
        async def call():
            function()

        asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def _drop_links(self):
        for link in self._links:
            link.cancel()

    async def _serve(self, ready):
        self._loop = asyncio.get_running_loop()
        self._closing = asyncio.Event()
        server = await asyncio.start_server(self._link, "127.0.0.1", self.port)
        ready.set()
        await self._closing.wait()
        server.close()

    async def _link(self, from_client, to_client):
        link = asyncio.current_task()
        self._links.add(link)
        writers = [to_client]
        with suppress(OSError, ExceptionGroup, asyncio.CancelledError):
            if not self._refusing:
                from_server, to_server = await asyncio.open_connection("127.0.0.1", self._target)
                writers.append(to_server)
                async with asyncio.TaskGroup() as pumps:
                    pumps.create_task(self._pump(from_client, to_server, self._requests))
                    pumps.create_task(self._pump(from_server, to_client, self._replies))
        self._links.discard(link)
        for writer in writers:
            writer.transport.abort()

    async def _pump(self, reader, writer, flowing):
        while True:
            chunk = await reader.read(1 << 18)
            if self._delay:
                await asyncio.sleep(self._delay)
            await flowing.wait()
            if not chunk:
                writer.write_eof()
                return
            writer.write(chunk)
            await writer.drain()
