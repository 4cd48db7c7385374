"""The worker API. Every route but an endpoint's needs the pod's token, and every request may be repeated."""

import asyncio
import contextlib
import hashlib
import json
import os
import shutil
import socket
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from podlease.pod import boot
from podlease.pod.commands import Command
from podlease.pod.journal import Journal
from podlease.pod.lease_keeper import LeaseKeeper
from podlease.pod.streams.kinds import serve_stream
from podlease.pod.streams.table import StreamTable
from podlease.pod.work.workload import Workload
from podlease.pod.work.workspace import Workspace, write_whole
from podlease.shared import messages
from podlease.shared.input_folder import INPUT_FOLDER
from podlease.shared.messages import Health, HostReport, LeaseTerms, Order, Result
from podlease.shared.open_files import allow_open_files
from podlease.shared.protocol import PROTOCOL_VERSION, decode
from podlease.shared.redaction import Mask
from podlease.shared.shares import SHARE_FILE, Share

_DIGEST = "{digest:[0-9a-f]{64}}"
_LONGEST_WAIT = 30.0

Probe = Callable[[], dict[str, Any]]


class WorkerApi:
    """The agent's HTTP server, through which the controller gives the pod its work and follows it."""

    def __init__(self, folder: Path, tasks: asyncio.TaskGroup, probe: Probe) -> None:
        self._tasks, self._probe = tasks, probe
        self._space = Workspace(folder)
        self._lease = LeaseKeeper(folder)
        self._journal = Journal(folder / "events.jsonl", self._lease.now)
        self._disk_id = (folder / "disk").read_text()
        self._order_file = folder / "order.json"
        self._commands: dict[str, Command] = {}
        self._streams = StreamTable(
            tasks, lambda stream: serve_stream(stream, self._space, self._work), self._used
        )
        self._uploading = asyncio.Lock()
        self._work: Workload | None = None
        if self._order_file.exists():
            self._begin(self._order_file.read_text())

    def app(self) -> web.Application:
        app = web.Application(
            middlewares=[self._inference, self._guard], client_max_size=4 * messages.PIECE_BYTES
        )
        app.add_routes(
            [
                web.get("/health", self._health),
                web.put("/agent", self._health),
                web.put("/terms", self._terms),
                web.get("/host", self._host),
                web.put("/share", self._share),
                web.put("/order", self._order),
                web.get(f"/uploads/{_DIGEST}", self._uploaded),
                web.put(f"/uploads/{_DIGEST}", self._upload),
                web.get("/events", self._events),
                web.get("/snapshot", self._snapshot),
                web.get("/filler", self._filler),
                web.post("/blobs", self._blobs),
                web.put("/stop", self._stop),
                web.put("/commands/{id}", self._start_command),
                web.get("/commands/{id}", self._read_command),
                web.post("/streams/{name}/{action}", self._stream),
            ]
        )
        return app

    @web.middleware
    async def _inference(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Give an endpoint all that is under /v1. Its key is checked there, and opens nothing else."""
        if self._work and self._work.endpoint and request.path.startswith("/v1/"):
            return await self._work.endpoint.answer(request)
        return await handler(request)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Check a request's token, epoch and digest, and turn its errors into statuses."""
        try:
            if not boot.authorized(request.headers.get("Authorization")):
                raise web.HTTPUnauthorized(text="this pod's token is required")
            if (epoch := request.headers.get(messages.EPOCH_HEADER)) is not None:
                if int(epoch) < self._lease.state.epoch:
                    raise web.HTTPConflict(text="a later driver has taken the job")
                self._lease.state.epoch = int(epoch)
                self._lease.renew()
            digest = request.headers.get(messages.DIGEST_HEADER)
            if digest is not None and digest != hashlib.sha256(await request.read()).hexdigest():
                raise web.HTTPBadRequest(text="the body was damaged on the way")
            response = await handler(request)
        except web.HTTPException as refusal:
            response = web.Response(status=refusal.status, text=refusal.text)
        except (ValueError, KeyError, TypeError) as error:
            response = web.Response(status=400, text=f"malformed request ({type(error).__name__})")
        except OSError as error:
            response = web.Response(
                status=503 if isinstance(error, ConnectionError) else 507, text=str(error)
            )
        response.headers[messages.POD_HEADER] = os.environ["PODLEASE_LEASE_ID"]
        response.headers["Cache-Control"] = "no-store"
        return response

    @property
    def _ordered(self) -> Workload:
        """The workload, for a route that needs the pod to have its order."""
        if self._work is None:
            raise web.HTTPGone(text="this pod has no order")
        return self._work

    def _begin(self, order: str) -> None:
        self._work = Workload(decode(Order, json.loads(order)), self._space, self._journal, self._lease)
        self._tasks.create_task(self._work.run())

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response(asdict(Health("agent", self._disk_id, version=PROTOCOL_VERSION)))

    async def _terms(self, request: web.Request) -> web.Response:
        self._lease.agree(decode(LeaseTerms, await request.json()))
        return web.json_response(None)

    async def _host(self, request: web.Request) -> web.Response:
        properties, (status, error) = await asyncio.gather(
            asyncio.to_thread(self._probe), asyncio.to_thread(_ask_api)
        )
        free = shutil.disk_usage(self._space.folder).free
        return web.json_response(asdict(HostReport(properties, free, status, error)))

    async def _share(self, request: web.Request) -> web.Response:
        share, file = decode(Share, await request.json()), self._space.files / INPUT_FOLDER / SHARE_FILE
        if not file.exists() or json.loads(file.read_text())["version"] < share.version:
            file.parent.mkdir(exist_ok=True)
            write_whole(file, json.dumps(asdict(share)))
        return web.json_response(None)

    async def _order(self, request: web.Request) -> web.Response:
        order = await request.text()
        if self._work is None:
            decode(Order, json.loads(order))
            write_whole(self._order_file, order)
            self._begin(order)
        return web.json_response(self._ordered.missing())

    async def _uploaded(self, request: web.Request) -> web.Response:
        return web.json_response(_size(self._space.uploads / f"{request.match_info['digest']}.part"))

    async def _upload(self, request: web.Request) -> web.Response:
        digest, piece = request.match_info["digest"], await request.read()
        part = self._space.uploads / f"{digest}.part"
        async with self._uploading:
            if digest in self._ordered.missing():
                offset, last = int(request.query["offset"]), request.query["last"] == "1"
                if offset > _size(part):
                    raise web.HTTPGone(text="the earlier pieces are gone")
                await asyncio.to_thread(_write_piece, part, offset, piece, digest if last else None)
                self._ordered.uploaded.set()
        return web.json_response(None)

    async def _events(self, request: web.Request) -> web.Response:
        query, work, journal = request.query, self._ordered, self._journal
        after = max(0, int(query["after"]))
        work.snapshots.mark_safe("controller", int(query.get("safe", 0)))
        self._lease.bytes_per_second = max(0, int(query.get("speed", 0))) or self._lease.bytes_per_second
        await journal.wait(after, min(float(query.get("wait", 0)), _LONGEST_WAIT))
        if "log_after" in query:
            size, tail = min(int(query["bytes"]), messages.PIECE_BYTES), query.get("tail") == "1"
            chosen = journal.index.select(after, int(query["log_after"]), size, tail=tail)
            lines = b"".join(map(journal.line, chosen.numbers))
            head = {"more": chosen.more, "log_bytes_left": chosen.log_bytes_left}
        else:
            lines, last = journal.page(after)
            head = {"more": last < journal.last}
        facts = {"disk_id": self._disk_id, "now": self._lease.now(), "unsafe_bytes": work.unsafe_bytes}
        start = json.dumps(head | facts)[:-1].encode()
        body = start + b', "events": [' + lines.rstrip().replace(b"\n", b",") + b"]}"
        return web.Response(body=body, content_type="application/json")

    async def _snapshot(self, request: web.Request) -> web.Response:
        self._ordered.snapshots.mark_safe("controller", int(request.query.get("safe", 0)))
        snapshot = self._ordered.snapshots.pin("controller")
        files, missing = [vars(file) for file in snapshot.files], [vars(file) for file in snapshot.missing]
        return web.json_response({"number": snapshot.number, "files": files, "missing": missing})

    async def _filler(self, request: web.Request) -> web.Response:
        """Bytes that can't be compressed, by which the controller times the link."""
        return web.Response(body=os.urandom(min(int(request.query["bytes"]), messages.PIECE_BYTES)))

    async def _blobs(self, request: web.Request) -> web.Response:
        ranges, folder = await request.json(), self._ordered.snapshots.blobs
        if sum(abs(length) for _, _, length in ranges) > messages.PIECE_BYTES:
            raise web.HTTPBadRequest(text="more than one piece was asked for")

        def read() -> tuple[bytes, str]:
            pieces = []
            for digest, offset, length in ranges:
                with (folder / bytes.fromhex(digest).hex()).open("rb") as blob:
                    pieces.append(os.pread(blob.fileno(), length, offset))
            body = b"".join(pieces)
            return body, hashlib.sha256(body).hexdigest()

        try:
            body, digest = await asyncio.to_thread(read)
        except FileNotFoundError:
            raise web.HTTPGone(text="that snapshot is gone") from None
        return web.Response(body=body, headers={messages.DIGEST_HEADER: digest})

    async def _stop(self, request: web.Request) -> web.Response:
        self._ordered.end(decode(Result, await request.json()))
        return web.json_response(None)

    def _used(self) -> None:
        if self._work is not None:
            self._work.waiting.touch()

    async def _stream(self, request: web.Request) -> web.Response:
        name, action = request.match_info["name"], request.match_info["action"]
        reply = await self._streams.answer(name, action, await request.read())
        return web.Response(body=reply, headers={messages.DIGEST_HEADER: hashlib.sha256(reply).hexdigest()})

    async def _start_command(self, request: web.Request) -> web.Response:
        line, work = (await request.json())["command"], self._work
        if request.match_info["id"] not in self._commands:
            self._used()
            command = self._commands[request.match_info["id"]] = Command(work.mask if work else Mask(()))
            env = work.env() if work else self._space.job_env(None)
            self._tasks.create_task(command.run(line, env, self._space.files))
        return web.json_response(None)

    async def _read_command(self, request: web.Request) -> web.Response:
        command = self._commands.get(request.match_info["id"])
        if command is None:
            raise web.HTTPGone(text="no such command")
        wait = min(10, self._lease.state.lease_seconds / 4)
        return web.json_response(asdict(await command.read(int(request.query["offset"]), wait)))


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _write_piece(part: Path, offset: int, piece: bytes, digest: str | None) -> None:
    """Write one piece of an upload. The last comes with a `digest`, and completes the file."""
    part.touch()
    with part.open("r+b") as file:
        file.seek(offset)
        file.write(piece)
        if digest is None:
            return
        file.truncate()
        file.seek(0)
        if hashlib.file_digest(file, "sha256").hexdigest() != digest:
            part.unlink()
            raise OSError("an upload whose pieces were all sound does not match its digest")
    part.replace(part.with_suffix(""))


def _ask_api() -> tuple[int | None, str | None]:
    """The status with which the provider's API answers the pod's probe, or the error if it does not."""
    deletion = boot.self_deletion(os.environ)
    if deletion is None:
        return None, None
    for pause in (0.5, 2):
        with contextlib.suppress(OSError):
            return boot.call_api(deletion["probe"]), None
        time.sleep(pause)
    try:
        return boot.call_api(deletion["probe"]), None
    except OSError as error:
        return None, str(error)


async def serve(folder: Path, probe: Probe) -> None:
    """Serve the worker API for ever, on the socket that boot handed over."""
    allow_open_files(65536)  # The meter holds two sockets for each call.
    listener = socket.socket(fileno=int(os.environ["PODLEASE_POD_SOCKET"]))
    listener.set_inheritable(False)
    async with asyncio.TaskGroup() as tasks:
        runner = web.AppRunner(WorkerApi(folder, tasks, probe).app(), access_log=None)
        await runner.setup()
        await web.SockSite(runner, listener, ssl_context=boot.tls_context(folder)).start()
        await asyncio.Event().wait()
