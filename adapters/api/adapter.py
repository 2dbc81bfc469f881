"""Makes one API call for an event, under the event's idempotency key."""

import asyncio
import inspect
import re
from collections.abc import Callable
from pkgutil import resolve_name

from outbox.adapters.api.answers import judge
from outbox.adapters.api.bodies import encode
from outbox.adapters.api.settings import ApiSettings
from outbox.adapters.api.target import Target
from outbox.adapters.http.adapter import REFUSALS, HttpAdapter
from outbox.adapters.http.headers import UnsendableError, retry_after
from outbox.adapters.http.transport import BODY_LIMIT, Answer
from outbox.adapters.outcomes import (
    Acknowledged,
    Outcome,
    Rejected,
    Response,
    Retry,
    Unavailable,
    Unknown,
)
from outbox.adapters.protocol import Destination
from outbox.errors import ConfigError
from outbox.schemas.message import Message

__all__ = ["ApiAdapter"]

_PLAIN_CODE = re.compile(r"[\w .:-]{1,80}", re.ASCII)


class ApiAdapter(HttpAdapter[ApiSettings]):
    Settings = ApiSettings

    def __init__(self, settings: ApiSettings, destination: Destination) -> None:
        keys = settings.idempotency
        self.key_window = keys.window if keys else 0.0
        self._key_header = keys.header.lower() if keys and keys.header else None
        super().__init__(settings, destination, own_headers=filter(None, [self._key_header]))
        self._target = Target(settings.method, settings.url.get_secret_value())
        self._ask_provider = _load(settings.reconcile) if settings.reconcile else None

    async def send(self, message: Message) -> Outcome:
        settings, keys = self.settings, self.settings.idempotency
        added = {settings.event_id_field: message.id} if settings.event_id_field else {}
        key = self.destination.idempotency_key(message)
        if keys and keys.field:
            added[keys.field] = key
        try:
            method, url = self._target.fill(message)
            body, content_type = encode(message, settings.encoding, added)
            headers = self._event_headers.of(message, body, content_type)
        except UnsendableError as error:
            return Rejected(f"not sent: {error}")
        if keys and self._key_header:
            headers[self._key_header] = f'"{key}"' if keys.quoted else key
        answer = await self._request(method, url, headers, body)
        return self._outcome(answer) if isinstance(answer, Answer) else answer

    async def reconcile(self, message: Message) -> Outcome:
        ask = self._ask_provider
        if ask is None:
            return await super().reconcile(message)
        key = self.destination.idempotency_key(message)
        try:
            found = await asyncio.to_thread(ask, message, key)
            found = await found if inspect.isawaitable(found) else found
        except Exception as error:
            return Unknown(self._redactor.text(f"reconcile raised {type(error).__name__}: {error}"))
        match found:
            case Acknowledged(Response(status, body)):
                return Acknowledged(Response(status, self._redactor.body(body)[:BODY_LIMIT]))
            case Acknowledged() | Retry() | Rejected() | Unknown() | Unavailable():
                return found
        return Unknown(
            f"reconcile returned {type(found).__name__}, not Acknowledged, Retry or Unknown"
        )

    def _outcome(self, answer: Answer) -> Outcome:
        settings = self.settings
        verdict, code = judge(
            answer, settings.answers, settings.error_fields, keyed=bool(settings.idempotency)
        )
        response, after = self._stored(answer), retry_after(answer.headers)
        reason = answer.summary
        if code and _PLAIN_CODE.fullmatch(code):
            reason += f" ({self._redactor.text(code)})"
        if 300 <= answer.status < 400:
            reason += ": redirects are not followed"
        match verdict:
            case "acknowledged":
                return Acknowledged(response)
            case "retry":
                return Retry(reason, response=response, after=after)
            case "rejected":
                return Rejected(reason, response=response)
            case "unknown":
                return Unknown(reason, response=response, after=after)
            case "in_doubt":
                return Unknown(reason, response=response, repeatable=False)
            case "mismatch":
                # So an earlier call got through, and nothing here says what came of it.
                reason += ": the key was already used, for a different request"
                return Unknown(reason, response=response, repeatable=False)
            case "unavailable" if answer.status in REFUSALS:
                return self._refusal(answer)
            case "unavailable":
                return Unavailable(reason, response=response, after=after)


def _load(name: str) -> Callable[[Message, str], object]:
    try:
        function: Callable[[Message, str], object] = resolve_name(name)
        inspect.signature(function).bind("message", "key")
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ConfigError(
            f"reconcile = {name!r} cannot be used: {error}. "
            "Name a function of (message, key) whose module is installed or on PYTHONPATH."
        ) from error
    return function
