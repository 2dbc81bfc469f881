"""Test what your application emits, without a relay or a broker. See docs/test-kit.md."""

from outbox.testing.events import (
    Events,
    aemitted,
    assert_emitted,
    assert_not_emitted,
    emitted,
)
from outbox.testing.recording import RecordingDestination, adrain, drain

__all__ = [
    "Events",
    "RecordingDestination",
    "adrain",
    "aemitted",
    "assert_emitted",
    "assert_not_emitted",
    "drain",
    "emitted",
]

# The fixtures are apart, so that the rest works without pytest.
pytest_plugins = ["outbox.testing.fixtures"]
