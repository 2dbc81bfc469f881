"""Everything that the admin commands do, for Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from outbox.database import connect
from outbox.relay.admin.changes import Change
from outbox.relay.admin.destinations import Destinations
from outbox.relay.admin.events import Attempt, Blocker, Delivery, EventReader, EventState, Story
from outbox.relay.admin.filters import Filter, State
from outbox.relay.admin.pruning import Pruned, Pruning
from outbox.relay.admin.repairs import RepairPlan, Repairs, Sample
from outbox.relay.admin.replay_progress import Replay
from outbox.relay.admin.replays import ReplayPlan, Replays, ReplayTarget
from outbox.relay.admin.status import DestinationStatus, Status, StatusReader
from outbox.relay.config_file import load_database
from outbox.relay.retention.periods import Periods

__all__ = [
    "Admin",
    "Attempt",
    "Blocker",
    "Change",
    "Delivery",
    "DestinationStatus",
    "EventState",
    "Filter",
    "Periods",
    "Pruned",
    "RepairPlan",
    "Replay",
    "ReplayPlan",
    "ReplayTarget",
    "Sample",
    "State",
    "Status",
    "Story",
]


class Admin(
    StatusReader,
    EventReader,
    Repairs,
    Replays,
    Destinations,
    Pruning,
):
    """Looks at an outbox and repairs it. One thread may use it at a time."""

    _url: str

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
        admin = cls(connect(url), schema)
        admin._url = url
        try:
            yield admin
        finally:
            admin.connection.close()

    def reconnect(self) -> None:
        """Replaces a lost connection that `Admin.connect` made."""
        self.connection.close()
        self.connection = connect(self._url)
