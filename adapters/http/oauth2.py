"""Access tokens by the OAuth2 client credentials grant."""

import asyncio
import time
from urllib.parse import urlencode

import orjson
from yarl import URL

from outbox.adapters.http.headers import is_value, retry_after
from outbox.adapters.http.redaction import Redactor
from outbox.adapters.http.settings import OAuth2Settings
from outbox.adapters.http.transport import Answer, Transport
from outbox.adapters.outcomes import Unavailable

__all__ = ["Tokens"]


class Tokens:
    """Keeps one token for all concurrent requests, and renews it shortly before it expires."""

    def __init__(
        self, settings: OAuth2Settings, transport: Transport, redactor: Redactor, timeout: float
    ) -> None:
        self._transport = transport
        self._redactor = redactor
        self._timeout = transport.within(timeout)
        self._url = URL(settings.token_url.get_secret_value())
        self._headers = {
            "Content-Type": "application/x-www-form-urlencoded",
            "Accept": "application/json",
            "Accept-Encoding": "identity",
        }
        fields = settings.parameters | {"grant_type": "client_credentials"}
        if settings.scope:
            fields["scope"] = settings.scope
        if settings.credentials_in == "header":
            self._headers["Authorization"] = settings.basic_authorization()
        else:
            fields["client_id"] = settings.client_id
            fields["client_secret"] = settings.client_secret.get_secret_value()
        self._form = urlencode(fields).encode()
        self._authorization = ""
        self._renew_at = 0.0
        self._fetch: asyncio.Task[str | Unavailable] | None = None

    async def authorization(self) -> str | Unavailable:
        if time.monotonic() < self._renew_at:
            return self._authorization
        if self._fetch is None or self._fetch.done():
            self._fetch = asyncio.create_task(self._renew())
        return await asyncio.shield(self._fetch)

    def refused(self, authorization: str) -> None:
        if authorization == self._authorization:
            self._renew_at = 0.0

    async def _renew(self) -> str | Unavailable:
        asked_at = time.monotonic()
        answer = await self._transport.request(
            "POST", self._url, self._headers, self._form, self._timeout
        )
        if not isinstance(answer, Answer):
            return Unavailable(f"no OAuth2 token: {answer.reason}")
        if not 200 <= answer.status < 300:
            return Unavailable(
                f"no OAuth2 token: token_url answered {answer.summary}",
                after=retry_after(answer.headers),
            )
        try:
            grant = orjson.loads(answer.body)
            token, lifetime = grant["access_token"], float(grant.get("expires_in") or 3_600)
        except (ValueError, LookupError, TypeError):
            token = None
        if not (token and isinstance(token, str) and is_value(token)):
            return Unavailable("no OAuth2 token: the answer of token_url holds no access_token")
        self._redactor.add_token(token)
        self._authorization = f"Bearer {token}"
        self._renew_at = asked_at + lifetime - min(60.0, lifetime / 2)
        return self._authorization
