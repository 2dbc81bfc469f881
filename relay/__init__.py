"""The relay: reads the event log, publishes it, and records what was acknowledged."""
