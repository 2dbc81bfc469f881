"""What the writer and the inbox need from the caller's transaction."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from outbox.database import quote_schema, sqlstate
from outbox.errors import NotMigratedError

if TYPE_CHECKING:
    from outbox.rows import Row

__all__ = ["Transaction", "explain", "render", "returns_rows"]

# The schema, a table or a column does not exist.
_NOT_MIGRATED = {"3F000", "42P01", "42703"}


class Transaction(ABC):
    """Statements name the schema as `{schema}` and each parameter, in order, as `{}`."""

    __slots__ = ()

    def execute(self, sql: str, schema: str, parameters: tuple[Any, ...] = ()) -> Sequence[Any]:
        """Runs a statement and returns its rows, if it has any."""
        try:
            return self._execute(sql, schema, parameters)
        except Exception as error:
            explain(error, schema)
            raise

    def copy(
        self, sql: str, schema: str, types: Sequence[str], rows: Iterable[Sequence[Any]]
    ) -> None:
        """Runs a binary COPY. Only for a transaction that `can_copy`."""
        try:
            self._copy(render(sql, schema, numbered=False), types, rows)
        except Exception as error:
            explain(error, schema)
            raise

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        self._execute("SAVEPOINT outbox", "outbox", ())
        try:
            yield
        except BaseException:
            with suppress(Exception):  # On a lost connection, the first error is the useful one.
                self._execute("ROLLBACK TO SAVEPOINT outbox", "outbox", ())
                self._execute("RELEASE SAVEPOINT outbox", "outbox", ())
            raise
        self._execute("RELEASE SAVEPOINT outbox", "outbox", ())

    def defer(self, schema: str, row: "Row") -> bool:
        """Keeps the row until the commit, if this transaction can."""
        return False

    def write_deferred(self) -> None:  # noqa: B027
        """Writes the rows kept so far, so that the next one follows them."""

    @abstractmethod
    def require_open(self) -> None:
        """Raises TransactionError if a write would commit by itself."""

    @property
    @abstractmethod
    def can_copy(self) -> bool: ...

    @abstractmethod
    def _execute(self, sql: str, schema: str, parameters: tuple[Any, ...]) -> Sequence[Any]: ...

    @abstractmethod
    def _copy(self, sql: str, types: Sequence[str], rows: Iterable[Sequence[Any]]) -> None: ...


@cache
def render(sql: str, schema: str, *, numbered: bool) -> str:
    """The statement with `$1` placeholders if `numbered`, and otherwise with `%s`."""
    marks = [f"${n}" if numbered else "%s" for n in range(1, sql.count("{}") + 1)]
    return sql.format(*marks, schema=quote_schema(schema))


@cache
def returns_rows(sql: str) -> bool:
    """Judged from the text, since in pipeline mode no result has arrived to ask."""
    return sql.lstrip().startswith("SELECT") or "RETURNING" in sql


def explain(error: Exception, schema: str) -> None:
    """Raises a clearer error in place of this one, if there is any."""
    if sqlstate(error) in _NOT_MIGRATED:
        raise NotMigratedError(schema) from error
