"""Standard Webhooks: the body, and its symmetric signature."""

import hmac
from base64 import b64decode, b64encode
from collections.abc import Iterable

import orjson

from outbox.schemas.embedding import data_members
from outbox.schemas.message import Message

__all__ = ["Signer", "decode_secret", "standard_body"]

_SHORTEST_KEY = 16


def decode_secret(secret: str) -> bytes:
    """The signing key in `whsec_<base64>`. The prefix and the padding are optional."""
    encoded = secret.strip().removeprefix("whsec_").rstrip("=")
    try:
        key = b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < _SHORTEST_KEY:
        raise ValueError(
            f"a webhook secret is whsec_ and the base64 of at least {_SHORTEST_KEY} random bytes: "
            "make one with `echo whsec_$(openssl rand -base64 32)`"
        )
    return key


class Signer:
    """Signs with each of several secrets, so that they can be rotated."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._keyed = [hmac.new(decode_secret(secret), digestmod="sha256") for secret in secrets]

    def sign(self, webhook_id: str, timestamp: str, body: bytes) -> str:
        """The value of `webhook-signature`: `v1,<base64>` for each secret, with spaces between."""
        content = f"{webhook_id}.{timestamp}.".encode() + body
        signatures = []
        for keyed in self._keyed:
            mac = keyed.copy()
            mac.update(content)
            signatures.append("v1," + b64encode(mac.digest()).decode())
        return " ".join(signatures)


def standard_body(message: Message) -> bytes:
    """`{"type", "timestamp", "data"}`, with a JSON payload's exact bytes as `data`.

    Any other payload goes in `data_base64`, and leaves `data` null.
    """
    envelope = {"type": message.type or message.topic, "timestamp": message.time, "data": None}
    return orjson.dumps(envelope | data_members(message))
