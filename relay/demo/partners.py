"""The demo's webhook receiver and payment API, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self
from urllib.parse import parse_qs

__all__ = ["Partners"]


class Partners(ThreadingHTTPServer):
    """Sets `midway` at webhook number `stall_at`, and answers no more until `carry_on` is set."""

    request_queue_size = 256

    def __init__(self, *, stall_at: int, lose_reply_for: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.webhooks: list[int] = []
        self.payment_calls: list[int] = []
        self.charges: dict[str, int] = {}
        self.midway = threading.Event()
        self.carry_on = threading.Event()
        self._stall_at = stall_at
        self._lose_reply_for = lose_reply_for
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.carry_on.set()
        self.shutdown()
        self.server_close()

    def receive_webhook(self, order: int) -> None:
        self.webhooks.append(order)
        if len(self.webhooks) >= self._stall_at:
            self.midway.set()
            self.carry_on.wait()

    def charge(self, order: int, idempotency_key: str) -> bool:
        """Charge once for each key, as a real provider does. Return whether to answer."""
        with self._lock:
            self.payment_calls.append(order)
            self.charges.setdefault(idempotency_key, order)
            return order != self._lose_reply_for or self.payment_calls.count(order) > 1


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Partners

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            return  # The killed relay's connections break.

    def do_POST(self) -> None:
        length = int(self.headers["Content-Length"])
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionResetError
        if self.path == "/hooks":
            self.server.receive_webhook(json.loads(body)["data"]["order"])
        else:
            order = int(parse_qs(body)[b"order"][0])
            if not self.server.charge(order, self.headers["Idempotency-Key"]):
                self.close_connection = True
                return
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        """Requests are counted, not printed."""
