"""Clients that keep the server waiting are cut off, and honest slow ones are not.

The sockets are real. The seconds are counted by the test, so none of them passes.
"""

import asyncio
import contextlib
import json
import socket

import pytest
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from support.cluster import until

from podlease.concurrency import every, in_background
from podlease.server.http import connections
from podlease.server.http.listening import listen

CAP = 4
LARGE = 16 * 2**20


def post(path, size):
    return f"POST {path} HTTP/1.1\r\nHost: h\r\nContent-Length: {size}\r\n\r\n".encode()


class Rig:
    def __init__(self, listener):
        self._address, self._writers = listener.getsockname(), []
        self.go, self.received = asyncio.Event(), 0
        self.server = uvicorn.Server(uvicorn.Config(self.app, interface="asgi3", ws="none", log_config=None))
        self.connections = connections.Connections(self.server, CAP)

    async def app(self, scope, receive, send):
        if scope["path"] == "/busy":
            await self.go.wait()
        size = 0
        with contextlib.suppress(ClientDisconnect):
            if scope["path"] != "/refuse":
                async for piece in Request(scope, receive).stream():
                    size += len(piece)
                    self.received += len(piece)
        text = "x" * LARGE if scope["path"] == "/large" else f"took {size}."
        await PlainTextResponse(text)(scope, receive, send)

    @property
    def held(self):
        return len(self.server.server_state.connections)

    async def send(self, data):
        reader, writer = await asyncio.open_connection(*self._address)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        self._writers.append(writer)
        writer.write(data)
        await asyncio.sleep(0.05)
        return reader, writer

    async def wait(self, seconds):
        for _ in range(seconds):
            await self.connections.count_second()
            await asyncio.sleep(0)

    async def aclose(self):
        self.go.set()
        for writer in self._writers:
            writer.transport.abort()
        await until(lambda: not self.held and not self.server.server_state.tasks)


@pytest.fixture
async def rig(monkeypatch):
    async def without_the_clock(seconds, chore):
        await (asyncio.Future() if chore == made.connections.count_second else every(seconds, chore))

    monkeypatch.setattr(connections, "every", without_the_clock)
    with listen("127.0.0.1", 0) as listener:
        made = Rig(listener)
        async with in_background(made.connections.serve(listener)), contextlib.aclosing(made):
            yield made


def is_too_slow(answer):
    head, _, body = answer.partition(b"\r\n\r\n")
    return head.startswith(b"HTTP/1.1 408") and "Send it again" in json.loads(body)["detail"]


@pytest.mark.parametrize("earlier", [b"", post("/", 0)], ids=["first request", "second request"])
async def test_headers_that_trickle_in_get_20_seconds_in_all(rig, earlier):
    reader, writer = await rig.send(earlier)
    if earlier:
        await reader.readuntil(b"took 0.")
    for piece in (b"GET / HTTP/1.1\r\n", b"Host: h\r\n"):
        writer.write(piece)
        await asyncio.sleep(0.05)
        await rig.wait(10)
    assert rig.held == 1
    await rig.wait(1)
    assert is_too_slow(await reader.read())


async def test_a_connection_that_sends_nothing_is_closed_without_an_answer(rig):
    reader, _ = await rig.send(b"")
    await rig.wait(22)
    assert await reader.read() == b""


async def test_a_body_that_all_but_stops_is_cut_off_even_if_it_has_been_answered(rig):
    waited_for, writer = await rig.send(post("/", 500) + b"x")
    refused, _ = await rig.send(post("/refuse", 500) + b"x")
    await refused.readuntil(b"took 0.")
    await rig.wait(100)
    writer.write(b"x")
    await until(lambda: rig.received == 2)
    await rig.wait(22)
    assert is_too_slow(await waited_for.read())
    assert await refused.read() == b""


async def test_slow_uploads_slow_answers_and_paused_readers_are_left_alone(rig):
    download, _ = await rig.send(post("/large", 0))
    held_up, _ = await rig.send(post("/busy", 2**20) + b"x" * 2**20)  # The server reads none of it yet.
    await until(lambda: any(each.flow.read_paused for each in rig.server.server_state.connections))
    upload, writer = await rig.send(post("/", 5 * 1024))
    for step in range(1, 6):
        await rig.wait(110)
        writer.write(b"x" * 1024)
        await until(lambda step=step: rig.received == step * 1024)
    await upload.readuntil(b"took 5120.")
    rig.go.set()
    await held_up.readuntil(b"took 1048576.")
    await download.readuntil(b"\r\n\r\n")
    await download.readexactly(LARGE)


async def test_at_the_cap_new_clients_wait_and_half_sent_requests_make_room(rig, caplog):
    long_poll, _ = await rig.send(post("/busy", 0))
    upload, writer = await rig.send(post("/", 2) + b"x")
    half_sent = [(await rig.send(b"GET / HTTP/1.1\r\nHos"))[0] for _ in range(4)]
    newcomer, _ = await rig.send(post("/", 0))
    assert rig.held == CAP

    for first in (0, 2):
        await rig.wait(3)
        for reader in half_sent[first : first + 2]:
            assert is_too_slow(await reader.read())
        await asyncio.sleep(0.05)
    await newcomer.readuntil(b"took 0.")
    writer.write(b"x")
    await upload.readuntil(b"took 2.")
    rig.go.set()
    await long_poll.readuntil(b"took 0.")
    assert caplog.text.count("All 4 connections are taken") == 1


async def test_at_the_cap_an_answer_that_nobody_reads_makes_room(rig):
    for _ in range(CAP - 1):
        await rig.send(post("/busy", 0))
    await rig.send(post("/large", 0))
    newcomer, _ = await rig.send(post("/", 0))
    answer = asyncio.ensure_future(newcomer.readuntil(b"took 0."))
    await rig.wait(55)
    assert (rig.held, answer.done()) == (CAP, False)

    async def answered():
        await rig.wait(30)
        return answer.done()

    await until(answered)
    assert answer.result().startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(("files", "cap"), [(256, 64), (1024, 256), (65536, 4096), (-1, 4096)])
def test_the_cap_leaves_files_for_the_worker(monkeypatch, files, cap):
    monkeypatch.setattr(connections.resource, "getrlimit", lambda _: (files, files))
    assert connections.connection_cap() == cap
