"""Calls to an HTTP API whose effects must not happen twice."""

from outbox.adapters.api.adapter import ApiAdapter
from outbox.adapters.api.settings import ApiSettings

__all__ = ["ApiAdapter", "ApiSettings"]
