"""Runs the manual's Django recipe on the empty database at argv[1], in a process of its own."""

import sys

import django
import pytest
from django.conf import settings
from django.db import InternalError, connection, connections, models, transaction
from django.db.migrations.state import ProjectState
from psycopg.conninfo import conninfo_to_dict

import outbox
from outbox.testing import emitted
from tests.rig.docs import code_block

address = conninfo_to_dict(sys.argv[1])
database = {"ENGINE": "django.db.backends.postgresql", "NAME": address.pop("dbname")}
settings.configure(DATABASES={"default": database | {"OPTIONS": address}})
django.setup()


class Order(models.Model):
    product = models.TextField()

    class Meta:
        app_label = "shop"


recipe = {"Order": Order}
exec(code_block("docs/recipes.md", "def place_order"), recipe)
exec(code_block("docs/recipes.md", "class Migration"), recipe)
with connection.schema_editor(atomic=recipe["Migration"].atomic) as editor:
    editor.create_model(Order)
    recipe["Migration"]("0001_outbox", "shop").apply(ProjectState(), editor)

with transaction.atomic():
    kept = recipe["place_order"]("tea")
    with pytest.raises(KeyError), transaction.atomic():
        recipe["place_order"]("coffee")
        raise KeyError
    outbox.emit_many(connections["default"], [outbox.Event("bulk", {})] * 20)
    assert outbox.inbox.claim(connection, "billing", "1")
with pytest.raises(outbox.TransactionError, match=r"transaction\.atomic"):
    outbox.emit(connection, "outside", {})
with pytest.raises(outbox.NotMigratedError), transaction.atomic():
    outbox.Outbox("missing").emit(connection, "a", {})
with pytest.raises(InternalError, match="read-only"), transaction.atomic():
    connection.cursor().execute("SET TRANSACTION READ ONLY")
    outbox.emit(connection, "a", {})

assert [event.topic for event in emitted(connection)] == ["orders"] + ["bulk"] * 20
emitted(connection).assert_emitted("orders", payload={"id": kept.pk})
