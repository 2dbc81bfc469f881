"""Real servers for tests. See docs/testing.md."""

from tests.rig.wait import wait_until

__all__ = ["wait_until"]
