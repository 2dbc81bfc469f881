import time
from base64 import b64decode, b64encode
from email.utils import formatdate

import pytest
from standardwebhooks import WebhookVerificationError

from outbox.adapters import Acknowledged, Rejected, Retry, Unavailable
from tests.http.direct import message, send, send_all, tombstone
from tests.http.fakes import SECRET, Reply

NEW_SECRET = "whsec_" + b64encode(b"the next key, 25 bytes...").decode()
TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def test_the_standard_body_carries_the_payloads_exact_bytes(receiver):
    payload = '{"price": 0.10, "big": 9223372036854775807, "name": "Zoë 🙂"}'.encode()
    event = message(payload)
    assert send(receiver.destination(), event) == Acknowledged()
    (request,) = receiver.requests
    request.verify()
    assert (request.method, request.id) == ("POST", event.id)
    assert request.headers["content-type"] == "application/json"
    assert request.body == (
        b'{"type":"order.placed","timestamp":"2027-01-02T03:04:05.000006Z","data":%s}' % payload
    )


def test_either_secret_verifies_during_a_rotation_and_no_other(receiver):
    send(receiver.destination(secrets=[SECRET, NEW_SECRET.rstrip("=") + "\n"]))
    (request,) = receiver.requests
    request.verify(SECRET)
    request.verify(NEW_SECRET)
    with pytest.raises(WebhookVerificationError):
        request.verify("whsec_" + b64encode(b"x" * 32).decode())


@pytest.mark.parametrize("format", ["standard", "cloudevents"])
def test_envelopes_carry_bytes_as_base64_and_tombstones_as_no_data(receiver, format):
    binary = message(b"\xff\x00", content_type="application/octet-stream", type=None)
    send_all(receiver.destination(format=format), binary, tombstone())
    for request in receiver.requests:
        request.verify()
    first, second = (request.json for request in receiver.requests)
    assert (first["type"], b64decode(first["data_base64"])) == ("orders", b"\xff\x00")
    assert second.get("data") is None and "data_base64" not in second


def test_bytes_wrongly_labelled_as_json_cannot_forge_the_envelope(receiver):
    forged = b'1,"type":"admin.created"'
    labelled = message(b"[1]", content_type="application/vnd.api+json; charset=utf-8")
    send_all(receiver.destination(), labelled._replace(payload=forged), labelled)
    first, second = (request.json for request in receiver.requests)
    assert (first["type"], b64decode(first["data_base64"])) == ("order.placed", forged)
    assert second["data"] == [1]


def test_the_cloudevents_format_signs_the_attributes(receiver):
    event = message({"id": 7})
    send(receiver.destination(format="cloudevents"), event)
    (request,) = receiver.requests
    request.verify()
    assert request.headers["content-type"] == "application/cloudevents+json"
    expected = {"specversion": "1.0", "id": event.id, "source": "/shop", "data": {"id": 7}}
    assert request.json.items() >= expected.items()


def test_the_raw_format_sends_the_payload_untouched(receiver):
    packed = message(b"\x1f\x8b", content_type="text/csv", headers={"Content-Encoding": "x-own"})
    send_all(receiver.destination(format="raw"), packed, tombstone())
    first, second = receiver.requests
    assert (first.body, second.body) == (b"\x1f\x8b", b"")
    assert (first.headers["content-type"], first.headers["content-encoding"]) == (
        "text/csv",
        "x-own",
    )
    first.verify()
    second.verify()


def test_an_events_headers_are_passed_on_but_override_nothing(receiver):
    names = "Host Authorization X-Api-Key x_api_key Webhook-Id webhook-signature Content-Length"
    names += " Transfer-Encoding Content-Type Content-Encoding outbox-replay Proxy-Authorization"
    names += " Cookie X-Forwarded-Host X-HTTP-Method-Override TraceParent"
    event = message(
        headers=dict.fromkeys(names.split(), "forged") | {"X-Tenant": "Zoë", "baggage": "a=b"},
        traceparent=TRACEPARENT,
        tracestate="vendor=1",
    )
    send(receiver.destination(headers={"x-api-key": "configured"}), event)
    (request,) = receiver.requests
    request.verify()
    assert not [name for name, value in request.headers.items() if "forged" in value]
    expected = {"x-tenant": "Zoë", "baggage": "a=b", "x-api-key": "configured"}
    expected |= {"traceparent": TRACEPARENT, "tracestate": "vendor=1"}
    assert request.headers.items() >= expected.items()


def test_only_a_replayed_event_says_so(receiver):
    send_all(receiver.destination(), message(), message(replay=3))
    assert [each.headers.get("outbox-replay") for each in receiver.requests] == [None, "3"]


@pytest.mark.parametrize("headers", [{"two words": "x"}, {"é": "x"}, {"a": "x\r\nb: y"}])
def test_a_header_that_http_cannot_carry_rejects_the_event(receiver, headers):
    assert isinstance(send(receiver.destination(), message(headers=headers)), Rejected)
    assert not receiver.requests


def test_each_status_has_its_outcome(receiver):
    expected = dict.fromkeys((200, 202, 204), Acknowledged)
    expected |= dict.fromkeys((301, 302, 307, 400, 404, 409, 422, 500), Retry)
    expected |= dict.fromkeys((401, 403, 407, 410, 429, 502, 503, 504), Unavailable)
    receiver.script(*expected)
    outcomes = send_all(receiver.destination(), *(message() for _ in expected))
    outcomes = dict(zip(expected, outcomes, strict=True))
    assert {status: type(outcome) for status, outcome in outcomes.items()} == expected
    assert [status for status, each in outcomes.items() if getattr(each, "pause", 0)] == [410]


def test_a_gateway_error_holds_the_destination_until_the_event_proves_to_fail_alone(receiver):
    busy, event = Reply(503, headers={"Retry-After": "60"}), message()
    receiver.script(busy, busy, 200, busy, busy)
    outcomes = send_all(receiver.destination(), event, event, message(), event, message())
    kinds = [Unavailable, Unavailable, Acknowledged, Retry, Unavailable]
    assert [type(each) for each in outcomes] == kinds
    assert (outcomes[3].blameless, outcomes[3].after) == (True, 60)


def test_retry_after_is_read_as_seconds_or_any_date_and_nonsense_is_ignored(receiver):
    soon = time.time() + 600
    waits = {
        "120": 120,
        formatdate(soon, usegmt=True): pytest.approx(600, abs=60),
        time.strftime("%A, %d-%b-%y %H:%M:%S GMT", time.gmtime(soon)): pytest.approx(600, abs=60),
        time.asctime(time.gmtime(soon)): pytest.approx(600, abs=60),
        "9" * 400: 86_400,
    }
    waits |= dict.fromkeys(["soon", "-5", "0", "nan", "", "²", formatdate(0, usegmt=True)])
    receiver.script(*(Reply(429, headers={"Retry-After": text}) for text in waits))
    outcomes = send_all(receiver.destination(), *(message() for _ in waits))
    assert [outcome.after for outcome in outcomes] == list(waits.values())


def test_connections_are_reused_and_cookies_are_not(receiver):
    receiver.respond = lambda request: Reply(200, b"fine" * 1000, {"Set-Cookie": "a=b"})
    url = receiver.url.replace("127.0.0.1", "localhost")
    send_all(receiver.destination(url=url), *(message() for _ in range(5)))
    assert len({request.connection for request in receiver.requests}) == 1
    assert not any("cookie" in request.headers for request in receiver.requests)
