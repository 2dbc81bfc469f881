"""Whether a failed request can have arrived; TLS, proxies, OAuth2; what is kept of an answer."""

import asyncio
import json
import socket
import ssl
import threading
from base64 import b64encode
from urllib.parse import quote

import pytest

from outbox.adapters import Acknowledged, Unavailable, Unknown
from outbox.adapters.http.transport import BODY_LIMIT
from outbox.errors import ConfigError
from outbox.relay.demo.process import reserve_port
from tests.http.direct import build, check, message, run, send, send_all
from tests.http.fakes import LOST, OK, SECRET, Provider, Receiver, Reply, Server
from tests.http.sockets import ForwardProxy, RawServer, wait_for_close
from tests.rig.tls import Authority


def keyless(url, **settings):
    return {"type": "api", "provider": "none", "topics": ["*"], "url": url} | settings


def answering(*chunks, then=lambda connection: None):
    def talk(connection):
        while not connection.recv(65536).endswith(b"}"):
            pass
        for chunk in chunks:
            connection.sendall(chunk)
        then(connection)

    return RawServer(talk)


def test_a_refused_connection_is_unavailable_and_the_reason_holds_no_path():
    port = reserve_port()
    outcome = send(keyless(f"http://user:hunter2@127.0.0.1:{port}/private?token=hush"))
    assert outcome == Unavailable(f"cannot connect to 127.0.0.1:{port}: connection refused")


