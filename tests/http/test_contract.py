"""One suite, on every adapter that the project ships or shows."""

import asyncio
import json
import threading

import pytest

from outbox.adapters import Acknowledged, BlockingAdapter, Retry
from outbox.adapters.contract import AdapterContract, Subject
from outbox.adapters.registry import adapter_class
from outbox.relay.demo.process import reserve_port
from tests.http.direct import message, run
from tests.rig.docs import code_block


@pytest.fixture
def closed_port():
    return reserve_port()


class TestKafka(AdapterContract):
    @pytest.fixture
    def subject(self, kafka, closed_port):
        topic = kafka.create_topic("contract")
        return Subject(
            {"type": "kafka", "topics": [topic], "bootstrap_servers": kafka.bootstrap_servers},
            {"bootstrap_servers": f"127.0.0.1:{closed_port}"},
            lambda: [json.loads(record.value())["amount"] for record in kafka.read(topic)],
        )


class TestWebhook(AdapterContract):
    @pytest.fixture
    def subject(self, receiver, closed_port):
        return Subject(
            receiver.destination(["orders"]),
            {"url": f"http://127.0.0.1:{closed_port}"},
            lambda: [data["amount"] for data in receiver.data()],
        )


class TestApi(AdapterContract):
    @pytest.fixture(params=["stripe", "square", "none"])
    def subject(self, request, provider, closed_port):
        api = provider(request.param)
        return Subject(
            api.destination(["charges"]),
            {"url": f"http://127.0.0.1:{closed_port}"},
            lambda: [int(call.fields["amount"]) for call in api.effects],
        )


@pytest.fixture
def fake_stripe(provider, tmp_path, monkeypatch):
    (tmp_path / "shop_charges.py").write_text(code_block("docs/adapters.md", "BlockingAdapter):"))
    monkeypatch.syspath_prepend(tmp_path)
    return provider("stripe")


# Defines TestCharges, which runs the manual's adapter.
exec(code_block("docs/adapters.md", "class TestCharges"))


def test_an_adapter_is_found_by_its_entry_point(fake_stripe, tmp_path):
    info = tmp_path / "shop-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: shop\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[outbox.adapters]\ncharges = shop_charges:Charges\n")
    assert adapter_class("charges") is adapter_class("shop_charges:Charges")


class Slow(BlockingAdapter):
    """Calls of type "slow" run until they are released."""

    async def open(self):
        self.started, self.release = [], threading.Event()

    def send_blocking(self, event):
        self.started.append(event.key)
        assert event.type != "slow" or self.release.wait(30)
        return Acknowledged()


SLOW = {"type": f"{__name__}:Slow", "topics": ["*"], "concurrency": 50}


def test_blocking_calls_run_side_by_side_up_to_the_concurrency():
    async def scenario(adapter):
        calls = asyncio.gather(*(adapter.send(message(key=str(n), type="slow")) for n in range(50)))
        async with asyncio.timeout(20):
            while len(adapter.started) < 50:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        adapter.release.set()
        return await calls

    assert run(SLOW, scenario) == [Acknowledged()] * 50


def test_a_blocking_call_that_overran_is_not_overtaken_within_its_key():
    async def scenario(adapter):
        stuck = asyncio.create_task(adapter.send(message(key="a", type="slow")))
        while not adapter.started:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        stuck.cancel()
        assert isinstance(await adapter.send(message(key="a")), Retry)
        assert await adapter.send(message(key="b")) == Acknowledged()
        adapter.release.set()
        while await adapter.send(message(key="a")) != Acknowledged():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return adapter.started

    assert run(SLOW, scenario) == ["a", "b", "a"]
