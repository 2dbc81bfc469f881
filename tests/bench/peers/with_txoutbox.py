"""Usage: with_txoutbox URL SERVERS TOPIC CHANNEL. An empty channel means polling only."""

import sys

import asyncpg
import uvloop
from aiokafka import AIOKafkaProducer
from txoutbox import Relay, RelayConfig
from txoutbox.adapters.postgres import PostgresStorage


async def main(url, servers, topic, channel):
    producer = AIOKafkaProducer(bootstrap_servers=servers, enable_idempotence=True)
    await producer.start()

    async def publish(message):
        await producer.send_and_wait(topic, message.payload, key=message.key.encode())

    storage = PostgresStorage(await asyncpg.create_pool(url), notify_channel=channel or None)
    relay = Relay(storage, publish, config=RelayConfig(batch_size=100, concurrency=100))
    listener = await storage.listen(relay.wake) if channel else None
    await relay.run(handle_signals=True)
    if listener:
        await listener.close()


uvloop.run(main(*sys.argv[1:]))
