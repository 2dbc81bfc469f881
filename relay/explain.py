"""An expected failure, in words for an operator."""

from outbox.errors import OutboxError

__all__ = ["explain"]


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
        return f"PostgreSQL refused: {reason}. Use a role with the relay's privileges."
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
