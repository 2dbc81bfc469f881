"""A transactional outbox for PostgreSQL: `outbox.emit(tx, topic, payload)` in your transaction."""

from importlib import import_module
from typing import TYPE_CHECKING

from outbox.errors import (
    ConfigError,
    InvalidEventError,
    InvalidMessageError,
    NotMigratedError,
    OutboxError,
    SignatureError,
    TransactionError,
)

__all__ = [
    "ConfigError",
    "Event",
    "InvalidEventError",
    "InvalidMessageError",
    "NotMigratedError",
    "Outbox",
    "OutboxError",
    "SchemaRegistry",
    "SignatureError",
    "TransactionError",
    "aemit",
    "aemit_many",
    "aonce",
    "emit",
    "emit_many",
    "inbox",
    "job",
    "jobs",
    "migrations",
    "once",
    "register_schema",
    "testing",
]

# Every command passes through this module, so the rest is imported on first use.
_HOMES = {
    "Event": "outbox.schemas.event",
    "Outbox": "outbox.writer",
    "SchemaRegistry": "outbox.schemas.registry",
    "register_schema": "outbox.schemas.registry",
    "aemit": "outbox.writer",
    "aemit_many": "outbox.writer",
    "emit": "outbox.writer",
    "emit_many": "outbox.writer",
    "aonce": "outbox.jobs",
    "job": "outbox.jobs",
    "once": "outbox.jobs",
}

if TYPE_CHECKING:
    from outbox import inbox, jobs, migrations, testing
    from outbox.jobs import aonce, job, once
    from outbox.schemas.event import Event
    from outbox.schemas.registry import SchemaRegistry, register_schema
    from outbox.writer import Outbox, aemit, aemit_many, emit, emit_many
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'outbox' has no attribute {name!r}")
        if name not in _HOMES:
            return import_module(f"outbox.{name}")
        value = globals()[name] = getattr(import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return __all__
