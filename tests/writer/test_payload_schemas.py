import json
import shlex
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, create_model

import outbox
from outbox import InvalidEventError, SchemaRegistry
from outbox.errors import ConfigError
from outbox.schemas.compatibility import breaking_changes
from outbox.schemas.registry import default_registry
from outbox.schemas.snapshot import Snapshot
from tests.rig.docs import code_block
from tests.writer.apps import stored


class Line(BaseModel):
    quantity: int = Field(gt=0)


class Placed(BaseModel):
    lines: list[Line]


@dataclass
class PlainLine:
    quantity: int


@dataclass
class PlainPlaced:
    lines: list[PlainLine]


@pytest.fixture
def registry():
    return SchemaRegistry()


@pytest.fixture
def app(connect, registry):
    return connect("psycopg", box=outbox.Outbox(schemas=registry))


@pytest.mark.parametrize("definition", [Placed, PlainPlaced, "file"])
def test_a_bad_payload_is_refused_by_field_and_a_good_one_names_its_schema(
    app, registry, sql, tmp_path, definition
):
    if definition == "file":
        definition = tmp_path / "placed.json"
        definition.write_text(json.dumps(Placed.model_json_schema()), "utf-8-sig")
    registry.register("placed", definition, version=2)
    for payload, field in (
        ({"lines": [{"quantity": "4242"}]}, r"\['lines'\]\[0\]\['quantity'\]"),
        (PlainPlaced([PlainLine("4242")]), "quantity"),
        ({"card": "4242"}, "lines"),
        (b"4242 not json", "JSON"),
        (None, "object"),
    ):
        with pytest.raises(InvalidEventError, match=f"'placed', version 2.*{field}") as refusal:
            app.emit("a", payload, type="placed")
        assert "4242" not in str(refusal.value)
    with pytest.raises(InvalidEventError, match=r"index 0.*lines"):
        app.emit_many([outbox.Event("a", {}, type="placed")])
    for payload in (Placed(lines=[Line(quantity=1)]), {"lines": []}, b'{"lines": []}'):
        app.emit("a", payload, type="placed")
    app.emit("a", {}, type="unregistered")
    app.commit()
    assert stored(sql, "dataschema") == ["urn:outbox:schema:placed:2"] * 3 + [None]


def test_an_instance_keeps_its_own_version(app, registry, sql):
    @dataclass
    class Paid:
        at: datetime
        amount: Decimal

    registry.register("t", Paid, version=2, uri="https://example.com/paid")
    registry.register("t", Line)
    registry.register("t", Line)
    app.emit("a", Line(quantity=1), type="t")
    app.emit("a", {"at": datetime.now(UTC), "amount": Decimal("0.10")}, type="t")
    with pytest.raises(InvalidEventError, match="greater than 0"):
        app.emit("a", Line.model_construct(quantity=0), type="t")
    app.commit()
    assert stored(sql, "dataschema") == ["urn:outbox:schema:t:1", "https://example.com/paid"]


def test_bad_registrations_are_refused(registry, tmp_path):
    registry.register("t", Line)
    for type, definition, options in (
        ("t", Placed, {}),
        ("u", Line, {"version": 0}),
        ("u", Line, {"uri": "not a uri"}),
        ("u", tmp_path / "missing.json", {}),
        ("u", {"type": "nonsense"}, {}),
        ("u", {"properties": {"default": {"$ref": "other.json"}}}, {}),
        ("u", {"$ref": "#/$defs/missing"}, {}),
        ("u", SchemaRegistry, {}),
        ("u", Line(quantity=1), {}),
        (Line, "u", {}),
    ):
        with pytest.raises(ConfigError):
            registry.register(type, definition, **options)
    assert list(registry.types) == ["t"]


def model(forbid=False, **fields):
    fields = {name: f if isinstance(f, tuple) else (f, ...) for name, f in fields.items()}
    return create_model(
        "M", __config__=ConfigDict(extra="forbid" if forbid else "ignore"), **fields
    )


def tree(leaf):
    return model(value=leaf, children=list["M"])  # noqa: F821


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        (model(a=int), model(a=int, b=str), None),
        (model(a=(int | None, None)), model(a=int), None),
        (model(a=float), model(a=(int, Field(description="d", ge=0))), None),
        (model(a=Literal["x", "y"]), model(a=Literal["x"]), None),
        (model(a=Line | None), model(a=model(quantity=(int, Field(gt=1)), b=int) | None), None),
        (tree(float), tree(int), None),
        (tree(int), tree(str), "payload.value can now be string, and was integer"),
        (model(a=int), model(b=int), "payload.a was removed"),
        (model(a=int), model(a=(int, 0)), "payload.a is no longer required"),
        (model(a=int), model(a=int | None), "payload.a can now be null, and was integer"),
        (model(a=Literal["x"]), model(a=Literal["x", "y"]), "payload.a can now be 'y'"),
        (model(True, a=int), model(True, a=int, b=int), "payload.b was not allowed"),
        (model(a=datetime), model(a=str), "payload.a no longer has format 'date-time'"),
        (Placed, PlainPlaced, "payload.lines[].quantity no longer has exclusiveMinimum 0"),
        (dict[str, int], dict[str, str], "payload.* can now be string, and was integer"),
        (model(a=Line | None), model(a=model() | None), "payload.a.quantity was removed"),
        (tuple[model(a=int)], tuple[model(a=str)], "payload has a changed prefixItems"),
    ],
)
def test_what_breaks_a_consumer(old, new, change):
    schemas = [TypeAdapter(each).json_schema() for each in (old, new)]
    assert breaking_changes(*schemas) == ([change] if change else [])
    assert breaking_changes(schemas[0], schemas[0]) == []


