"""The fault harness. See docs/testing.md."""
