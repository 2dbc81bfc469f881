"""Usage: with_pgqueuer URL SERVERS TOPIC. Each job is a key, a space and a payload."""

import sys

import asyncpg
import uvloop
from aiokafka import AIOKafkaProducer
from pgqueuer import AsyncpgDriver, Queries, QueueManager


async def install(url):
    connection = await asyncpg.connect(url)
    await Queries(AsyncpgDriver(connection)).install()
    await connection.close()


async def main(url, servers, topic):
    producer = AIOKafkaProducer(bootstrap_servers=servers, enable_idempotence=True)
    await producer.start()
    manager = QueueManager(Queries(AsyncpgDriver(await asyncpg.connect(url))))

    @manager.entrypoint("send")
    async def send(job):
        key, _, payload = job.payload.partition(b" ")
        await producer.send_and_wait(topic, payload, key=key)

    await manager.run(batch_size=100)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