def test_a_change_called_safe_never_admits_a_payload_that_the_old_schema_refuses():
    leaves = st.sampled_from(
        [
            *({"type": t} for t in ("integer", "number", "string", "null", ["string", "null"])),
            *({"type": "integer", bound: n} for bound in ("minimum", "maximum") for n in (0, 1)),
            *({"enum": values} for values in ([0], [0, "x"], [True])),
            {"type": "string", "pattern": "x"},
            {},
        ]
    )
    shapes = [
        lambda s: s,
        lambda s: {"type": "array", "items": s},
        lambda s: {"anyOf": [s, {"type": "null"}]},
        lambda s: {"oneOf": [s, {"type": "integer"}]},
        lambda s: {"type": "object", "properties": {"a": s}},
        lambda s: {"type": "object", "properties": {"a": s}, "required": ["a"]},
        lambda s: {"type": "object", "additionalProperties": s},
        lambda s: {"$defs": {"d": s}, "not": {"$ref": "#/$defs/d"}},
        lambda s: {"$defs": {"d": s}, "$ref": "#/$defs/d", "minimum": 0},
    ]
    scalars = [-1, 0, 1, 2, 0.5, "", "x", None, True]
    payloads = [{}, *(form for v in scalars for form in (v, [v], {"a": v}))]

    @settings(max_examples=600, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(shapes), st.none() | st.sampled_from(shapes), leaves, leaves)
    def sound(old_shape, new_shape, old_leaf, new_leaf):
        old, new = old_shape(old_leaf), (new_shape or old_shape)(new_leaf)
        if not breaking_changes(old, new):
            was, now = (jsonschema.Draft202012Validator(s).is_valid for s in (old, new))
            assert [payload for payload in payloads if now(payload) and not was(payload)] == []

    sound()


def test_many_models_that_refer_to_each_other():
    def syntax_tree(leaf):
        node = {"$ref": "#/$defs/node"}
        kinds = [
            {"properties": {"kind": {"const": n}, "left": node, "right": node, "value": leaf}}
            for n in range(15)
        ]
        return node | {"$defs": {"node": {"oneOf": kinds, "discriminator": {}}}}

    assert breaking_changes(syntax_tree({"type": "number"}), syntax_tree({"type": "integer"})) == []
    changes = breaking_changes(syntax_tree({"type": "integer"}), syntax_tree({"type": "number"}))
    assert "payload.value can now be number, and was integer" in changes


def test_versions_may_be_replaced_but_not_withdrawn():
    committed = Snapshot([], {"a": {1: {}}, "b": {1: {}, 2: {}}, "c": {1: {}}})
    found = Snapshot([], {"a": {2: {}}, "b": {1: {}}}).compared_with(committed)
    assert found.compatible == ["a v1: replaced by v2", "a v2: new"]
    assert found.breaking == ["b v2: no longer registered", "c v1: no longer registered"]


def test_the_manuals_example_and_error(connect, monkeypatch):
    monkeypatch.setattr(default_registry, "types", {})
    exec(code_block("docs/schemas.md", "register_schema"), {"__name__": __name__})
    with pytest.raises(InvalidEventError) as refusal:
        connect("psycopg").emit("a", {"id": "7", "currency": "EUR"}, type="order.placed")
    assert str(refusal.value) == code_block("docs/schemas.md", "does not fit").strip()


def test_the_commands_guard_the_committed_schemas(cli, tmp_path):
    source = code_block("docs/schemas.md", "register_schema")
    export, check = (
        shlex.split(code_block("docs/schemas.md", f"schemas {name}"))[1:]
        for name in ("export", "check")
    )

    def run(code, *arguments):
        (tmp_path / "events.py").write_text(code)
        return cli(*arguments, env={"PYTHONDONTWRITEBYTECODE": "1"})

    assert run(source, *check).returncode == 2
    assert run(source, *export).returncode == 0
    added = source.replace("    id: int", "    id: int\n    note: str")
    assert run(added, *check).returncode == 0
    assert run(added, *check, "--strict").returncode == 1
    broken = source.replace("id: int", "id: str")
    assert run(broken, *export).returncode == 1
    result = run(broken, *check, "--json")
    assert result.returncode == 1
    assert json.loads(result.stdout)["breaking"] == [
        "order.placed v1: payload.id can now be string, and was integer"
    ]
    assert run(broken, *export, "--force").returncode == 0
    assert run(broken, *check, "--strict").returncode == 0
