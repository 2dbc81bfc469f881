import asyncio
import json
import threading
from decimal import Decimal
from urllib.parse import parse_qsl, unquote

import pytest
import stripe
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from outbox.adapters import Acknowledged, Rejected, Retry, Unavailable, Unknown
from outbox.adapters.api.settings import PRESETS
from outbox.adapters.api.target import Target
from outbox.adapters.http.headers import UnsendableError
from outbox.errors import ConfigError
from tests.http.direct import DESTINATION, build, message, run, send, send_all, tombstone
from tests.http.fakes import LOST, MANNERS, SECRET, Manner, Reply

KEYED = sorted(set(PRESETS) - {"none", "custom"})
HOUR = 3600


def verdict(outcome):
    return "in_doubt" if isinstance(outcome, Unknown) and not outcome.repeatable else type(outcome)


def table(name="stripe", **more):
    return {"type": "api", "provider": name, "topics": ["*"], "url": "http://localhost/v1"} | more


def test_each_preset_has_its_providers_window():
    hours = {name: build(table(name)).key_window / HOUR for name in [*KEYED, "none"]}
    assert hours == {
        "stripe": 24,
        "stripe-v2": 720,
        "adyen": 168,
        "paypal": 6,
        "square": 1,
        "resend": 24,
        "heygen": 24,
        "ietf": 1,
        "none": 0,
    }
    assert build(table("paypal", idempotency={"window": "72h"})).key_window == 72 * HOUR


@pytest.mark.parametrize("name", KEYED)
def test_a_repeat_after_a_lost_reply_brings_the_first_answer(provider, name):
    api = provider(name)
    api.script(LOST)
    event = message(headers={"Idempotency-Key": "forged", "PayPal-Request-Id": "forged"})
    lost, repeated, other = send_all(api.destination(), event, event, message())
    assert verdict(lost) is Unknown
    assert json.loads(repeated.response.body) == {"id": "pay_1"}
    assert json.loads(other.response.body) == {"id": "pay_2"}
    assert api.requests[0].body == api.requests[1].body
    assert api.manner.key(api.requests[0]) == DESTINATION.idempotency_key(event)


@pytest.mark.parametrize("name", KEYED)
def test_a_call_that_is_still_running_is_repeated_later(provider, name):
    finish = threading.Event()
    api = provider(name, lambda request: Reply(until=finish))
    event = message()

    async def overlap(adapter):
        calls = [asyncio.create_task(adapter.send(event)) for _ in range(2)]
        (early,), (late,) = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        finish.set()
        return verdict(early.result()), verdict(await late)

    assert run(api.destination(), overlap) == (Unknown, Acknowledged)


@pytest.mark.parametrize("name", [name for name in KEYED if MANNERS[name].mismatch])
def test_a_key_that_was_used_for_another_request_is_in_doubt(provider, name):
    first = message({"amount": 1})
    changed = first._replace(payload=b'{"amount": 2}')
    _, outcome = send_all(provider(name).destination(), first, changed)
    assert verdict(outcome) == "in_doubt" and "already used" in outcome.reason


ANSWERS = {
    "none": [
        *[(Reply(status), Unknown) for status in (302, 303, 408, 500, 502, 503, 504)],
        *[(Reply(status), Unavailable) for status in (401, 403, 407, 429)],
        *[(Reply(status), Rejected) for status in (400, 402, 409, 410, 422)],
        *[(Reply(status), Retry) for status in (301, 307, 308)],
        (Reply(404, b"default backend - 404"), Retry),
        (Reply(404, {"error": "no such customer"}), Rejected),
        (Reply(202), Acknowledged),
    ],
    "stripe": [
        (Reply(402, {"error": {"code": "card_declined"}}), Rejected),
        (Reply(400, headers={"Stripe-Should-Retry": "true"}), Unknown),
        (Reply(429, headers={"Stripe-Should-Retry": "true"}), Unavailable),
        (Reply(401, headers={"Stripe-Should-Retry": "false"}), Unavailable),
        (Reply(409, {"error": {"type": "idempotency_error"}}), Unknown),
        (Reply(500), Unknown),
        (Reply(500, headers={"Stripe-Should-Retry": "false"}), "in_doubt"),
        (Reply(500, headers={"Idempotent-Replayed": "true"}), "in_doubt"),
        (
            Reply(500, headers={"Idempotent-Replayed": "true", "Stripe-Should-Retry": "true"}),
            Unknown,
        ),
        (Reply(200, headers={"Stripe-Should-Retry": "true"}), Acknowledged),
    ],
    "adyen": [
        (Reply(409, {"errorCode": "704"}), Unknown),
        (Reply(422, {"errorCode": "130"}), Rejected),
        (Reply(422, headers={"transient-error": "true"}), Unknown),
        (Reply(500, headers={"transient-error": "true"}), Unknown),
        (Reply(500), "in_doubt"),
        (Reply(504), Unknown),
        (Reply(503, {"errorCode": "703"}), Unavailable),
    ],
    "paypal": [
        (Reply(422, {"details": [{"issue": "PREVIOUS_REQUEST_IN_PROGRESS"}]}), Unknown),
        (Reply(422, {"details": [{"issue": "DUPLICATE_REQUEST_ID"}]}), "in_doubt"),
        (Reply(422, {"details": [{"issue": "INSTRUMENT_DECLINED"}]}), Rejected),
    ],
    "square": [(Reply(400, {"errors": odd}), Rejected) for odd in ([], "text", [{"code": []}])],
}


