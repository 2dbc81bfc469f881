"""Everything that the admin commands do, for Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from outbox.database import connect
from outbox.relay.admin.filters import Filter, State
from outbox.relay.admin.store import Store
from outbox.relay.config_file import load_database

__all__ = [
    "Admin",
    "Filter",
    "State",
]


class Admin(
    Store,
):
    """Looks at an outbox and repairs it. One thread may use it at a time."""

    @classmethod
    @contextmanager
    def connect(
        cls,
        database_url: str | None = None,
        *,
        schema: str | None = None,
        config: Path | str | None = None,
    ) -> Iterator[Self]:
        """Takes what is not given from the environment and outbox.toml, as the commands do."""
        url, schema = load_database(config, database_url=database_url, schema=schema)
        with connect(url) as connection:
            yield cls(connection, schema)
