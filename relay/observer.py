"""Where telemetry attaches to the pipeline."""

from collections.abc import Mapping, Sequence

from outbox.adapters import Failure, NotSent
from outbox.schemas.message import Message


class Observer:
    def sent(
        self,
        destination: str,
        type: str,
        messages: Sequence[Message],
        started_ns: int,
        failures: Mapping[int, Failure | NotSent],
    ) -> None:
        """Called as each send ends. `started_ns` is Unix time, and `failures` go by index."""
