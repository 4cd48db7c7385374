"""The server's connections: how many it takes at once, and how long each may keep it waiting.

uvicorn accepts without end and waits for ever. A server shares its open files with its worker, which can't
collect results or delete a pod once they have run out.
"""

import asyncio
import enum
import logging
import math
import resource
import socket
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from podlease.concurrency import every, first_of
from podlease.server.http.problems import answer, problem

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75
_MOST_CONNECTIONS = 4096
# A request may hold a second file: an artifact, or the socket to a pod. The other half is the worker's.
_FILES_A_CONNECTION = 4
# A body counts as moving each time that this much more of it has come.
_BODY_STEP_BYTES = 1024
_TOO_SLOW = "The rest of the request did not come in time, and nothing was done. Send it again."


class _Wait(enum.Enum):
    """What a connection waits for."""

    SERVER = enum.auto()
    NEXT_REQUEST = enum.auto()
    HEADERS = enum.auto()
    BODY = enum.auto()
    READER = enum.auto()


class _Patience(NamedTuple):
    """The seconds that a wait may last, as a rule and while the server is at its cap."""

    usually: float
    when_full: float


_PATIENCE = {
    _Wait.SERVER: _Patience(math.inf, math.inf),  # Event streams, long polls and slow models wait here.
    _Wait.NEXT_REQUEST: _Patience(KEEP_ALIVE_SECONDS, 2),
    _Wait.HEADERS: _Patience(20, 2),
    _Wait.BODY: _Patience(120, 30),
    _Wait.READER: _Patience(math.inf, 60),  # `podlease logs | less` reads nothing for as long as it likes.
}


def connection_cap() -> int:
    """The most connections that this process's limit on open files leaves room for."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MOST_CONNECTIONS if files < 0 else min(_MOST_CONNECTIONS, files // _FILES_A_CONNECTION)


class _Connection(H11Protocol):
    """uvicorn's connection, which also knows for how long its client has kept it waiting."""

    def __init__(self, server: uvicorn.Server, on_lost: Callable[["_Connection"], None]) -> None:
        super().__init__(server.config, server.server_state, {})
        self._on_lost = on_lost
        self._received = self._waited = 0
        self._last_seen: object = None

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)

    def resume_writing(self) -> None:
        self._waited = 0
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_lost(self)
        super().connection_lost(exc)

    def count_second(self, *, full: bool) -> None:
        """Count one more second of the present wait, and close the connection if that is too many."""
        wait, headway = self._wait()
        seen = (wait, headway, self.cycle)
        self._waited = self._waited + 1 if seen == self._last_seen else 0
        self._last_seen = seen
        patience = _PATIENCE[wait]
        if self._waited >= (patience.when_full if full else patience.usually):
            if self._is_half_sent(wait):
                self._say_too_slow()
            self.transport.abort()

    def _wait(self) -> tuple[_Wait, int]:
        """What the connection waits for, and a number that changes whenever the client makes headway."""
        if unread := self.transport.get_write_buffer_size():
            return _Wait.READER, unread
        if self.conn.their_state is h11.IDLE:
            is_begun = self.cycle is None or self.conn.trailing_data[0]
            return _Wait.HEADERS if is_begun else _Wait.NEXT_REQUEST, 0
        if self.conn.their_state is h11.SEND_BODY and not (
            self.flow.read_paused or self.cycle.waiting_for_100_continue
        ):
            return _Wait.BODY, self._received // _BODY_STEP_BYTES
        return _Wait.SERVER, 0

    def _is_half_sent(self, wait: _Wait) -> bool:
        """Whether part of a request has come, and has had no answer."""
        if wait is _Wait.HEADERS:
            return self._received > 0
        return wait is _Wait.BODY and not self.cycle.response_started

    def _say_too_slow(self) -> None:
        response = answer(problem(408, _TOO_SLOW), {"Connection": "close"})
        head = h11.Response(status_code=408, reason="Request Timeout", headers=response.raw_headers)
        self.transport.write(self.conn.send(head) + bytes(response.body))


class Connections:
    """Accepts a server's connections up to a cap, and closes those that keep it waiting.

    Clients beyond the cap wait in the system's queue, where they take none of this process's files.
    """

    def __init__(self, server: uvicorn.Server, cap: int) -> None:
        self._server, self._cap = server, cap
        self._open: set[_Connection] = set()
        self._one_closed = asyncio.Event()
        self._seconds_to_next_warning = 0

    async def serve(self, listener: socket.socket) -> None:
        """Accept until cancelled. The connections that are open then are left to the server."""
        listener.setblocking(False)
        async with asyncio.TaskGroup() as starting:
            await first_of(every(1, lambda: self._accept(listener, starting)), every(1, self.count_second))

    async def count_second(self) -> None:
        """Waits are counted in these calls and not by the clock, so a busy server never blames a client."""
        full = len(self._open) >= self._cap
        self._seconds_to_next_warning -= 1
        if full and self._seconds_to_next_warning <= 0:
            self._seconds_to_next_warning = 60
            log.warning("All %d connections are taken. New ones wait, and idle ones are closed", self._cap)
        for connection in self._open:
            if connection.transport is not None:  # It has none until it has started.
                connection.count_second(full=full)

    async def _accept(self, listener: socket.socket, starting: asyncio.TaskGroup) -> NoReturn:
        while True:
            while len(self._open) >= self._cap:
                self._one_closed.clear()
                await self._one_closed.wait()
            accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
            self._open.add(connection := _Connection(self._server, self._forget))
            starting.create_task(self._start(connection, accepted))

    async def _start(self, connection: _Connection, accepted: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, accepted)
        except OSError:  # The client has gone already.
            self._forget(connection)
            accepted.close()

    def _forget(self, connection: _Connection) -> None:
        self._open.discard(connection)
        self._one_closed.set()
