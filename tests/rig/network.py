"""Loopback addresses."""

import socket
from urllib.parse import urlsplit


def port_of(target):
    """Return the port of a server object, a URL, `host:port` or a number."""
    if isinstance(target, str):
        return urlsplit(target if "//" in target else f"//{target}").port
    return getattr(target, "port", target)


def with_port(url, port):
    return url.replace(f":{port_of(url)}", f":{port}", 1)


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
