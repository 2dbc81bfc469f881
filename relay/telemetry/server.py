"""The probes and /metrics, served from threads so that they answer while the relay is stuck."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from outbox.errors import OutboxError
from outbox.relay.telemetry.metrics import Source
from outbox.relay.telemetry.prometheus import Exposition

__all__ = ["serve"]

logger = logging.getLogger("outbox.relay")

Probe = Callable[[], str | None]
"""Returns what is wrong, or None."""


@contextmanager
def serve(listen: str, *, live: Probe, ready: Probe, metrics: Source) -> Iterator[None]:
    host, _, port = listen.rpartition(":")
    try:
        server = _Server(host.strip("[]"), int(port), {"/livez": live, "/readyz": ready}, metrics)
    except OSError as error:
        raise OutboxError(
            f"Cannot listen on {listen}: {error.strerror}. Give `listen` a free port on an "
            "address of this host, or remove it to run without probes and metrics."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, probes: dict[str, Probe], metrics: Source) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.probes = probes
        self.metrics = Exposition(metrics)
        super().__init__((host, port), _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.exception("Could not answer a probe or a scrape")


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True  # The client gave up.

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self._reply(200, self.server.metrics.render(), Exposition.content_type)
        elif probe := self.server.probes.get(path):
            problem = probe()
            self._reply(503 if problem else 200, f"{problem or 'ok'}\n".encode())
        else:
            self._reply(404, b"Try /livez, /readyz or /metrics.\n")

    do_HEAD = do_GET

    def _reply(self, status: int, body: bytes, kind: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds, and are not news."""
