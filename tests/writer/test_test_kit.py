import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import outbox
from outbox import testing
from outbox.testing import RecordingDestination, assert_emitted, assert_not_emitted, drain
from tests.rig.docs import code_block
from tests.rig.relays import environment
from tests.writer.apps import stored


def test_uncommitted_events_are_seen_and_still_roll_back(app, sql):
    id = app.emit("orders", {"id": 7}, key=7, headers={"a": "b"})
    event = app.call(testing, "emitted").assert_emitted("orders", key=7, headers={"a": "b"})
    assert (event.id, event.json()) == (str(id), {"id": 7})
    assert app.call(testing, "drain") == [event]
    app.rollback()
    assert stored(sql) == []


def test_matching_and_what_a_failure_lists(connect, sql):
    app = connect("Session psycopg")
    with pytest.raises(AssertionError, match="Nothing was emitted"):
        assert_emitted(app.tx)
    order = {"id": 1, "lines": [{"price": Decimal("0.10"), "n": 2}]}
    app.emit("orders", order, key="1", type="placed")
    app.emit("orders", None, key="1")
    app.emit("scans", b"\xff")
    app.commit()

    assert assert_emitted(sql, "orders", count=2).payload is None
    for payload in (order, {"lines": [{"price": Decimal("0.10")}]}, None, b"\xff"):
        assert_emitted(sql, payload=payload, count=1)
    for match in (
        *({"payload": p} for p in ({"id": 2}, {"id": True}, {"lines": []}, {"other": None})),
        *({"key": "2"}, {"key": None}, {"type": "paid"}, {"headers": {"a": "b"}}),
    ):
        assert_not_emitted(sql, "orders", **match)
        with pytest.raises(AssertionError, match=r"""(?s)found 0.*type='placed'.*"id":1.*scans"""):
            assert_emitted(sql, "orders", **match)
    with pytest.raises(AssertionError, match=r"Expected 1 event .* found 2"):
        assert_emitted(sql, "orders", count=1)
    with pytest.raises(AssertionError, match=r"(?s)Expected no event.*key=None"):
        assert_not_emitted(sql, "scans")
    with pytest.raises(TypeError, match="'typ'"):
        assert_not_emitted(sql, typ="placed")


def test_draining_follows_handlers_schedules_and_failures(connect):
    app, later, failures = connect("Session psycopg"), datetime(2099, 1, 1, tzinfo=UTC), [OSError]

    def handle(event):
        if event.json() == 2 and failures:
            raise failures.pop()
        if event.json() == 1:
            app.emit("shop.invoices", 4)

    destination = RecordingDestination(handle, topics=["shop.*"])
    app.emit("shop.reminders", 5, deliver_at=later)
    app.emit("other", 0)
    app.emit_many(outbox.Event("shop.orders", n) for n in (1, 2, 3))
    with pytest.raises(OSError):
        drain(app.tx, destination)
    assert [event.json() for event in drain(app.tx, destination)] == [2, 3, 4]
    drain(app.tx, destination, now=later)
    assert [event.json() for event in destination.events] == [1, 2, 3, 4, 5]
    app.emit("loop", {})
    with pytest.raises(AssertionError, match="still emits"):
        drain(app.tx, RecordingDestination(lambda _: app.emit("loop", {}), topics="loop"))


def test_an_async_handler_is_awaited_or_refused(connect):
    app, seen = connect("async Session asyncpg"), []

    async def handle(event):
        seen.append(event.topic)

    app.emit("orders", {})
    app.call(testing, "drain", RecordingDestination(handle))
    assert seen == ["orders"]
    app.commit()
    with pytest.raises(TypeError, match="adrain"):
        drain(connect("psycopg").tx, RecordingDestination(handle))


def test_the_manuals_tests_pass_and_leave_nothing_behind(db, sql, tmp_path):
    for name in ("conftest.py", "test_orders.py"):
        (tmp_path / name).write_text(code_block("docs/test-kit.md", f"# {name}"))
    url = db.replace("postgresql:", "postgresql+psycopg:")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-W", "error"],
        env=environment({"TEST_DATABASE_URL": url, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert "2 passed" in result.stdout, result.stdout + result.stderr
    assert stored(sql) == []
