"""Keeps a destination's credentials out of what is stored and logged, should a server echo them."""

import json
import re
from base64 import b64decode
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote, quote_plus

from yarl import URL

from outbox.adapters.http.headers import basic_authorization
from outbox.adapters.http.settings import HttpSettings

__all__ = ["Redactor"]

_SECRET_NAME = re.compile(r"auth|cookie|credential|key|pass|secret|sig|token", re.IGNORECASE)
# Answers repeat these for good reasons, and applications read stored answers.
_PUBLIC_NAME = re.compile(r"accept.*|content-.*|prefer|user-agent|.*version|.*-account", re.I)
# Replacing anything shorter would garble more than it hides.
_SHORTEST_SECRET = 4
_SHORTEST_UNNAMED_SECRET = 8


class Redactor:
    def __init__(self, settings: HttpSettings, *more: str) -> None:
        self._configured = [*_credentials(settings), *more]
        self._tokens: deque[str] = deque(maxlen=4)
        self._spell()

    def add_token(self, token: str) -> None:
        self._tokens.append(token)
        self._spell()

    def body(self, body: bytes, *, cut: bool = False) -> bytes:
        """`cut` says that the body stops short, perhaps in the middle of a secret."""
        for spelling in self._spellings:
            body = body.replace(spelling, b"[redacted]")
        if cut and self._spellings:
            return body[: -len(self._spellings[0])]
        return body

    def text(self, text: str) -> str:
        return self.body(text.encode(errors="replace")).decode(errors="replace")

    def _spell(self) -> None:
        spellings = set()
        for secret in (*self._configured, *self._tokens):
            if len(secret) >= _SHORTEST_SECRET and secret not in ("true", "false", "null"):
                escaped = json.dumps(secret)[1:-1]
                spellings |= {secret, escaped, escaped.replace("/", r"\/")}
                spellings |= {quote(secret), quote(secret, safe=""), quote_plus(secret)}
        self._spellings = sorted((each.encode() for each in spellings), key=len, reverse=True)


def _credentials(settings: HttpSettings) -> Iterator[str]:
    named = [(name, value.get_secret_value()) for name, value in settings.headers.items()]
    oauth2 = settings.oauth2
    token_url = oauth2.token_url if oauth2 else None
    for address in filter(None, (settings.url, settings.proxy, token_url)):
        url = URL(address.get_secret_value())
        named += url.query.items()
        if url.user or url.password:
            named.append(("authorization", basic_authorization(url.user, url.password)))
    if oauth2:
        secret = oauth2.client_secret.get_secret_value()
        named += [("secret", secret), ("authorization", oauth2.basic_authorization())]
    for name, value in named:
        if _SECRET_NAME.search(name):
            yield value
            yield from _parts(value)
        elif len(value) >= _SHORTEST_UNNAMED_SECRET and not _PUBLIC_NAME.fullmatch(name):
            yield value


def _parts(value: str) -> Iterator[str]:
    """The token in "Bearer token", and what is inside "Basic ..."."""
    scheme, _, token = value.partition(" ")
    yield token
    if scheme.lower() == "basic":
        with suppress(ValueError):
            user, _, password = b64decode(token).decode().partition(":")
            yield password
            # Some providers take the key as the user's name.
            if not password or len(user) >= _SHORTEST_UNNAMED_SECRET:
                yield user