@pytest.mark.parametrize("name", ANSWERS)
def test_answers_are_read_as_the_provider_means_them(provider, name):
    replies, expected = zip(*ANSWERS[name], strict=True)
    api = provider(name)
    api.script(*replies)
    outcomes = send_all(api.destination(), *(message() for _ in replies))
    assert [verdict(each) for each in outcomes] == list(expected)
    assert [each.response.status for each in outcomes] == [each.status for each in replies]


def test_a_provider_can_be_described_in_the_configuration(provider):
    api = provider("custom", manner=Manner(lambda request: request.json["meta"]["request"]))
    api.script(Reply(200, {"result": {"error": 17}}), 503, Reply(403, {"result": {"error": "no"}}))
    described = api.destination(
        idempotency={"field": "meta.request", "window": "2h"},
        error_fields=["result.error"],
        answers=[
            {"code": "17", "outcome": "rejected"},
            {"status": 503, "outcome": "unavailable"},
            {"status": [403], "code": "no", "outcome": "rejected"},
        ],
    )
    outcomes = send_all(described, *(message() for _ in range(4)))
    assert [type(each) for each in outcomes] == [Rejected, Unavailable, Rejected, Acknowledged]
    assert outcomes[0].reason == "HTTP 200 OK (17)"


def test_a_presets_key_can_be_moved_into_the_body(provider):
    api = provider("heygen", manner=Manner(lambda request: request.json["request_id"]))
    assert isinstance(send(api.destination(idempotency={"field": "request_id"})), Acknowledged)
    assert "idempotency-key" not in api.requests[0].headers


def test_stripes_form_is_what_its_library_sends(provider):
    text = """{"amount": 9223372036854775807, "rate": 0.10, "tiny": 1e-07, "confirm": true,
        "off": false, "absent": null, "blank": "", "nothing": [], "empty": {},
        "description": "Zoë & co = 100% [sure] +1 ~*/ 🙂", "expand": ["a.b", "c"],
        "metadata": {"order id": "7", "deep": {"er": -1.5}},
        "items": [{"price": "p_1", "tax_rates": ["t1", "t2"]}, {"flags": [true, [1, 2]]}]}"""
    api = provider("stripe")
    client = stripe.StripeClient("sk_test_fake", base_addresses={"api": api.origin})
    client.v1.payment_intents.create(json.loads(text, parse_float=Decimal))
    assert isinstance(send(api.destination(), message(text.encode())), Acknowledged)
    theirs, ours = api.requests
    assert ours.body == theirs.body
    assert ours.headers["content-type"] == theirs.headers["content-type"]
    assert (ours.fields["amount"], ours.fields["rate"]) == ("9223372036854775807", "0.10")


def test_squares_key_joins_the_body_and_no_number_changes(provider):
    api = provider("square")
    numbers = b'"a":0.10,"b":9223372036854775807,"c":[1E+400,-0,123456789012345678901234567890]'
    event = message(b'{%s,"idempotency_key":null}' % numbers)
    send(api.destination(), event)
    key = DESTINATION.idempotency_key(event).encode()
    assert api.effects[0].body == b'{%s,"idempotency_key":"%s"}' % (numbers, key)


def test_the_events_id_can_be_put_in_the_body(provider):
    api, event = provider("stripe"), message({"metadata": {"order": 7}})
    send(api.destination(event_id_field="metadata.event"), event)
    assert api.effects[0].fields == {"metadata[order]": "7", "metadata[event]": event.id}


def test_bytes_go_untouched_and_a_tombstone_has_no_body(provider):
    api = provider("stripe")
    send_all(
        api.destination(), message(b"a=%FF", content_type="application/octet-stream"), tombstone()
    )
    assert [request.body for request in api.effects] == [b"a=%FF", b""]
    assert {each.headers["content-type"] for each in api.effects} == {api.manner.content_type}


@pytest.mark.parametrize(
    ("name", "payloads"),
    [
        ("square", [b'{"a":"\\ud800"}']),
        ("stripe", [b'{"a":"\\ud800"}', b'{"a":1e999999999}', b'{"m":{"a][b":1}}']),
    ],
)
def test_a_payload_that_the_encoding_cannot_carry_is_rejected_unsent(provider, name, payloads):
    deep = [b'{"a":' + b"[" * n + b"]" * n + b"}" for n in (300, 100_000)]
    payloads = [*payloads, *deep, b"[1]", b'"text"', b"{oops", b"\xff", b'{"a":NaN}']
    api = provider(name)
    outcomes = send_all(api.destination(), *map(message, payloads))
    assert [type(each) for each in outcomes] == [Rejected] * len(payloads)
    assert not api.requests


