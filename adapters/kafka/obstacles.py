"""What the cluster has lately refused. It outlives the producers that found out."""

import time

__all__ = ["Obstacles"]


class Obstacles:
    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        """The largest batch that no topic has refused."""
        self._barred: dict[str, dict[int | None, tuple[float, str]]] = {}

    def bar(self, topic: str, partition: int | None, reason: str, seconds: float) -> None:
        """Has events fail at once for a while, so that they delay no others."""
        self._barred.setdefault(topic, {})[partition] = (time.monotonic() + seconds, reason)

    def last_reason(self, topic: str) -> str:
        """Why the whole topic was last barred, however long ago. Empty if it never was."""
        return self._barred.get(topic, {}).get(None, (0.0, ""))[1]

    def reasons(self, topic: str) -> dict[int | None, str]:
        """Why partitions are barred now. None stands for the whole topic."""
        now = time.monotonic()
        barred = self._barred.get(topic, {})
        return {partition: why for partition, (until, why) in barred.items() if until > now}
