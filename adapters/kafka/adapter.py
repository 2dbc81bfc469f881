"""The Kafka adapter: it keeps a working producer, and gives it batches."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from outbox.adapters.kafka.batch import Batch
from outbox.adapters.kafka.checks import Cluster, check_cluster
from outbox.adapters.kafka.client import Client
from outbox.adapters.kafka.errors import KafkaUnavailableError
from outbox.adapters.kafka.formats import encoder
from outbox.adapters.kafka.obstacles import Obstacles
from outbox.adapters.kafka.settings import KafkaSettings
from outbox.adapters.kafka.transactions import Transactions, read_token, transactional_id
from outbox.adapters.outcomes import Failure, NotSent, Unavailable
from outbox.adapters.protocol import BatchAdapter, Destination, Finding
from outbox.adapters.threads import in_thread
from outbox.schemas.message import Message

__all__ = ["KafkaAdapter"]


class KafkaAdapter(BatchAdapter[KafkaSettings]):
    Settings = KafkaSettings

    def __init__(self, settings: KafkaSettings, destination: Destination) -> None:
        super().__init__(settings, destination)
        self.exactly_once = settings.exactly_once
        self._id = transactional_id(destination)
        self._encode = encoder(settings.format, destination.source)
        self._obstacles = Obstacles(int(settings.properties()["batch.size"]))
        self._client: Client | None = None
        self._transactions: Transactions | None = None
        self._token_topic: str | None = None

    async def open(self) -> None:
        self._connect()

    async def close(self) -> None:
        if self._client:
            self._client.close()
        self._client = self._transactions = None

    async def check(self) -> list[Finding]:
        return await check_cluster(self.settings, self._id)

    async def send_batch(
        self, messages: Sequence[Message], token: str | None = None
    ) -> Mapping[int, Failure | NotSent]:
        batch = Batch(messages, self.settings, self._encode, self._obstacles)
        if token is None:
            return await self._send_at_least_once(batch)
        if not messages:
            await self.commit_token(token)
            return {}
        topic = self.settings.kafka_topic(messages[0].topic)
        unsent = await self._send_in_transaction(batch, topic, token)
        return dict.fromkeys(range(len(messages)), unsent) | batch.failures if unsent else {}

    async def take_over(self) -> None:
        await self._fence()

    async def committed_token(self) -> str | None:
        found = await in_thread(read_token, self.settings, self._id)
        self._token_topic, token = found or (None, None)
        return token

    async def commit_token(self, token: str) -> None:
        transactions = self._transactions
        if transactions is None:
            raise RuntimeError("take_over() must come first")
        if self._token_topic is None:
            # This also waits for the group's coordinator, which a new cluster has yet to start.
            await self.committed_token()
        if self._token_topic is None:
            cluster = await in_thread(Cluster, self.settings, self.settings.timeout)
            self._token_topic = next(iter(cluster.routed_topics()), None)
        # Without a topic there is nowhere to keep it. The first batch will bring one.
        if self._token_topic:
            transactions.begin()
            await transactions.add_token(self._token_topic, token)
            await transactions.commit()

    def _connect(self) -> Client:
        self._client = self._client or Client(self.settings, self._obstacles.batch_size)
        return self._client

    async def _send_at_least_once(self, batch: Batch) -> dict[int, Failure | NotSent]:
        if self._transactions:
            await self.close()
        deadline = time.monotonic() + self.settings.timeout
        try:
            while batch.unsent and time.monotonic() < deadline:
                client = self._connect()
                await batch.prepare(client)
                if not await batch.send(client):
                    await self.close()
        except KafkaUnavailableError as error:
            await self.close()
            return batch.outcomes(Unavailable(str(error)))
        return batch.outcomes(NotSent())

    async def _send_in_transaction(
        self, batch: Batch, topic: str, token: str
    ) -> Unavailable | NotSent | None:
        """Commits every event or none. If none, returns the outcome of those not at fault.

        Fencing may displace a newer owner, so a call that has fenced never commits: the relay
        must check its lease again first.
        """
        transactions = self._transactions
        try:
            if transactions is None:
                await self._fence(topic)
                await self.committed_token()
                return NotSent()
            await batch.prepare(transactions.client)
            if batch.failures:
                return NotSent()
            self._token_topic = self._token_topic or topic
            transactions.begin()
            token_added = asyncio.ensure_future(transactions.add_token(self._token_topic, token))
            try:
                if sent := await batch.send(transactions.client):
                    await token_added
            finally:
                token_added.cancel()
                await asyncio.gather(token_added, return_exceptions=True)
            if not sent:
                await self._find_culprits(batch, topic)
                return NotSent()
        except KafkaUnavailableError as error:
            await self.close()
            return Unavailable(str(error))
        await transactions.commit()
        return None

    async def _find_culprits(self, batch: Batch, topic: str) -> None:
        """Aborts, then tries the rest in transactions that are aborted too."""
        deadline = time.monotonic() + self.settings.timeout
        transactions = await self._fence(topic)
        while batch.unsent and time.monotonic() < deadline:
            await batch.prepare(transactions.client)
            transactions.begin()
            await batch.send(transactions.client)
            transactions = await self._fence(topic)

    async def _fence(self, topic: str | None = None) -> Transactions:
        """Starts a new transactional producer, which aborts the last one's open transaction."""
        await self.close()
        client = self._client = Client(self.settings, self._obstacles.batch_size, self._id)
        if topic:
            # With a broker already connected, librdkafka starts without its half-second pause.
            await client.look_up(topic, self.settings.timeout)
        transactions = Transactions(client, self._id, self.settings.timeout)
        await transactions.fence()
        self._transactions = transactions
        return transactions
