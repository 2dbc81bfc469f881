"""What is refused and how the rest is encoded, in Python and in the SQL function alike."""

import enum
import math
import uuid
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from types import MappingProxyType
from typing import Any

import orjson
import psycopg
import pydantic
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from psycopg.types.json import Json, Jsonb

import outbox
from outbox import InvalidEventError
from outbox.errors import ConfigError
from outbox.schemas.payload import encode_payload
from tests.writer.apps import stored

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)


@dataclass
class Point:
    x: Any


class Model(pydantic.BaseModel):
    value: Any = pydantic.Field(alias="Value")


class Name(str, enum.Enum):  # noqa: UP042 - its str() is "Name.ORDERS".
    ORDERS = "orders"


CYCLE = []
CYCLE.append(CYCLE)
RESERVED = "ce_id CE-Type Content-Type content_length webhook-signature Host Transfer-Encoding"
RESERVED += " authorization traceparent tracestate outbox-replay Idempotency-Key"

REFUSED_BY_BOTH = [
    *({"topic": topic} for topic in ("", ".", "..", "a b", "é", "a\n", "a/b", "x" * 250, None)),
    {"key": "é" * 513},
    {"idempotency_key": ""},
    {"idempotency_key": "x" * 1_025},
    {"lock_key": True},
    *({"type": type} for type in ("", "a\r\nb", "x" * 256)),
    {"content_type": "a\nb"},
    {"payload": b'1,"id":"forged"', "content_type": "application/json"},
    {"payload": bytes(1_000_001)},
    {"deliver_at": datetime.max.replace(tzinfo=UTC)},
    {"deliver_at": datetime(1969, 1, 1, tzinfo=UTC)},
    *({"headers": {"a": value}} for value in ("a\rb", "a\nb", 1, None, "x" * 16_384)),
    *({"headers": {name: "x"}} for name in ("", "a b", "a:b", "é", "a\n", *RESERVED.split())),
    {"headers": {f"h{n}": "" for n in range(65)}},
    {"headers": ["a"]},
]
REFUSED_IN_PYTHON = [
    *({field: "\0"} for field in ("topic", "key", "type", "idempotency_key")),
    *({field: "\ud800"} for field in ("topic", "key", "type", "idempotency_key", "payload")),
    *({"headers": {"a": value}} for value in ("\0", "\ud800")),
    *({"key": key} for key in (b"x", 1.5, True)),
    *({"deliver_at": when} for when in (datetime(2040, 1, 1), date(2040, 1, 1), 60)),
    *({"payload": value} for value in (2**64, {1: 2}, {1}, object(), [b"x"], CYCLE)),
    *({"payload": value} for value in (Decimal("NaN"), Model(Value="\ud800"), Point(math.inf))),
    *({"payload": Model(Value=value)} for value in (math.nan, [Point(math.nan)], {math.inf})),
]


def sql_emit(sql, **arguments):
    if "headers" in arguments:
        arguments["headers"] = Jsonb(arguments["headers"])
    named = ", ".join(f"{name} => %({name})s" for name in arguments)
    return sql.execute(f"SELECT outbox.emit({named})", arguments).fetchone()[0]


def test_bad_input_is_refused_before_any_sql(connect):
    app = connect("psycopg")
    for fields in REFUSED_BY_BOTH + REFUSED_IN_PYTHON:
        with pytest.raises(InvalidEventError):
            app.emit(**{"topic": "a", "payload": b""} | fields)
            pytest.fail(f"accepted {fields!r:.200}")
    assert app.tx.info.transaction_status == psycopg.pq.TransactionStatus.IDLE


def test_the_sql_function_refuses_the_same(sql):
    only_here = [
        {"payload": "{oops"},
        {"payload": "NaN"},
        {"traceparent": "x"},
        {"dataschema": "\n"},
    ]
    for fields in REFUSED_BY_BOTH + only_here:
        with pytest.raises(psycopg.DataError):
            sql_emit(sql, **{"topic": "a", "payload": b""} | fields)
            pytest.fail(f"accepted {fields!r:.200}")
    assert stored(sql) == []


def test_the_largest_event_is_accepted_by_both(connect, sql):
    largest = {
        "topic": "t" * 249,
        "payload": bytes(1_000_000),
        "key": "".join(uuid.uuid4().hex for _ in range(32)),
        "type": "y" * 255,
        "headers": {f"h{n:02}": "v" * 253 for n in range(64)},
    }
    app = connect("psycopg", box=outbox.Outbox(max_payload_bytes=2_000_000))
    outbox.emit(app.tx, **largest)
    app.emit("a", bytes(2_000_000))
    app.commit()
    sql_emit(sql, **largest)
    sql.execute("SELECT outbox.emit('a', %s, max_payload_bytes => 2000000)", [bytes(2_000_000)])
    assert stored(sql, "length(payload)") == [1_000_000, 2_000_000] * 2


