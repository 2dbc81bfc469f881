"""Why a run did not start, or may not commit."""

from outbox.errors import OutboxError

__all__ = ["InProgressError", "Interrupted", "LeaseLostError", "PrunedSlotError", "RunError"]


class InProgressError(OutboxError):
    """Another process is running this key, or another slot of this job."""


class LeaseLostError(OutboxError):
    """This attempt timed out or was taken over. Nothing more that it does can commit."""


class PrunedSlotError(OutboxError):
    """The slot is older than the job's history, so whether it ran is unknown."""


class RunError(OutboxError):
    """The job used its run in a way that could lose or repeat work."""


class Interrupted(BaseException):
    """Ends a run between steps at shutdown. A job's `except Exception` must not skip steps."""