def test_method_path_and_query_are_filled_from_the_event(provider):
    api = provider("none")
    url = api.origin + "/{topic}/{key}/é/{payload.items.0.n}?by={headers.who}&fixed=a%2Fb"
    event = message(b'{"items":[{"n":0.10}]}', headers={"Who": "a&b=c", "verb": "patch"})
    send(api.destination(url=url, method="{headers.verb}"), event)
    (request,) = api.requests
    assert request.method == "PATCH"
    assert request.target == "/orders/7/%C3%A9/0.10?by=a%26b%3Dc&fixed=a%2Fb"


def test_an_event_that_cannot_fill_the_request_is_rejected_unsent(provider):
    api = provider("none")
    values = [{"to": "x", "verb": "CONNECT"}, {"verb": "PUT"}]
    values += [{"to": to, "verb": "PUT"} for to in ("", "..", None, {}, "x" * 9000)]
    templated = api.destination(url=api.origin + "/a/{payload.to}", method="{payload.verb}")
    outcomes = send_all(templated, *map(message, values), tombstone())
    assert {type(each) for each in outcomes} == {Rejected}
    assert not api.requests


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"./\\?#@%:;&= é\n", "..", "%2e", "//host", "a"])).map("".join))
def test_a_value_stays_one_segment_or_is_refused(value):
    try:
        _, url = Target("POST", "https://api.test/a/{key}/b?q={key}").fill(message(key=value))
    except UnsendableError:
        assert not value or "." in value
        return
    _, first, segment, last = url.raw_path.split("/")
    assert (url.host, first, unquote(segment), last) == ("api.test", "a", value, "b")
    assert unquote(segment) not in (".", "..")
    assert parse_qsl(url.raw_query_string) == [("q", value)]


WEBHOOK = {"type": "webhook", "topics": ["*"], "url": "http://localhost", "secrets": [SECRET]}
OAUTH2 = {"token_url": "http://localhost", "client_id": "a", "client_secret": "hush"}


@pytest.mark.parametrize(
    ("wrong", "advice"),
    [
        (table(url="https://{key}.localhost/hush"), "host"),
        (table(url="https://localhost{key}"), "host"),
        (table(url="https://localhost:{key}/hush"), "not a URL"),
        (table(url="https://{key}@localhost/hush"), "host"),
        (table(url="localhost/hush"), "not a URL"),
        (table(url="https://localhost/{customer}?hush"), "unknown placeholder"),
        (table(method="GET"), "POST, PUT"),
        (table("strype"), "use one of"),
        (table("custom"), "describe the provider's keys"),
        (table("custom", idempotency={"header": "Key"}), "window"),
        (table("none", idempotency={"window": "1h"}), "custom"),
        (table(idempotency={"header": "a", "field": "b"}), "either header or field"),
        (table(headers={"idempotency-key": "hush"}), "for each event"),
        (table(headers={"A": "hush\r\nB: c"}), "control character"),
        (table(headers={"Content-Length": "1"}), "itself"),
        (table(headers={"Authorization": "hush"}, oauth2=OAUTH2), "keep one"),
        (table(answers=[{"outcome": "retry"}]), "every answer"),
        (table("none", answers=[{"code": "x", "outcome": "retry"}]), "error_fields"),
        (table(client_key="key.pem"), "client_cert"),
        (WEBHOOK | {"secrets": ["hush"]}, "openssl rand"),
        (WEBHOOK | {"secrets": []}, "at least 1"),
        (WEBHOOK | {"url": "http://localhost/{key}"}, "fixed url"),
        (WEBHOOK | {"headers": {"Webhook-Id": "hush"}}, "itself"),
    ],
)
def test_wrong_settings_are_refused_with_advice_and_without_secrets(wrong, advice):
    with pytest.raises(ValidationError, match=advice) as refusal:
        build(wrong)
    assert "hush" not in str(refusal.value)


async def found(event, key):
    return Retry(key)


def broken(event, key):
    raise RuntimeError("Invalid key sk_live_123")


def vague(event, key):
    return False


def test_reconcile_settles_a_call_only_with_a_clear_outcome():
    event = message()

    def ask(name):
        asking = table(
            reconcile=f"{__name__}:{name}", headers={"Authorization": "Bearer sk_live_123"}
        )
        return run(asking, lambda adapter: adapter.reconcile(event))

    assert ask("found") == Retry(DESTINATION.idempotency_key(event))
    assert ask("broken") == Unknown("reconcile raised RuntimeError: Invalid key [redacted]")
    assert isinstance(ask("vague"), Unknown)
    for unusable in ("missing", "verdict", "HOUR"):
        with pytest.raises(ConfigError, match="reconcile"):
            ask(unusable)
