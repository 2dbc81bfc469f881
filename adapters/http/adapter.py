"""The base of the webhook and API adapters: connections, credentials and secrecy."""

import time
from collections.abc import Iterable
from typing import TypeVar

from yarl import URL

from outbox.adapters.http.headers import EventHeaders, basic_authorization, retry_after
from outbox.adapters.http.oauth2 import Tokens
from outbox.adapters.http.redaction import Redactor
from outbox.adapters.http.settings import HttpSettings
from outbox.adapters.http.transport import BODY_LIMIT, Answer, Transport
from outbox.adapters.outcomes import Response, Unavailable, Unknown
from outbox.adapters.protocol import Adapter, Destination, Finding

__all__ = ["REFUSALS", "HttpAdapter"]

HttpSettingsT = TypeVar("HttpSettingsT", bound=HttpSettings)

REFUSALS = {
    401: "check the credentials",
    403: "check the credentials and their permissions",
    407: "check the proxy's credentials",
    429: "asked to slow down",
}
"""Statuses that turn away the caller, whatever the event."""


class HttpAdapter(Adapter[HttpSettingsT]):
    def __init__(
        self,
        settings: HttpSettingsT,
        destination: Destination,
        *,
        own_headers: Iterable[str] = (),
        secrets: Iterable[str] = (),
    ) -> None:
        super().__init__(settings, destination)
        url = URL(settings.url.get_secret_value())
        self._url = url.with_user(None)
        self._configured = {
            name.lower(): v.get_secret_value() for name, v in settings.headers.items()
        }
        self._configured["accept-encoding"] = "identity"
        self._configured.setdefault("user-agent", "outbox-relay")
        if url.user or url.password:
            self._configured["authorization"] = basic_authorization(url.user, url.password)
        self._event_headers = EventHeaders([*self._configured, *own_headers])
        self._redactor = Redactor(settings, *secrets)
        # A server may close an idle connection just as a request is written to it, which looks
        # like a lost answer. Without keys that would need an operator, so each call connects anew.
        self._transport = Transport(settings, self._redactor, reuse=self.key_window != 0)
        # The relay calls any overrun of `timeout` unknown, even one that never connected.
        self._seconds = settings.timeout - min(0.5, settings.timeout / 10)
        self._timeout = self._transport.within(self._seconds)
        self._tokens = settings.oauth2 and Tokens(
            settings.oauth2, self._transport, self._redactor, self._seconds / 2
        )
        self.obeys_timeout = not self._tokens

    async def open(self) -> None:
        await self._transport.open()

    async def close(self) -> None:
        await self._transport.close()

    async def check(self) -> list[Finding]:
        findings = []
        if failure := await self._transport.probe(self._url, self._timeout):
            findings.append(Finding(failure.reason, "Check url, proxy, ca_file and the network."))
        if self._tokens and isinstance(token := await self._tokens.authorization(), Unavailable):
            findings.append(Finding(token.reason, "Check the settings under oauth2."))
        return findings

    async def _request(
        self, method: str, url: URL, headers: dict[str, str], body: bytes | None
    ) -> Answer | Unavailable | Unknown:
        headers.update(self._configured)
        if not self._tokens:
            return await self._transport.request(method, url, headers, body, self._timeout)
        deadline = time.monotonic() + self._seconds
        authorization = await self._tokens.authorization()
        if isinstance(authorization, Unavailable):
            return authorization
        headers["authorization"] = authorization
        timeout = self._transport.within(max(deadline - time.monotonic(), self._seconds / 2))
        answer = await self._transport.request(method, url, headers, body, timeout)
        if isinstance(answer, Answer) and answer.status == 401:
            self._tokens.refused(authorization)
        return answer

    def _stored(self, answer: Answer) -> Response:
        cut = answer.interrupted or len(answer.body) >= BODY_LIMIT
        return Response(answer.status, self._redactor.body(answer.body, cut=cut)[:BODY_LIMIT])

    def _refusal(self, answer: Answer) -> Unavailable:
        return Unavailable(
            f"{answer.summary}: {REFUSALS[answer.status]}",
            response=self._stored(answer),
            after=retry_after(answer.headers),
        )
