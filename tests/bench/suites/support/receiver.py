"""Usage: receiver PORT DELAY FAIL_EVERY. An HTTP server that costs as little as it can.

It refuses every FAIL_EVERY-th event once. GET /count and GET /report tell what it accepted.
"""

import asyncio
import json
import re
import sys

import uvloop

LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
NUMBER = re.compile(rb'"n": ?(\d+)')

port, delay, fail_every = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
accepted, refused, first_request = [], set(), []


def answer(status, body=b"{}"):
    head = b"HTTP/1.1 %d -\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % (status, len(body)) + body


OK, FAILED = answer(200), answer(500)


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.write, self.unread = transport.write, b""

    def data_received(self, data):
        self.unread += data
        head, blank_line, body = self.unread.partition(b"\r\n\r\n")
        length = LENGTH.search(head)
        if not blank_line or (length and len(body) < int(length[1])):
            return
        self.unread = b""
        if head.startswith(b"GET /count"):
            self.write(answer(200, b"%d" % len(accepted)))
        elif head.startswith(b"GET"):
            report = {"accepted": accepted, "refused": len(refused), "first": first_request}
            self.write(answer(200, json.dumps(report).encode()))
        else:
            if not first_request:
                first_request.extend([head.decode(), body.decode()])
            self.receive(int(NUMBER.search(body)[1]))

    def receive(self, n):
        if fail_every and n % fail_every == fail_every - 1 and n not in refused:
            refused.add(n)
            self.write(FAILED)
        elif delay:
            asyncio.get_running_loop().call_later(delay, self.accept, n)
        else:
            self.accept(n)

    def accept(self, n):
        accepted.append(n)
        self.write(OK)


async def main():
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port)
    await server.serve_forever()


uvloop.run(main())
