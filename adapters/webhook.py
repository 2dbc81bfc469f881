"""Signed webhooks, by the Standard Webhooks specification."""

import time
from collections import OrderedDict
from typing import Literal

from pydantic import Field, SecretStr, field_validator

from outbox.adapters.http.adapter import REFUSALS, HttpAdapter
from outbox.adapters.http.headers import UnsendableError, retry_after
from outbox.adapters.http.settings import HttpSettings
from outbox.adapters.http.transport import Answer
from outbox.adapters.outcomes import Acknowledged, Outcome, Rejected, Retry, Unavailable
from outbox.adapters.protocol import Destination
from outbox.schemas import cloudevents
from outbox.schemas.message import JSON, Message
from outbox.schemas.webhooks import Signer, decode_secret, standard_body

__all__ = ["WebhookAdapter"]

_ACKNOWLEDGED = Acknowledged()
_OVERLOADED = (502, 503, 504)
_MOST_REMEMBERED = 10_000


class WebhookSettings(HttpSettings):
    secrets: list[SecretStr] = Field(min_length=1)
    format: Literal["standard", "cloudevents", "raw"] = "standard"

    @field_validator("secrets")
    @classmethod
    def _check_secrets(cls, secrets: list[SecretStr]) -> list[SecretStr]:
        for secret in secrets:
            decode_secret(secret.get_secret_value())
        return secrets

    @field_validator("url")
    @classmethod
    def _check_no_placeholders(cls, url: SecretStr) -> SecretStr:
        if "{" in url.get_secret_value():
            raise ValueError('a webhook has one fixed url: for {placeholders}, use type = "api"')
        return url

    @field_validator("headers")
    @classmethod
    def _check_unsigned(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        for name in headers:
            if name.lower() in ("webhook-id", "webhook-timestamp", "webhook-signature"):
                raise ValueError(f"the relay sets {name} itself: remove it")
        return headers


class WebhookAdapter(HttpAdapter[WebhookSettings]):
    Settings = WebhookSettings

    def __init__(self, settings: WebhookSettings, destination: Destination) -> None:
        secrets = [secret.get_secret_value().strip() for secret in settings.secrets]
        # Many receivers hand out URLs whose path holds a token.
        path = settings.url.get_secret_value().partition("?")[0].split("/")[3:]
        hidden = [secret.removeprefix("whsec_") for secret in secrets]
        hidden += [segment for segment in path if len(segment) >= 16]
        super().__init__(settings, destination, secrets=hidden)
        self._signer = Signer(secrets)
        self._format = settings.format
        self._accepted = 0
        # For events that met an overloaded receiver: `_accepted` when they first did.
        self._turned_away: OrderedDict[str, int] = OrderedDict()

    async def send(self, message: Message) -> Outcome:
        body, content_type = self._encode(message)
        try:
            headers = self._event_headers.of(message, body, content_type)
        except UnsendableError as error:
            return Rejected(str(error))
        headers["webhook-id"] = message.id
        headers["webhook-timestamp"] = timestamp = str(int(time.time()))
        headers["webhook-signature"] = self._signer.sign(message.id, timestamp, body)
        answer = await self._request("POST", self._url, headers, body)
        if not isinstance(answer, Answer):
            return answer
        if 200 <= answer.status < 300:
            self._accepted += 1
            return _ACKNOWLEDGED
        return self._failure(message, answer)

    def _encode(self, message: Message) -> tuple[bytes, str | None]:
        if self._format == "standard":
            return standard_body(message), JSON
        if self._format == "cloudevents":
            return cloudevents.structured(message, self.destination.source), cloudevents.STRUCTURED
        return message.payload or b"", message.content_type

    def _failure(self, message: Message, answer: Answer) -> Outcome:
        if answer.status in REFUSALS:
            return self._refusal(answer)
        reason, response, after = answer.summary, self._stored(answer), retry_after(answer.headers)
        if answer.status == 410:
            return Unavailable(
                f"{reason}: the receiver wants no more", response=response, pause=True
            )
        if answer.status in _OVERLOADED:
            if self._fails_alone(message):
                return Retry(reason, response=response, after=after, blameless=True)
            return Unavailable(reason, response=response, after=after)
        if 300 <= answer.status < 400:
            reason += ": redirects are not followed, so set url to the final address"
        return Retry(reason, response=response, after=after)

    def _fails_alone(self, message: Message) -> bool:
        """Whether others got through since it first failed. It must then stop holding them up."""
        accepted_then = self._turned_away.setdefault(message.id, self._accepted)
        if len(self._turned_away) > _MOST_REMEMBERED:
            self._turned_away.popitem(last=False)
        return self._accepted > accepted_then
