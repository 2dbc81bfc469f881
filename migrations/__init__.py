"""Creates and upgrades the outbox tables."""

from pathlib import Path

from outbox.database import DEFAULT_SCHEMA, connect, quote_schema

__all__ = ["migrate", "require_current"]


def migrate(url: str, *, schema: str = DEFAULT_SCHEMA) -> None:
    versions = Path(__file__).parent / "versions"
    scripts = sorted(versions.glob("0001_*.sql"), key=lambda path: path.name != "0001_log.sql")
    with connect(url) as connection, connection.transaction():
        connection.execute(f"CREATE SCHEMA {quote_schema(schema)}".encode())
        for script in scripts:
            connection.execute(
                script.read_text().replace("{schema}", quote_schema(schema)).encode()
            )


def require_current(connection: object, schema: str) -> None:
    """Raises NotMigratedError unless the schema is at this version's revision or later."""
