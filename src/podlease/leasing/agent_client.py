"""The controller's side of the worker API. What a pod sends is untrusted, so all of it is checked here."""

import asyncio
import functools
import hashlib
import itertools
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar, cast

import httpx
from pydantic import TypeAdapter, ValidationError

from podlease.errors import HostError, NetworkError, PodRestartedError, SupersededError
from podlease.leasing.lease import Lease
from podlease.leasing.provider import Channel
from podlease.shared import messages
from podlease.shared.backoff import pauses
from podlease.shared.messages import (
    CommandOutput,
    EventPage,
    Health,
    HostReport,
    LeaseTerms,
    Order,
    Result,
    Snapshot,
)
from podlease.shared.protocol import FIRST_VERSION, encode
from podlease.shared.reasons import Reason
from podlease.shared.shares import Share
from podlease.shared.streams import Action, Reply, frame

T = TypeVar("T")

CALL_SECONDS = 20.0
_PIECE_SECONDS = 95.0  # just under the proxy's own limit
_MAX_ANSWER_BYTES = 128 * 2**20
# An answer that keeps coming at this many bytes a second is waited for, however long it is.
_LEAST_SPEED = 4000


_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def parse(kind: type[T], body: bytes) -> T:
    try:
        return cast("T", _adapter(kind).validate_json(body))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        raise HostError(
            Reason.BAD_HOST, f"The pod sent a malformed {kind.__name__}: {problem['loc']} {problem['msg']}"
        ) from None


