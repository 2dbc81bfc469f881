"""Work that is safe to start twice. See docs/jobs.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from outbox.jobs.errors import InProgressError, LeaseLostError, PrunedSlotError, RunError

if TYPE_CHECKING:
    from outbox.jobs.api import Job, aonce, job, once
    from outbox.jobs.run import AsyncRun, Run

__all__ = [
    "AsyncRun",
    "InProgressError",
    "Job",
    "LeaseLostError",
    "PrunedSlotError",
    "Run",
    "RunError",
    "aonce",
    "job",
    "once",
]


def __getattr__(name: str) -> Any:
    # The relay reads job history, and need not load SQLAlchemy's ORM for it.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'run' if name.endswith('Run') else 'api'}"), name)
