"""Unsigned GETs of invented comments on loopback, with a chosen delay: `archive_server PORT SECONDS`.

A real S3 server would take most of a small machine's CPU, and the read would measure that.
"""

import asyncio
import hashlib
import json
import sys
import zlib
from typing import Any

import uvloop

from fill_assets.examples.comments.synthetic import objects

_POOL = [body.replace(json.loads(body)["data"]["id"].encode(), b"<id>") for _, body in objects(2_000, 0) if body]


class _Archive(asyncio.Protocol):
    def __init__(self, delay: float) -> None:
        self._delay, self._received = delay, b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        *requests, self._received = (self._received + data).split(b"\r\n\r\n")
        for request in requests:
            name = request.split(b" ", 2)[1].rpartition(b"/")[2].removesuffix(b".json")
            body = _POOL[zlib.crc32(name) % len(_POOL)].replace(b"<id>", name)
            answer = (
                b'HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\nETag: "%s"\r\n'
                b"Last-Modified: Fri, 01 Mar 2024 12:00:00 GMT\r\n\r\n%s"
            ) % (len(body), hashlib.md5(name).hexdigest().encode(), body)
            asyncio.get_running_loop().call_later(self._delay, self._send, answer)

    def _send(self, answer: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(answer)


async def _serve(port: int, delay: float) -> None:
    server = await asyncio.get_running_loop().create_server(lambda: _Archive(delay), "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1]), float(sys.argv[2])))