def test_a_name_that_does_not_resolve_is_unavailable(monkeypatch):
    async def fail(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr("aiohttp.resolver.DefaultResolver.resolve", fail)
    outcome = send(keyless(f"http://localhost:{reserve_port()}/"))
    assert isinstance(outcome, Unavailable) and "does not resolve" in outcome.reason


def test_a_handshake_that_hangs_is_unavailable_but_an_answer_that_hangs_is_unknown(serve):
    silent = serve(RawServer(wait_for_close))

    def outcome(url):
        return run(keyless(url, timeout="1s"), lambda adapter: adapter.send(message()))

    before, after = outcome(silent.url.replace("http", "https")), outcome(silent.url)
    assert isinstance(before, Unavailable) and "timed out" in before.reason
    assert isinstance(after, Unknown) and "timed out" in after.reason


@pytest.mark.parametrize("reply", [b"", b"nonsense\r\n\r\n", b"HTTP/1.1 200 OK\r\nCont"])
def test_anything_short_of_an_answer_is_unknown(serve, reply):
    outcome = send(keyless(serve(answering(reply)).url + "/private"))
    assert isinstance(outcome, Unknown) and "private" not in outcome.reason


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
def test_a_request_lost_on_a_reused_connection_is_unknown_and_not_resent(provider, method):
    api = provider("heygen")
    api.script(OK, LOST)
    outcomes = send_all(api.destination(method=method), message(), message())
    assert [type(each) for each in outcomes] == [Acknowledged, Unknown]
    first, second = api.requests
    assert first.connection == second.connection


def test_calls_without_keys_never_meet_a_connection_that_the_server_is_closing(serve):
    def drop_the_next_request(connection):
        connection.recv(1)

    server = serve(
        answering(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n", then=drop_the_next_request)
    )
    outcomes = send_all(keyless(server.url), message(), message(), message())
    assert [type(each) for each in outcomes] == [Acknowledged] * 3


def test_a_success_with_a_long_header_is_a_success(provider):
    api = provider("none", lambda _: Reply(headers={"Content-Security-Policy": "x" * 20_000}))
    assert isinstance(send(api.destination()), Acknowledged)


def test_an_endless_answer_is_cut_short(serve):
    def flood(connection):
        while True:
            connection.sendall(b"x" * 65536)

    outcome = send(keyless(serve(answering(b"HTTP/1.1 200 OK\r\n\r\n", then=flood)).url))
    assert outcome.response.body == b"x" * BODY_LIMIT


@pytest.mark.parametrize("then", [lambda connection: None, wait_for_close])
def test_a_success_whose_body_breaks_off_is_still_a_success(serve, then):
    server = serve(answering(b"HTTP/1.1 201 OK\r\nContent-Length: 99\r\n\r\n{", then=then))
    outcome = run(keyless(server.url, timeout="1s"), lambda adapter: adapter.send(message()))
    assert isinstance(outcome, Acknowledged) and outcome.response.status == 201


def test_a_refusal_whose_body_breaks_off_may_have_meant_in_progress(serve):
    server = serve(answering(b'HTTP/1.1 422 No\r\nContent-Length: 99\r\n\r\n{"errorCo'))
    assert isinstance(send(keyless(server.url, provider="adyen")), Unknown)


def test_echoed_credentials_are_removed_from_reasons_and_answers(provider):
    secrets = ["sk_live/abc+def", "hunter2", "query-secret", "opaque-value-1234"]
    api = provider("stripe")

    def echo(request):
        text = json.dumps([request.headers, request.target, secrets, quote(secrets[0], safe="")])
        return Reply(400, {"error": {"code": secrets[2]}, "echo": text, "id": "pi_1"})

    api.respond = echo
    headers = {
        "X-Api-Key": f"Token {secrets[0]}",
        "X-Own": secrets[3],
        "Stripe-Version": "2026-01-01",
    }
    url = api.url.replace("//", "//ann:hunter2@") + "?sig=query-secret&v=1"
    outcome = send(api.destination(url=url, headers=headers))
    basic = b64encode(b"ann:hunter2").decode()
    assert api.requests[0].headers["authorization"] == f"Basic {basic}"
    assert api.requests[0].target == "/v1/payments?sig=query-secret&v=1"
    assert [each for each in [*secrets, basic, "abc%2Bdef"] if each in repr(outcome)] == []
    assert json.loads(outcome.response.body)["id"] == "pi_1"
    assert b"2026-01-01" in outcome.response.body


def test_a_secret_that_straddles_the_limit_leaves_no_prefix(provider):
    api = provider("none", lambda _: Reply(200, b"." * (BODY_LIMIT - 9) + b"topsecretvalue"))
    outcome = send(api.destination(headers={"Authorization": "Bearer topsecretvalue"}))
    assert set(outcome.response.body) == {ord(".")}


def test_a_token_in_a_webhooks_path_and_its_secret_are_removed(receiver):
    receiver.respond = lambda request: Reply(404, f"No {request.target} {SECRET}".encode())
    outcome = send(receiver.destination(url=f"{receiver.url}/T0KEN0123456789abcdef"))
    assert outcome.response.body == b"No /hooks/[redacted] whsec_[redacted]"


def test_a_private_authority_must_be_named(serve, authority):
    receiver = serve(Receiver(tls=authority.issue().server_context()))
    refused = send(receiver.destination())
    assert isinstance(refused, Unavailable) and "not trusted" in refused.reason
    assert "not trusted" in check(receiver.destination())[0].problem
    assert check(receiver.destination(ca_file=authority.cert)) == []
    assert not receiver.requests
    assert send(receiver.destination(ca_file=authority.cert)) == Acknowledged()


def test_a_certificate_for_another_name_is_refused(serve, authority):
    other = authority.issue("other", alt_names="DNS:other.test")
    receiver = serve(Receiver(tls=other.server_context()))
    assert isinstance(send(receiver.destination(ca_file=authority.cert)), Unavailable)


def demanding_a_certificate(authority):
    context = authority.issue().server_context()
    context.load_verify_locations(authority.cert)
    context.verify_mode = ssl.CERT_REQUIRED
    return context


def test_a_client_certificate_is_presented(serve, authority):
    receiver = serve(Receiver(tls=demanding_a_certificate(authority)))
    client = authority.issue("client")
    for files in (
        {"client_cert": client.pem},
        {"client_cert": client.cert, "client_key": client.key},
    ):
        assert send(receiver.destination(ca_file=authority.cert, **files)) == Acknowledged()


def test_a_refused_client_certificate_puts_nothing_in_doubt(serve, authority, tmp_path):
    context = demanding_a_certificate(authority)

    def refuse(connection):
        with pytest.raises(ssl.SSLError):
            context.wrap_socket(connection.dup(), server_side=True)
        wait_for_close(connection)

    table = keyless(serve(RawServer(refuse)).url.replace("http", "https"), ca_file=authority.cert)
    stranger = Authority(tmp_path / "other").issue("client")
    # The refusal races the request, so try often enough to see both orders.
    for each in (table, table | {"client_cert": stranger.pem}):
        outcomes = send_all(each, *(message() for _ in range(20)))
        assert {type(outcome) for outcome in outcomes} == {Unavailable}


@pytest.mark.parametrize("name", ["ca_file", "client_cert"])
def test_an_unusable_certificate_file_stops_the_start(tmp_path, name):
    with pytest.raises(ConfigError, match=f"{name} .*missing.pem"):
        build(keyless("https://localhost", **{name: tmp_path / "missing.pem"}))


@pytest.mark.parametrize("secure", [False, True])
def test_a_proxy_carries_requests_and_its_refusal_is_unavailable(serve, authority, secure):
    api = serve(Provider("none", tls=authority.issue().server_context() if secure else None))
    proxy = serve(ForwardProxy(api.port, "Basic " + b64encode(b"ann:p@ss").decode()))
    table = api.destination(ca_file=authority.cert)
    refused = send(table | {"proxy": proxy.url})
    assert isinstance(refused, Unavailable) and "407" in refused.reason
    down = send(table | {"proxy": f"http://127.0.0.1:{reserve_port()}"})
    assert isinstance(down, Unavailable) and "through the proxy" in down.reason
    assert not api.requests
    allowed = send(table | {"proxy": proxy.url.replace("//", "//ann:p%40ss@")})
    assert isinstance(allowed, Acknowledged)
    assert proxy.heads[-1].startswith("CONNECT" if secure else "POST http://")
    assert not (secure and "proxy-authorization" in api.requests[0].headers)


class Issuer(Server):
    def __init__(self, lifetime=3600):
        super().__init__(
            lambda _: Reply(200, {"access_token": self.next_token(), "expires_in": lifetime})
        )

    def next_token(self):
        return f"token-number-{len(self.requests)}"

    def settings(self, **more):
        return {"token_url": self.origin, "client_id": "shop", "client_secret": "s3cr3t"} | more


def test_concurrent_calls_share_one_token(serve, provider):
    issuer, api = serve(Issuer()), provider("paypal")
    api.respond = lambda request: Reply(200, request.headers["authorization"].encode())
    outcomes = run(
        api.destination(oauth2=issuer.settings(scope="pay")),
        lambda adapter: asyncio.gather(*(adapter.send(message()) for _ in range(20))),
    )
    (asked,) = issuer.requests
    assert asked.fields == {"grant_type": "client_credentials", "scope": "pay"}
    assert asked.headers["authorization"] == "Basic " + b64encode(b"shop:s3cr3t").decode()
    assert [each.headers["authorization"] for each in api.effects] == ["Bearer token-number-1"] * 20
    assert {each.response.body for each in outcomes} == {b"Bearer [redacted]"}


def test_a_token_is_renewed_when_it_is_refused_or_has_expired(serve, provider):
    def tokens_used(issuer, *replies):
        api = provider("paypal")
        api.script(*replies)
        table = api.destination(oauth2=issuer.settings(credentials_in="body"))
        send_all(table, message(), message(), message())
        assert issuer.requests[0].fields["client_secret"] == "s3cr3t"
        return [each.headers["authorization"][-1] for each in api.requests]

    assert tokens_used(serve(Issuer()), 401) == ["1", "2", "2"]
    assert tokens_used(serve(Issuer(lifetime="0.000001"))) == ["1", "2", "3"]


@pytest.mark.parametrize(
    "reply",
    [
        Reply(401),
        Reply(500),
        LOST,
        Reply(200, b"[]"),
        Reply(200, {}),
        Reply(until=threading.Event()),
    ],
)
def test_without_a_token_nothing_is_called_and_nothing_is_in_doubt(serve, provider, reply):
    issuer, api = serve(Issuer()), provider("none")
    issuer.respond = lambda request: reply
    table = api.destination(oauth2=issuer.settings(), timeout="1s" if reply.until else "15s")
    outcome = run(table, lambda adapter: adapter.send(message()))
    assert isinstance(outcome, Unavailable) and "OAuth2" in outcome.reason
    assert any("OAuth2" in finding.problem for finding in check(table))
    assert not api.requests