@pytest.mark.parametrize("options", [{"schema": 'a"b'}, {"max_payload_bytes": 0}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ConfigError):
        outbox.Outbox(**options)


def test_keys_may_be_numbers_uuids_or_enum_members(connect, sql):
    app, id = connect("Connection psycopg"), uuid.uuid4()
    for key in (7, id, Name.ORDERS, ""):
        app.emit(Name.ORDERS, {}, key=key, type=Name.ORDERS, headers={Name.ORDERS: Name.ORDERS})
    app.commit()
    assert stored(sql, "key") == ["7", str(id), "orders", ""]
    assert stored(sql, "topic || type || headers")[0] == 'ordersorders{"orders":"orders"}'


@pytest.mark.parametrize(
    ("payload", "encoded"),
    [
        ("text", b'"text"'),
        (Point(Model(Value=Decimal("0.10"))), b'{"x":{"Value":"0.10"}}'),
        (
            MappingProxyType({"at": datetime(2030, 1, 1, tzinfo=UTC)}),
            b'{"at":"2030-01-01T00:00:00+00:00"}',
        ),
        ([None, "null", 1.5], b'[null,"null",1.5]'),
        (memoryview(b"\xff"), b"\xff"),
    ],
)
def test_encoding(payload, encoded):
    assert encode_payload(payload)[0] == encoded


@seeded
@given(
    st.recursive(
        st.floats() | st.booleans() | st.text(max_size=4),
        lambda inner: st.lists(inner | st.none()) | st.dictionaries(st.text(max_size=2), inner),
        max_leaves=6,
    )
)
def test_a_payload_is_refused_or_comes_back_equal(payload):
    try:
        assert orjson.loads(encode_payload(payload)[0]) == payload
    except InvalidEventError:
        assert orjson.loads(orjson.dumps(payload)) != payload


def test_python_and_sql_agree_on_ids_lanes_locks_and_refusals(connect, sql):
    app = connect("psycopg")
    text = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)
    names = st.text("ceCEt-_ .\u017f\u212a", max_size=4)
    row_and_locks = """SELECT id, lane, topic, key, type, content_type, headers::jsonb, payload,
        ARRAY(SELECT (classid, objid, objsubid)::text FROM pg_locks
              WHERE locktype = 'advisory' AND pid = pg_backend_pid()) FROM outbox.event"""

    def outcome(emit, fields):
        try:
            return emit(app.tx, **fields), app.execute(row_and_locks).fetchall()
        except (InvalidEventError, psycopg.DataError):
            return "refused"
        finally:
            app.rollback()

    @seeded
    @given(
        st.fixed_dictionaries(
            {
                "topic": st.text("ab._-9", max_size=4),
                "payload": st.binary(max_size=4),
                "idempotency_key": text,
            },
            optional={
                "key": text,
                "lock_key": st.booleans(),
                "type": text,
                "headers": st.dictionaries(names, text, max_size=2),
            },
        )
    )
    @example({"topic": "a", "payload": b"", "idempotency_key": "é", "key": "é", "lock_key": True})
    def agree(fields):
        assert outcome(outbox.emit, fields) == outcome(sql_emit, fields)

    agree()


def test_ids_and_lanes_never_change(connect, sql):
    app = connect("psycopg")
    # From `printf 'orders charge-7' | sha256sum` and `printf 7 | sha256sum`.
    assert app.emit("orders", {}, key="7", idempotency_key="charge-7") == uuid.UUID(
        "031a8391d62d89518f94d4f5d8c7326e"
    )
    app.commit()
    assert stored(sql, "lane") == [0x79 % 32]


def test_the_sql_function_takes_every_kind_of_payload(sql):
    first = sql.execute("""SELECT outbox.emit(topic => 'a', payload => '{"id":  7}')""").fetchone()
    for payload in (Json([1]), Jsonb([2]), b"\xff", None):
        sql_emit(sql, topic="a", payload=payload)
    assert sql.execute(
        "SELECT payload, content_type FROM outbox.event ORDER BY seq"
    ).fetchall() == [
        (b'{"id":  7}', "application/json"),
        (b"[1]", "application/json"),
        (b"[2]", "application/json"),
        (b"\xff", "application/octet-stream"),
        (None, None),
    ]
    ids = stored(sql, "id")
    assert (ids[0],) == first
    assert stored(sql, "lane") == [id.int % 32 for id in ids]
    for id, at in zip(ids, stored(sql, "created_at"), strict=True):
        assert id.version == 7
        assert 0 <= at.timestamp() - (id.int >> 80) / 1_000 < 60