class AgentClient:
    """A client of one pod's agent. Every call may be repeated, and with an `epoch` it is also a heartbeat."""

    def __init__(
        self, channel_to: Callable[[Lease], Awaitable[Channel]], lease: Lease, epoch: int | None = None
    ) -> None:
        self._channel_to = channel_to
        self._lease = lease
        self._headers = {"Authorization": f"Bearer {lease.token}"}
        if epoch is not None:
            self._headers[messages.EPOCH_HEADER] = str(epoch)

    async def health(self) -> Health:
        return parse(Health, await self._call("GET", "/health"))

    async def install(self, bundle: bytes) -> None:
        identity = (await self._channel_to(self._lease)).tls_identity
        await self._call("PUT", "/agent", bundle, more={messages.TLS_HEADER: identity} if identity else None)

    async def set_terms(self, terms: LeaseTerms) -> None:
        await self._send("/terms", terms)

    async def host(self) -> HostReport:
        return parse(HostReport, await self._call("GET", "/host", seconds=_PIECE_SECONDS))

    async def order(self, order: Order) -> list[str]:
        """Give the pod its work, unless it has it. Gives the digests of the archives that it lacks."""
        return parse(list[str], await self._send("/order", order))

    async def set_share(self, share: Share) -> None:
        """Give the pod its share of a sharded batch. No pod of version 1 is ever a member of one."""
        await self._send("/share", share)

    async def uploaded(self, digest: str) -> int:
        return parse(int, await self._call("GET", f"/uploads/{digest}"))

    async def upload(self, digest: str, offset: int, piece: bytes, *, last: bool) -> None:
        path = f"/uploads/{digest}?offset={offset}&last={int(last)}"
        await self._call("PUT", path, piece, seconds=_PIECE_SECONDS)

    async def events(
        self,
        after: int,
        *,
        wait: float,
        safe: int = 0,
        speed: int = 0,
        log_after: int | None = None,
        page_bytes: int = 2 * 2**20,
        tail: bool = False,
    ) -> EventPage:
        """Events past number `after`. `safe` is the last snapshot that is whole off the pod, and `speed` is
        the bytes a second at which its files come home.

        With `log_after`, no event waits for the log: about `page_bytes` of it come too, from that number on
        or, with `tail`, from its end. An agent of version 1 sends all events in their order.
        """
        path = f"/events?after={after}&wait={wait:g}&safe={safe}&speed={speed}"
        if log_after is not None:
            path += f"&log_after={log_after}&bytes={page_bytes}&tail={int(tail)}"
        return parse(EventPage, await self._call("GET", path, seconds=wait + CALL_SECONDS))

    async def snapshot(self, safe: int = 0) -> Snapshot:
        """The newest snapshot. The pod keeps its files until the next call. `safe` is as for `events`."""
        return parse(Snapshot, await self._call("GET", f"/snapshot?safe={safe}", seconds=_PIECE_SECONDS))

    async def filler(self, size: int) -> None:
        """Download that many bytes, to time the link. It needs an agent of version 2."""
        await self._call("GET", f"/filler?bytes={size}", seconds=_PIECE_SECONDS)

    async def read(self, ranges: list[tuple[str, int, int]]) -> bytes:
        """Ranges (digest, offset, length) of a snapshot's files, end to end."""
        body = await self._call("POST", "/blobs", ranges, seconds=_PIECE_SECONDS)
        if len(body) != sum(length for _, _, length in ranges):
            raise HostError(Reason.BAD_HOST, "The pod sent a file of another size than it had announced.")
        return body

    async def stop(self, result: Result) -> None:
        """End the work with this result, unless it has already ended."""
        await self._send("/stop", result)

    async def run(self, command_id: str, command: str | list[str]) -> AsyncIterator[CommandOutput]:
        """Run a command, and give its output as it comes. The last piece has the exit code."""
        path = f"/commands/{command_id}"
        await self._insist("PUT", path, {"command": command})
        output = CommandOutput("", 0, None)
        while output.exit_code is None:
            output = parse(CommandOutput, await self._insist("GET", f"{path}?offset={output.offset}"))
            yield output

    async def relay(self, name: str, action: Action, body: bytes) -> bytes:
        """Pass on one request about a stream, and give the reply. An agent of version 1 has no streams."""
        if action == "open":
            health = await self.health()
            if health.stage != "agent":
                raise NetworkError("the pod's agent is starting")
            if health.version == FIRST_VERSION:
                return frame(Reply(too_old=True))
        seconds = min(CALL_SECONDS + len(body) / _LEAST_SPEED, _PIECE_SECONDS)
        return await self._call("POST", f"/streams/{name}/{action}", body, seconds=seconds)

    async def _send(self, path: str, message: object) -> bytes:
        """Send a message with only the fields that this pod's agent knows."""
        body = encode(message)
        if body != encode(message, FIRST_VERSION):
            # The version is asked each time, since a pod that loses its disk is sent a newer agent.
            health = await self.health()
            if health.stage != "agent":
                raise PodRestartedError("The pod's container restarted.")
            body = encode(message, health.version)
        content = json.dumps(body).encode()
        seconds = min(CALL_SECONDS + len(content) / _LEAST_SPEED, _PIECE_SECONDS)
        return await self._call("PUT", path, content, seconds=seconds)

    async def _insist(self, method: str, path: str, body: object = None) -> bytes:
        for pause in itertools.islice(pauses(0.2, 3, factor=5), 3):
            try:
                return await self._call(method, path, body)
            except NetworkError:
                await asyncio.sleep(pause)
        return await self._call(method, path, body)

    async def _call(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        seconds: float = CALL_SECONDS,
        more: dict[str, str] | None = None,
    ) -> bytes:
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = self._headers | (more or {})
        if content is not None:
            headers = {**headers, messages.DIGEST_HEADER: hashlib.sha256(content).hexdigest()}
        channel, answer = await self._channel_to(self._lease), bytearray()
        try:
            async with (
                asyncio.timeout(seconds) as limit,
                channel.http.stream(method, f"{channel.url}{path}", content=content, headers=headers) as got,
            ):
                if got.headers.get(messages.POD_HEADER) != self._lease.id:
                    raise NetworkError(f"the proxy answered {got.status_code} in the pod's place")
                async for chunk in got.aiter_bytes():
                    answer += chunk
                    if not limit.expired():
                        earned = (limit.when() or 0) + len(chunk) / _LEAST_SPEED
                        limit.reschedule(min(earned, asyncio.get_running_loop().time() + seconds))
                    if len(answer) > _MAX_ANSWER_BYTES:
                        raise HostError(
                            Reason.BAD_HOST, f"The pod's answer to {path} is over the size limit."
                        )
        except (httpx.HTTPError, TimeoutError) as error:
            raise NetworkError(f"the pod did not answer ({type(error).__name__})") from error
        # A response and its stream refer to each other, so only a full collection of garbage would free
        # them, and the piece that the request holds.
        got.stream = got.request.stream = httpx.ByteStream(b"")
        if got.status_code == 409:
            raise SupersededError("Another controller has taken this job.")
        if got.status_code == 410:
            raise PodRestartedError("The pod's container restarted.")
        if not got.is_success:
            problem = f"the pod answered {got.status_code}: {answer[:500].decode(errors='replace')}"
            if got.status_code == 507:
                raise HostError(Reason.BAD_HOST, f"The pod's disk failed: {problem}")
            raise NetworkError(problem)
        digest = got.headers.get(messages.DIGEST_HEADER)
        if digest is not None and digest != hashlib.sha256(answer).hexdigest():
            raise NetworkError("a piece from the pod was damaged on the way")
        return bytes(answer)
