"""Runs a server from its settings until it is told to stop."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable, Iterator

import uvicorn

from podlease.concurrency import first_of, in_background
from podlease.context import open_context
from podlease.server.api.uploads import UploadStore
from podlease.server.app import create_app
from podlease.server.auth import TOKEN_FILE, kept_token, make_token
from podlease.server.http.connections import KEEP_ALIVE_SECONDS, Connections, connection_cap
from podlease.server.http.listening import url_of
from podlease.server.state import ServerState
from podlease.service.batches.advancing import BatchAdvancer
from podlease.service.durable import open_durable_runner
from podlease.settings import Settings

_GRACE_SECONDS = 5


class _Server(uvicorn.Server):
    """A uvicorn server that leaves signals to `run_server`."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Capture none: uvicorn would raise the signal again in the midst of the worker's shutdown."""
        yield


async def run_server(settings: Settings, listener: socket.socket, say: Callable[[str], None]) -> None:
    """Run a server until SIGTERM or Ctrl-C, which touch no job: the next start picks their pods up."""
    stopping, starting = asyncio.Event(), asyncio.current_task()

    def stop() -> None:
        if starting is not None and not stopping.is_set():
            starting.cancel()
        stopping.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    try:
        async with open_context(settings) as context:
            # Bad settings are reported at the start, and not with the first job.
            providers = ",".join(context.providers_named())
            if context.bucket is not None:
                await context.bucket.check(rented=False)
            async with open_durable_runner(context, embedded=settings.temporal_address is None) as runner:
                starting = None
                state = ServerState(context, runner, _token(settings, say), stopping=stopping)
                ready = f"Listening on {url_of(listener)} (API reference: /docs), provider {providers}."
                uploads = UploadStore(state)
                batches = BatchAdvancer(context, runner, uploads.scratch)
                await first_of(
                    serve_http(state, listener, lambda: say(ready)), uploads.keep_tidy(), batches.run()
                )
    except asyncio.CancelledError:
        if not stopping.is_set():
            raise
    say("Stopped. Jobs under way keep their pods, for as long as their leases last.")


async def serve_http(state: ServerState, listener: socket.socket, ready: Callable[[], None]) -> None:
    """Answer requests until `state.stopping` is set."""
    config = uvicorn.Config(
        create_app(state),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,  # Clients poll, and the dashboard's queries are nobody else's business.
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server = _Server(config)
    async with asyncio.TaskGroup() as group:
        group.create_task(server.serve(sockets=[]))  # `Connections` accepts in its place.
        ready()  # The socket is listening already.
        async with in_background(Connections(server, connection_cap()).serve(listener)):
            await state.stopping.wait()
        listener.close()
        server.should_exit = True


def _token(settings: Settings, say: Callable[[str], None]) -> str:
    """The token from the settings, or else the one kept in the home folder, which the first start makes."""
    if settings.token is not None:
        return settings.token
    path = settings.home / TOKEN_FILE
    if token := kept_token(settings.home):
        say(f"The token is in {path}.")
    else:
        token = make_token(settings.home)
        say(f"Made a token, shown only this once and kept in {path}:\n  PODLEASE_TOKEN={token}")
    return token
