"""Keeps the tables small: prunes what has expired, merges receipts and notes unrouted events."""

from outbox.relay.retention.housekeeper import keep_house

__all__ = ["keep_house"]
