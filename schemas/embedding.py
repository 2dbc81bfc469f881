"""A payload as members of a JSON envelope."""

from base64 import b64encode

import orjson

from outbox.schemas.message import JSON, Message

__all__ = ["data_members"]


def data_members(message: Message) -> dict[str, object]:
    """JSON goes byte for byte in `data`, anything else in `data_base64`, a tombstone in neither."""
    payload = message.payload
    if payload is None:
        return {}
    # `emit` has checked whatever is labelled with exactly this type.
    if message.content_type == JSON or _is_other_json(message.content_type or "", payload):
        return {"data": orjson.Fragment(payload)}
    return {"data_base64": b64encode(payload).decode()}


def _is_other_json(content_type: str, payload: bytes) -> bool:
    if not content_type.partition(";")[0].strip().lower().endswith(("/json", "+json")):
        return False
    # Bytes that are labelled wrongly would break the envelope, or add members to it.
    try:
        orjson.loads(payload)
    except ValueError:
        return False
    return True
