import asyncio

from outbox.relay.watcher import Watcher


class Log:
    """Stands in for the database: each poll finds it `growth` events longer."""

    def __init__(self, growth):
        self.growth = growth
        self.polls = self.newest = 0
        self._polled = asyncio.Event()

    async def fetch(self, *_, **__):
        self.polls += 1
        self.newest += self.growth
        self._polled.set()
        return [(self.newest,)]

    async def after(self, polls):
        for _ in range(polls):
            self._polled.clear()
            await self._polled.wait()


def test_a_flood_wakes_readers_without_a_poll_and_only_while_it_lasts():
    async def watch():
        log = Log(growth=10_000)
        watcher = Watcher(log, lambda: None)
        running = asyncio.create_task(watcher.run())
        async with asyncio.timeout(60):
            while watcher.changes < 3 * max(log.polls, 1):
                await log.after(1)
            log.growth = 0
            await log.after(2)
            changes = watcher.changes
            await log.after(5)
        running.cancel()
        assert watcher.changes == changes

    asyncio.run(watch())
