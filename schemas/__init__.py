"""The event, its wire formats and payload schemas."""
