"""The tests that every adapter passes. Subclass `AdapterContract` in a pytest module."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import orjson

from outbox.adapters.outcomes import Acknowledged, NotSent, Outcome, Rejected, Unknown
from outbox.adapters.protocol import Adapter, BatchAdapter, Destination
from outbox.adapters.registry import adapter_class
from outbox.schemas.message import JSON, Message

__all__ = ["AdapterContract", "Subject"]

_PATIENCE = 60


@dataclass(frozen=True)
class Subject:
    """An adapter's settings, and a view of a fresh test destination."""

    settings: Mapping[str, Any]
    """The destination's table, as in outbox.toml. Events use the first of its `topics`."""
    unreachable: Mapping[str, Any]
    """Settings to lay over those, so that nothing answers."""
    arrived: Callable[[], Sequence[int]]
    """The `amount` in each payload that had its effect, in order of arrival."""
    destination: Destination = field(
        default_factory=lambda: Destination("contract", uuid4(), "/contract")
    )

    def message(self, amount: int, key: str | None = "key") -> Message:
        topic, payload = self.settings["topics"][0], orjson.dumps({"amount": amount})
        time = "2027-01-01T00:00:00.000000Z"
        return Message(amount, 0, topic, key, str(uuid4()), "test", time, payload, JSON)

    @asynccontextmanager
    async def opened(self, **changes: Any) -> AsyncIterator[Adapter[Any]]:
        kind = adapter_class(self.settings["type"])
        adapter = kind(kind.Settings.model_validate({**self.settings, **changes}), self.destination)
        async with asyncio.timeout(_PATIENCE):
            await adapter.open()
            try:
                yield adapter
            finally:
                await adapter.close()


class AdapterContract:
    """Needs a fixture named `subject` that returns a `Subject`."""

    def test_acknowledged_events_have_arrived_once_and_in_their_keys_order(
        self, subject: Subject
    ) -> None:
        keys = [[subject.message(n, f"k{k}") for n in range(k, 41, 4)] for k in range(1, 5)]
        keys.append([subject.message(41, None)])

        async def scenario() -> None:
            async with subject.opened() as adapter:
                if isinstance(adapter, BatchAdapter):
                    await _deliver(adapter, [message for key in keys for message in key])
                else:
                    await asyncio.gather(*(_deliver(adapter, key) for key in keys))

        asyncio.run(scenario())
        arrived = subject.arrived()
        assert sorted(arrived) == list(range(1, 42)), arrived
        for key in keys:
            amounts = [message.seq for message in key]
            assert [amount for amount in arrived if amount in amounts] == amounts, arrived

    def test_a_resend_is_acknowledged_and_repeats_no_effect_inside_a_key_window(
        self, subject: Subject
    ) -> None:
        message = subject.message(1)

        async def send_from_a_new_relay() -> float | None:
            async with subject.opened() as adapter:
                await _deliver(adapter, [message])
                return adapter.key_window

        asyncio.run(send_from_a_new_relay())
        window = asyncio.run(send_from_a_new_relay())
        arrived = list(subject.arrived())
        assert arrived == [1] or (arrived == [1, 1] and not window), arrived

    def test_an_outage_acknowledges_nothing_and_rejects_nothing(self, subject: Subject) -> None:
        async def scenario() -> None:
            async with subject.opened(**{"timeout": "2s", **subject.unreachable}) as adapter:
                (outcome,) = await _attempt(adapter, [subject.message(1)])
                assert not isinstance(outcome, Acknowledged | Rejected), outcome

        asyncio.run(scenario())

    def test_it_works_again_after_a_cancelled_send_and_a_close(self, subject: Subject) -> None:
        async def scenario() -> None:
            async with subject.opened() as adapter:
                sending = asyncio.create_task(_attempt(adapter, [subject.message(1, "cancelled")]))
                await asyncio.sleep(0)
                sending.cancel()
                await asyncio.wait([sending])
                await adapter.close()
                await adapter.open()
                await _deliver(adapter, [subject.message(2)])

        asyncio.run(scenario())
        counts = Counter(subject.arrived())
        assert counts[1] <= 1 and counts[2] == 1, counts

    def test_checking_a_healthy_destination_finds_and_sends_nothing(self, subject: Subject) -> None:
        async def scenario() -> None:
            async with subject.opened() as adapter:
                findings = await adapter.check()
                assert findings == [], findings

        asyncio.run(scenario())
        assert not subject.arrived(), subject.arrived()


async def _attempt(adapter: Adapter[Any], messages: list[Message]) -> list[object]:
    """Sends as the relay would, which takes an exception for an unknown outcome."""
    try:
        if isinstance(adapter, BatchAdapter):
            failures = await adapter.send_batch(messages)
            return [failures.get(index, Acknowledged()) for index in range(len(messages))]
        outcomes = [await adapter.send(message) for message in messages]
    except Exception as error:
        return [Unknown(repr(error))] * len(messages)
    assert all(isinstance(outcome, Outcome) for outcome in outcomes), outcomes
    return list(outcomes)


async def _deliver(adapter: Adapter[Any], messages: list[Message]) -> None:
    while messages:
        outcomes = await _attempt(adapter, messages)
        assert all(isinstance(each, Acknowledged | NotSent) for each in outcomes), outcomes
        pairs = zip(messages, outcomes, strict=True)
        messages = [message for message, outcome in pairs if isinstance(outcome, NotSent)]
