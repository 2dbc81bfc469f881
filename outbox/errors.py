"""The errors that this package raises on purpose. Each message gives the cause and the remedy."""

__all__ = [
    "ConfigError",
    "InvalidEventError",
    "InvalidMessageError",
    "NotMigratedError",
    "OutboxError",
    "SignatureError",
    "TransactionError",
]


class OutboxError(Exception):
    """The base of every error raised here."""


class ConfigError(OutboxError):
    """A setting or an argument is wrong. Commands exit with status 2."""


class NotMigratedError(OutboxError):
    """The tables are missing, or older than this version needs."""

    def __init__(self, schema: str) -> None:
        super().__init__(schema)
        self.schema = schema

    def __str__(self) -> str:
        option = "" if self.schema == "outbox" else f" --schema {self.schema}"
        return (
            f"The outbox tables in schema {self.schema!r} are missing or out of date. "
            f"Run `outbox migrate{option}`."
        )


class InvalidEventError(OutboxError, ValueError):
    """An event cannot be stored or sent as given. The caller's transaction is still usable."""


class TransactionError(OutboxError):
    """What was passed as `tx` cannot commit a write together with the caller's changes."""


class InvalidMessageError(OutboxError, ValueError):
    """A Kafka message or a webhook request cannot be read as an event."""


class SignatureError(InvalidMessageError):
    """A webhook request is unsigned, wrongly signed or stale. Answer it with 401."""
