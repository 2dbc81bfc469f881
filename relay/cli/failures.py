"""Turns every expected failure into one line on stderr and an exit status."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from outbox.errors import ConfigError, OutboxError
from outbox.relay.cli.output import say

__all__ = ["explain", "one_line_errors"]


@contextmanager
def one_line_errors() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain on flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        say(f"Error: {message}", err=True)
        sys.exit(2 if isinstance(error, ConfigError | UnicodeEncodeError) else 1)


def explain(error: BaseException) -> str | None:
    """The cause and the remedy on one line, or None if the error is a bug."""
    if isinstance(error, OutboxError | OSError):
        return _one_line(error)
    if isinstance(error, UnicodeEncodeError):
        return "An argument or a variable is not valid UTF-8. Check the terminal's encoding."

    import psycopg

    cause = getattr(error, "orig", error)  # Migrations run through SQLAlchemy, which wraps it.
    if not isinstance(cause, psycopg.Error):
        return None
    reason = _one_line(cause.diag.message_primary or str(cause).partition("\n")[0]).rstrip(".")
    if isinstance(cause, psycopg.errors.InsufficientPrivilege):
        return f"PostgreSQL refused: {reason}. Use the relay's role, or see `outbox doctor`."
    if isinstance(cause, psycopg.errors.ReadOnlySqlTransaction):
        return f"PostgreSQL refused: {reason}. Connect to the primary."
    if isinstance(cause, psycopg.OperationalError) and cause.sqlstate is None:
        return (
            f"Cannot reach PostgreSQL: {reason.removeprefix('connection failed: ')}. "
            "Check the database URL, and that the server is up."
        )
    return f"PostgreSQL answered: {reason}."


def _one_line(text: object) -> str:
    return " ".join(str(text).split())
