"""A webhook receiver and API providers on loopback. They keep state and count effects.

Providers follow their documentation, and share no code or data with the presets under test.
"""

import asyncio
import json
import threading
import time
from base64 import b64encode
from collections import Counter
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

from aiohttp import web
from standardwebhooks import Webhook

from outbox.relay.demo.process import reserve_port

SECRET = "whsec_" + b64encode(b"a signing key of thirty-two byte").decode()


@dataclass
class Request:
    method: str
    target: str  # The path and query, still encoded.
    headers: dict  # Names are in lower case. Repeated headers are joined with ", ".
    body: bytes
    connection: int  # The client's port.
    at: float = field(default_factory=time.monotonic)

    @property
    def id(self):
        return self.headers.get("webhook-id")

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def fields(self):
        """The body as a dict, whether it is JSON or a form, whose values are strings."""
        if "urlencoded" in self.headers.get("content-type", ""):
            return dict(parse_qsl(self.body.decode(), keep_blank_values=True))
        return self.json

    def verify(self, secret=SECRET):
        """Raises unless the reference library accepts the signature."""
        Webhook(secret).verify(self.body, self.headers, json_parse=False)


@dataclass(frozen=True)
class Reply:
    status: int = 200
    body: bytes | dict | None = None
    headers: dict = field(default_factory=dict)
    acts: bool = False  # Have the effect in spite of the status. A 2xx always has it.
    stored: bool = False  # A provider gives this answer to the same key from now on.
    drop: bool = False  # Close the connection instead of answering.
    delay: float = 0
    until: threading.Event | None = None  # Answer once this is set.

    @property
    def has_effect(self):
        return self.acts or 200 <= self.status < 300


OK = Reply()
LOST = Reply(drop=True)  # The effect happens, and the reply is lost.
CUT = Reply(500, drop=True)  # The connection closes before any effect.


class Server:
    """Set `respond` to a function from a `Request` to a `Reply`, a status, or None for success.

    `requests` has every request, and `effects` those that were acted on, in order of arrival.
    `stop()` and `start()` make an outage. `peak` is the most requests that were open at once.
    """

    def __init__(self, respond=None, *, tls=None):
        self.respond = respond or (lambda request: None)
        self.requests = []
        self.effects = []
        self.open = self.peak = 0
        self.port = reserve_port()
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self._tls = tls
        self._thread = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def script(self, *replies):
        """Give these replies to the next requests, and succeed from then on."""
        remaining = iter(replies)
        self.respond = lambda request: next(remaining, None)

    def start(self):
        listening = threading.Event()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(listening)), daemon=True
        )
        self._thread.start()
        assert listening.wait(30)

    def stop(self):
        if self._thread:
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()
            self._thread = None

    async def _serve(self, listening):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        runner = web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(
            runner, "127.0.0.1", self.port, ssl_context=self._tls, backlog=1024
        ).start()
        listening.set()
        await self._stopping.wait()
        await runner.cleanup()

    async def _handle(self, raw):
        transport = raw.transport
        try:
            body = await raw.content.read()
        except (ConnectionError, RuntimeError):
            transport = None
        if transport is None:
            return web.Response(status=400)
        headers = {name.lower(): ", ".join(raw.headers.getall(name)) for name in raw.headers}
        port = transport.get_extra_info("peername")[1]
        request = Request(raw.method, raw.raw_path, headers, body, port)
        self.requests.append(request)
        self.open += 1
        self.peak = max(self.peak, self.open)
        try:
            reply = await self.answer(request)
        finally:
            self.open -= 1
        if reply.drop:
            transport.abort()
        body = json.dumps(reply.body).encode() if isinstance(reply.body, dict) else reply.body
        return web.Response(status=reply.status, body=body, headers=reply.headers)

    async def answer(self, request):
        reply = self._act(request)
        await self._linger(reply)
        return reply

    def _act(self, request):
        reply = self.respond(request) or OK
        reply = Reply(reply) if isinstance(reply, int) else reply
        if reply.has_effect:
            self.effects.append(request)
        return reply

    async def _linger(self, reply):
        if reply.delay:
            await asyncio.sleep(reply.delay)
        while reply.until and not reply.until.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


class Receiver(Server):
    """A webhook endpoint."""

    @property
    def url(self):
        return f"{self.origin}/hooks"

    def destination(self, topics=("*",), **settings):
        table = {"type": "webhook", "topics": list(topics), "url": self.url, "secrets": [SECRET]}
        return table | settings

    def data(self):
        """The payloads that were accepted, in order of arrival."""
        return [request.json["data"] for request in list(self.effects)]


