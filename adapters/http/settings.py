"""Settings of every HTTP destination."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import quote_plus

from pydantic import AfterValidator, Field, SecretStr, field_validator, model_validator
from yarl import URL

from outbox.adapters.http.headers import FRAMING, basic_authorization, is_value
from outbox.adapters.settings import DestinationSettings, Section
from outbox.schemas.event import is_header_name

__all__ = ["HttpSettings", "OAuth2Settings"]


def _check_address(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value().strip()
    try:
        url = URL(text)
        usable = url.scheme in ("http", "https") and url.host and url.port and " " not in url.host
    except ValueError:
        usable = False
    if not usable or not text.isprintable():
        raise ValueError("this is not a URL: write it as https://host[:port]/path")
    if {"{", "}"} & set(re.split("[/?#]", text.partition("//")[2])[0]):
        raise ValueError("an event cannot choose the host: use one destination for each host")
    return SecretStr(text)


Address = Annotated[SecretStr, AfterValidator(_check_address)]
"""A URL. It is a secret, since its user, path or query may be a credential."""


class OAuth2Settings(Section):
    """The client credentials grant."""

    token_url: Address
    client_id: str = Field(min_length=1)
    client_secret: SecretStr = Field(min_length=1)
    scope: str | None = None
    parameters: dict[str, str] = Field(default={})
    """More fields for the token request, such as `audience`."""
    credentials_in: Literal["header", "body"] = "header"

    @field_validator("token_url")
    @classmethod
    def _check_no_user(cls, url: SecretStr) -> SecretStr:
        if _has_user(url):
            raise ValueError("give the credentials as client_id and client_secret, not in the URL")
        return url

    def basic_authorization(self) -> str:
        # RFC 6749 section 2.3.1 form-encodes both parts first.
        secret = self.client_secret.get_secret_value()
        return basic_authorization(quote_plus(self.client_id), quote_plus(secret))


class HttpSettings(DestinationSettings):
    url: Address
    headers: dict[str, SecretStr] = Field(default={})
    oauth2: OAuth2Settings | None = None
    proxy: Address | None = None
    ca_file: Path | None = None
    """Trusted in place of the system's authorities."""
    client_cert: Path | None = None
    client_key: Path | None = None
    client_key_password: SecretStr | None = None

    @field_validator("headers")
    @classmethod
    def _check_headers(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        # Secrets read from files often end in a line break.
        values = {name: value.get_secret_value().strip() for name, value in headers.items()}
        for name, value in values.items():
            if not is_header_name(name):
                raise ValueError("a header's name may hold only letters, digits, '-' and the like")
            if not is_value(value):
                raise ValueError(f"the value of {name} holds a control character: remove it")
            if name.lower() in FRAMING:
                raise ValueError(f"the relay sets {name} itself: remove it")
        return {name: SecretStr(value) for name, value in values.items()}

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if sum((self.sets_header("authorization"), bool(self.oauth2), _has_user(self.url))) > 1:
            raise ValueError(
                "oauth2, an Authorization header and a user in the url exclude each other: keep one"
            )
        if (self.client_key or self.client_key_password) and not self.client_cert:
            raise ValueError("a client key needs its certificate: add client_cert")
        return self

    def sets_header(self, name: str) -> bool:
        return name.lower() in map(str.lower, self.headers)


def _has_user(secret: SecretStr) -> bool:
    url = URL(secret.get_secret_value())
    return url.user is not None or url.password is not None
