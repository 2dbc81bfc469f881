"""Loopback servers that work below HTTP: a scripted socket and a forward proxy."""

import select
import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class RawServer(socketserver.ThreadingTCPServer):
    """Runs `talk(socket)` for each connection."""

    daemon_threads = True

    def __init__(self, talk):
        super().__init__(("127.0.0.1", 0), None)
        self.talk = talk
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, connection, _):
        with suppress(OSError):
            self.talk(connection)


def wait_for_close(connection):
    while connection.recv(65536):
        pass


class ForwardProxy(RawServer):
    """Forwards to one loopback port only. `heads` has the start of each connection."""

    def __init__(self, port, authorization=None):
        super().__init__(self._forward)
        self.heads = []
        self._upstream = port
        self._authorization = authorization

    def _forward(self, client):
        head = client.recv(65536)
        self.heads.append(head.decode())
        method, target = head.decode().split()[:2]
        if (
            self._authorization
            and f"Proxy-Authorization: {self._authorization}" not in head.decode()
        ):
            client.sendall(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")
            return wait_for_close(client)
        assert urlsplit(target if "//" in target else f"//{target}").port == self._upstream
        with socket.create_connection(("127.0.0.1", self._upstream)) as server:
            if method == "CONNECT":
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                server.sendall(head)
            while True:
                for source in select.select([client, server], [], [])[0]:
                    if not (data := source.recv(65536)):
                        return None
                    (server if source is client else client).sendall(data)