def _header(name):
    return lambda request: request.headers.get(name)


def _quoted(request):
    key = request.headers.get("idempotency-key", "")
    return key[1:-1] if len(key) > 2 and key[0] == key[-1] == '"' else None


@dataclass(frozen=True)
class Manner:
    """Where a provider looks for the key, and what it says to a repeated one."""

    key: object
    longest_key: int = 255
    running: Reply = Reply(409)
    mismatch: Reply | None = None  # None replays the first answer.
    content_type: str = "application/json"
    replay_headers: dict = field(default_factory=dict)


_STRIPE_RUNNING = Reply(409, {"error": {"code": "idempotency_key_in_use"}})
_STRIPE_MISMATCH = Reply(400, {"error": {"type": "idempotency_error"}})
MANNERS = {
    "stripe": Manner(
        _header("idempotency-key"),
        running=_STRIPE_RUNNING,
        mismatch=_STRIPE_MISMATCH,
        content_type="application/x-www-form-urlencoded",
        replay_headers={"Idempotent-Replayed": "true"},
    ),
    "stripe-v2": Manner(_header("idempotency-key"), 255, _STRIPE_RUNNING, _STRIPE_MISMATCH),
    "adyen": Manner(_header("idempotency-key"), 64, Reply(422, {"errorCode": "704"})),
    "paypal": Manner(_header("paypal-request-id"), 108),
    "square": Manner(
        lambda request: request.json.get("idempotency_key"),
        45,
        mismatch=Reply(400, {"errors": [{"code": "IDEMPOTENCY_KEY_REUSED"}]}),
    ),
    "resend": Manner(
        _header("idempotency-key"),
        256,
        Reply(409, {"name": "concurrent_idempotent_requests"}),
        Reply(409, {"name": "invalid_idempotent_request"}),
    ),
    "heygen": Manner(
        _header("idempotency-key"), running=Reply(409, {"error": {"code": "request_in_progress"}})
    ),
    "ietf": Manner(_quoted, mismatch=Reply(422, {"title": "Idempotency-Key is already used"})),
    "none": Manner(None),
}


class Provider(Server):
    """An API that acts once per key, until `forget()` or for `memory` seconds.

    `respond` is asked only about calls that would be carried out. Set `gate`, a function like
    `respond`, to answer before the key is looked at, as a load balancer does.
    """

    def __init__(self, name, respond=None, *, memory=float("inf"), manner=None, tls=None):
        super().__init__(respond, tls=tls)
        self.name = name
        self.gate = lambda request: None
        self.manner = manner or MANNERS[name]
        self.url = f"{self.origin}/v1/payments"
        self._memory = memory
        self._seen = {}
        self._running = set()

    def destination(self, topics=("*",), **settings):
        table = {"type": "api", "provider": self.name, "topics": list(topics), "url": self.url}
        return table | settings

    def forget(self):
        self._seen = {}

    def count(self, name):
        """How many effects there were for each value of the body's field `name`, as a string."""
        return Counter(str(request.fields[name]) for request in list(self.effects))

    async def answer(self, request):
        if refusal := self.gate(request):
            return Reply(refusal) if isinstance(refusal, int) else refusal
        manner = self.manner
        if request.body and request.headers.get("content-type") != manner.content_type:
            return Reply(415)
        key = manner.key and manner.key(request)
        if manner.key and not (key and len(key) <= manner.longest_key):
            return Reply(400, {"error": "the idempotency key is missing or malformed"})
        if key in self._running:
            return manner.running
        if (seen := self._seen.get(key)) and request.at - seen[0].at < self._memory:
            first, reply = seen
            if manner.mismatch and (first.target, first.body) != (request.target, request.body):
                return manner.mismatch
            return Reply(reply.status, reply.body, reply.headers | manner.replay_headers)
        return await self._carry_out(request, key)

    async def _carry_out(self, request, key):
        reply = self._act(request)
        made = Reply(body={"id": f"pay_{len(self.effects)}"})
        if reply.body is None and 200 <= reply.status < 300:
            reply = Reply(**vars(reply) | {"body": made.body})
        if key:
            if reply.stored or reply.has_effect:
                self._seen[key] = request, reply if reply.stored or reply.status < 300 else made
            self._running.add(key)
        try:
            await self._linger(reply)
        finally:
            self._running.discard(key)
        return reply
