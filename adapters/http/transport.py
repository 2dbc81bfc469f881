"""Makes a request exactly once, and knows whether a failed one can have reached the server."""

import asyncio
import math
import os
import ssl
from collections.abc import Iterator, Mapping
from http.client import responses
from typing import Any, NamedTuple

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from outbox.adapters.http.redaction import Redactor
from outbox.adapters.http.settings import HttpSettings
from outbox.adapters.outcomes import Unavailable, Unknown
from outbox.errors import ConfigError

__all__ = ["BODY_LIMIT", "Answer", "Transport"]

BODY_LIMIT = 65_536
# aiohttp's 8 KB would turn a success with a long cookie or policy into an unknown outcome.
_LONGEST_HEADER = 65_536
# Shorter than the five seconds after which many servers close an idle connection.
_KEEP_ALIVE = 4.0
# Under TLS 1.3 a server refuses a client's certificate only after the client has begun to send.
_HANDSHAKE_ALERTS = ("ALERT_CERTIFICATE", "ALERT_BAD_CERTIFICATE", "ALERT_UNKNOWN_CA")
# aiohttp writes a request in one piece, and says this in place of writing it. The same class of
# error with any other text can follow the write.
_NOT_WRITTEN = "Cannot write to closing transport"


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes
    """At most `BODY_LIMIT` bytes, not yet redacted."""
    interrupted: bool

    @property
    def summary(self) -> str:
        return f"HTTP {self.status} {responses.get(self.status, '')}".rstrip()


class _NotConnectedError(Exception):
    """The cause struck before any byte of the request was written."""


class _NoAnswerError(Exception):
    """The cause struck at some later time."""


class _ConnectedError(Exception):
    """Ends a probe that has succeeded."""


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *args: Any, **options: Any) -> Connection:
        try:
            return await super().connect(*args, **options)
        except (aiohttp.ClientError, OSError) as error:
            raise _NotConnectedError from error


class _Probe(_Connector):
    async def connect(self, *args: Any, **options: Any) -> Connection:
        (await super().connect(*args, **options)).close()
        raise _ConnectedError


