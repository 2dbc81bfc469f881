"""Keeps a Session's events until its commit, so that they follow every row lock that it takes.

The hooks are on the engine, not the Session. A Session's `before_commit` runs ahead of the final
flush and of other listeners; the connection's `commit` runs after all of them.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection, Engine, RootTransaction, event

from outbox.drivers.base import Transaction
from outbox.rows import Row
from outbox.storage import batches, insert, lock_keys

__all__ = ["add", "write"]


class _Entry(NamedTuple):
    schema: str
    row: Row
    savepoints: tuple[str, ...]


class _Write(NamedTuple):
    """Entries were written early, inside savepoints whose rollback would undo that."""

    written_before: int
    savepoints: tuple[str, ...]


@dataclass(slots=True)
class _Buffer:
    wrap: Callable[[Connection], Transaction]
    entries: list[_Entry] = field(default_factory=list)
    written: int = 0
    writes: list[_Write] = field(default_factory=list)


# A buffer goes with its transaction, however that ends.
_buffers: WeakKeyDictionary[RootTransaction, _Buffer] = WeakKeyDictionary()
_hooked: WeakSet[Engine] = WeakSet()
_hooking = threading.Lock()


def add(
    connection: Connection, schema: str, row: Row, wrap: Callable[[Connection], Transaction]
) -> None:
    if connection.engine not in _hooked:
        _hook(connection.engine)
    root = connection.get_transaction()
    assert root is not None
    if (buffer := _buffers.get(root)) is None:
        buffer = _buffers[root] = _Buffer(wrap)
    buffer.entries.append(_Entry(schema, row, _open_savepoints(connection)))


def write(connection: Connection) -> None:
    buffer = _buffer_of(connection)
    if buffer is None or not (entries := buffer.entries[buffer.written :]):
        return
    transaction = buffer.wrap(connection)
    lock_keys(transaction, entries[0].schema, [entry.row for entry in entries])
    for schema, run in groupby(entries, lambda entry: entry.schema):
        for batch in batches(entry.row for entry in run):
            insert(transaction, schema, batch)
    if savepoints := _open_savepoints(connection):
        buffer.writes.append(_Write(buffer.written, savepoints))
        buffer.written = len(buffer.entries)
    else:
        buffer.entries, buffer.written, buffer.writes = [], 0, []


def _hook(engine: Engine) -> None:
    with _hooking:
        if engine not in _hooked:
            for name in ("commit", "prepare_twophase", "commit_twophase"):
                event.listen(engine, name, _before_commit)
            event.listen(engine, "rollback_savepoint", _forget_savepoint)
            _hooked.add(engine)


def _before_commit(connection: Connection, *two_phase_details: Any) -> None:
    try:
        write(connection)
    except BaseException as error:
        # SQLAlchemy takes a failed commit to have ended the transaction, and would hand this one
        # back to the pool still open. Closing the connection ends it in every state.
        connection.invalidate(error)
        raise


def _forget_savepoint(connection: Connection, name: str, context: None) -> None:
    if (buffer := _buffer_of(connection)) is None:
        return
    while buffer.entries and name in buffer.entries[-1].savepoints:
        buffer.entries.pop()
    while buffer.writes and name in buffer.writes[-1].savepoints:
        buffer.written = buffer.writes.pop().written_before


def _buffer_of(connection: Connection) -> _Buffer | None:
    root = connection.get_transaction()
    return None if root is None else _buffers.get(root)


def _open_savepoints(connection: Connection) -> tuple[str, ...]:
    names = []
    nested = connection.get_nested_transaction()
    while nested is not None:
        names.append(nested._savepoint)
        nested = nested._previous_nested
    return tuple(names)
