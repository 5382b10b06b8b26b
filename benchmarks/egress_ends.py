"""Both ends of the egress benchmarks: `egress_ends.py serve`, and `egress_ends.py MEASURE PORT [SIZE]`.

The client goes through $HTTP_PROXY if that is set, and prints what it measured.
"""

import asyncio
import base64
import os
import resource
import socket
import statistics
import sys
import time
from contextlib import suppress
from urllib.parse import unquote, urlsplit

BLOCK = bytes(1 << 20)
PROXY = urlsplit(os.environ.get("HTTP_PROXY", ""))
LOGIN = base64.b64encode(unquote(f"{PROXY.username}:{PROXY.password}").encode()).decode()
AUTHORIZATION = f"Proxy-Authorization: Basic {LOGIN}\r\n" if PROXY.username else ""


async def serve():
    """GET /N is answered with N bytes."""

    async def answer(reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int((await reader.readuntil(b"\r\n\r\n")).split()[1][1:])
                head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size
                for sent in range(0, size, len(BLOCK)):
                    writer.write(head + BLOCK[: size - sent] if not sent else BLOCK[: size - sent])
                    await writer.drain()
        writer.close()

    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=2048)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


def connect(port, *, tunnel):
    connection = socket.create_connection(("127.0.0.1", PROXY.port or port), timeout=60)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if PROXY.port and tunnel:
        target = f"127.0.0.1:{port}"
        connection.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{AUTHORIZATION}\r\n".encode())
        receive(connection, 0)
    return connection


def ask(connection, port, size, *, tunnel):
    origin, login = (f"http://127.0.0.1:{port}", AUTHORIZATION) if PROXY.port and not tunnel else ("", "")
    connection.sendall(f"GET {origin}/{size} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n{login}\r\n".encode())


def receive(connection, size, buffer=bytearray(1 << 20)):  # noqa: B008
    data = b""
    while b"\r\n\r\n" not in data:
        piece = connection.recv(4096)
        assert piece, "hung up"
        data += piece
    assert data.split()[1] == b"200", data
    size -= len(data.partition(b"\r\n\r\n")[2])
    while size > 0:
        count = connection.recv_into(buffer)
        assert count, "cut off"
        size -= count


def download(port, size, *, tunnel=True):
    with connect(port, tunnel=tunnel) as connection:
        started = time.perf_counter()
        ask(connection, port, size, tunnel=tunnel)
        receive(connection, size)
        return time.perf_counter() - started


def plain_download(port, size):
    return download(port, size, tunnel=False)


def median_time(work):
    def timed():
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return statistics.median(timed() for _ in range(300))


def kept_alive(port, size):
    with connect(port, tunnel=False) as connection:
        return median_time(lambda: (ask(connection, port, size, tunnel=False), receive(connection, size)))


def new_tunnel(port, size):
    return median_time(lambda: download(port, size))


def crowd(port, count):
    """How many of these connections, all open at once, get their answer."""
    connections, answered = [], 0
    for _ in range(count):
        with suppress(OSError, AssertionError):
            connections.append(connect(port, tunnel=True))
    for connection in connections:
        ask(connection, port, 10_000, tunnel=True)
    for connection in connections:
        with suppress(OSError, AssertionError):
            receive(connection, 10_000)
            answered += 1
    return answered


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if sys.argv[1] == "serve":
        asyncio.run(serve())
    else:
        print(globals()[sys.argv[1]](*map(int, sys.argv[2:])))
