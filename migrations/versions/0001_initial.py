"""Create the outbox."""

from collections.abc import Callable
from pathlib import Path

revision = "0001"
down_revision = None


def upgrade(execute: Callable[[str], object], schema: str) -> None:
    scripts = Path(__file__).parent.glob("0001_*.sql")
    # The other parts build on the log.
    for script in sorted(scripts, key=lambda path: (path.name != "0001_log.sql", path.name)):
        execute(script.read_text("utf-8").replace("{schema}", schema))
