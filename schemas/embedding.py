"""A payload as members of a JSON envelope."""

from base64 import b64encode

import orjson

from outbox.schemas.message import JSON, Message

__all__ = ["data_members"]


def data_members(message: Message) -> dict[str, object]:
    """JSON goes byte for byte in `data`, anything else in `data_base64`, a tombstone in neither."""
    payload, content_type = message.payload, message.content_type
    if payload is None:
        return {}
    if content_type == JSON or _names_json(content_type or ""):
        # Bytes may be labelled wrongly, and would then break the envelope or add members to it.
        try:
            orjson.loads(payload)
        except ValueError:
            pass
        else:
            return {"data": orjson.Fragment(payload)}
    return {"data_base64": b64encode(payload).decode()}


def _names_json(content_type: str) -> bool:
    return content_type.partition(";")[0].strip().lower().endswith(("/json", "+json"))