async def _never_resend(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    # On seeing one of its own connection errors, aiohttp repeats a PUT or a DELETE unasked.
    try:
        return await handler(request)
    except aiohttp.ClientConnectionError as error:
        raise _NoAnswerError from error


class Transport:
    def __init__(self, settings: HttpSettings, redactor: Redactor, *, reuse: bool) -> None:
        self._redactor = redactor
        self._reuse = reuse
        self._tls = _tls_context(settings)
        self._proxy = URL(settings.proxy.get_secret_value()) if settings.proxy else None
        self._session: aiohttp.ClientSession | None = None

    async def open(self) -> None:
        self._session = self._session or self._new_session(_Connector)

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    @staticmethod
    def within(seconds: float) -> aiohttp.ClientTimeout:
        """Connecting gives up first, so that it is never mistaken for a lost answer."""
        return aiohttp.ClientTimeout(
            total=seconds, connect=seconds * 2 / 3, ceil_threshold=math.inf
        )

    async def request(
        self,
        method: str,
        url: URL,
        headers: Mapping[str, str],
        body: bytes | None,
        timeout: aiohttp.ClientTimeout,
    ) -> Answer | Unavailable | Unknown:
        # Yielding here and below lets the calls in flight take each step together, while its code
        # is in the processor's cache. That saves about a tenth of their time.
        await asyncio.sleep(0)
        if self._session is None:
            return Unavailable("the adapter is closed")
        try:
            response = await self._session.request(
                method,
                url,
                headers=headers,
                data=body,
                timeout=timeout,
                allow_redirects=False,
                middlewares=() if method == "POST" else (_never_resend,),
            )
        except _NotConnectedError as error:
            return self._unreachable(url, error)
        except (_NoAnswerError, aiohttp.ClientError, OSError) as error:
            if _never_arrived(error):
                return self._unreachable(url, error)
            return Unknown(f"no answer from {url.host_port_subcomponent}: {self._describe(error)}")
        try:
            answer = await _read(response)
        finally:
            response.release()
        await asyncio.sleep(0)
        return answer

    async def probe(self, url: URL, timeout: aiohttp.ClientTimeout) -> Unavailable | None:
        """Connects, through the proxy and TLS, and sends nothing."""
        async with self._new_session(_Probe) as session:
            try:
                await session.head(url, timeout=timeout)
            except _NotConnectedError as error:
                return self._unreachable(url, error)
            except _ConnectedError:
                pass
        return None

    def _new_session(self, connector: type[_Connector]) -> aiohttp.ClientSession:
        lifetime: dict[str, Any] = (
            {"keepalive_timeout": _KEEP_ALIVE} if self._reuse else {"force_close": True}
        )
        return aiohttp.ClientSession(
            connector=connector(limit=0, ssl=self._tls, **lifetime),
            proxy=self._proxy,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_field_size=_LONGEST_HEADER,
        )

    def _unreachable(self, url: URL, error: Exception) -> Unavailable:
        route = f" through the proxy {self._proxy.host_port_subcomponent}" if self._proxy else ""
        return Unavailable(
            f"cannot connect to {url.host_port_subcomponent}{route}: {self._describe(error)}"
        )

    def _describe(self, error: BaseException) -> str:
        """aiohttp's own messages quote the whole URL, which may be a secret."""
        if isinstance(error, _NotConnectedError | _NoAnswerError) and error.__cause__:
            error = error.__cause__
        match _tls_error(error) or error:
            case ssl.SSLCertVerificationError() as cause:
                text = f"its certificate is not trusted ({cause.verify_message})"
            case ssl.SSLError() as cause:
                text = f"TLS failed ({getattr(cause, 'reason', None) or type(cause).__name__})"
            case aiohttp.ClientHttpProxyError(status=status):
                text = f"the proxy answered {status}"
            case aiohttp.ClientConnectorDNSError():
                text = "the name does not resolve"
            case TimeoutError():
                text = "timed out"
            case aiohttp.ClientResponseError():
                text = "the reply was not valid HTTP"
            case OSError(errno=int(number)):
                text = os.strerror(number).lower()
            case _:
                text = "the connection was closed"
        return self._redactor.text(text)


async def _read(response: aiohttp.ClientResponse) -> Answer:
    """The status stands, whatever becomes of the body."""
    body, interrupted, content = b"", False, response.content
    try:
        body = content.read_nowait(BODY_LIMIT)  # Usually all of it came with the status.
        while len(body) < BODY_LIMIT and not content.at_eof():
            body += await content.read(BODY_LIMIT - len(body))
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
        interrupted = True
    return Answer(response.status, response.headers, body, interrupted)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _tls_error(error: BaseException) -> ssl.SSLError | None:
    causes = (each for each in _causes(error) if not isinstance(each, aiohttp.ClientError))
    return next((each for each in causes if isinstance(each, ssl.SSLError)), None)


def _never_arrived(error: BaseException) -> bool:
    """Whether an error on an open connection proves that the server got no request."""
    reason = getattr(_tls_error(error), "reason", None) or ""
    return any(alert in reason for alert in _HANDSHAKE_ALERTS) or any(
        isinstance(cause, aiohttp.ClientConnectionResetError) and cause.args == (_NOT_WRITTEN,)
        for cause in _causes(error)
    )


def _tls_context(settings: HttpSettings) -> ssl.SSLContext | bool:
    if not (settings.ca_file or settings.client_cert):
        return True
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
    except OSError as error:
        raise ConfigError(
            f"ca_file {settings.ca_file} cannot be used: {error}. Name a PEM file of certificates."
        ) from error
    if settings.client_cert:
        # With no password at all, OpenSSL would ask for one on the terminal.
        secret = settings.client_key_password
        password = secret.get_secret_value() if secret else ""
        try:
            context.load_cert_chain(settings.client_cert, settings.client_key, password)
        except OSError as error:
            raise ConfigError(
                f"client_cert {settings.client_cert} cannot be used: {error}. Name a PEM file, and "
                "give its key in the same file or in client_key, with any client_key_password."
            ) from error
    return context
