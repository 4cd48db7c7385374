"""Runs each pod's real entrypoint as a tree of local processes. It is no sandbox."""

import asyncio
import contextlib
import os
import shlex
import shutil
import socket
import ssl
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import httpx

from podlease.concurrency import shielded, uninterrupted
from podlease.testing.machines.pods import Pod
from podlease.testing.machines.smi import smi_xml

# What a pod needs of this machine's environment to reach the Hub and a package index, and no more.
_KEPT_PREFIXES = ("PIP_", "UV_", "HF_", "SSL_CERT_", "LC_")
_KEPT_NAMES = {
    "HOME",
    "LANG",
    "TMPDIR",
    "XDG_CACHE_HOME",
    "DO_NOT_TRACK",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
}
_KEPT_NAMES |= {"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"}
_INIT = Path(__file__).with_name("container_init.py")


class ProcessRuntime:
    """A runtime whose containers are local processes.

    `python` is what `python3` means on the pods, and `path` goes in front of their PATH.
    """

    def __init__(
        self,
        folder: Path,
        *,
        python: str | Path = sys.executable,
        path: Sequence[str | Path] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._folder = folder.absolute()
        self._python = Path(python).absolute()
        self._path = [str(Path(entry).absolute()) for entry in path]
        self._env = dict(env or {})
        self._ports: dict[str, int] = {}
        self._reservations: dict[str, socket.socket] = {}
        self._http = httpx.AsyncHTTPTransport(
            verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),  # plain HTTP only, so spare loading certificates
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def disk(self, pod: Pod) -> Path:
        return self._folder / pod.id / "disk"

    async def run(self, pod: Pod, env: dict[str, str], *, fresh_disk: bool) -> int:
        if not pod.command:
            pod.write_log(time.time(), "system", "the emulator has no images: give entrypoint or cmd")
            return 127
        if fresh_disk:
            shutil.rmtree(self.disk(pod), ignore_errors=True)
        self.disk(pod).mkdir(parents=True, exist_ok=True)
        stop = asyncio.Event()
        container = asyncio.ensure_future(self._container(pod, self._environment(pod, env), stop))
        try:
            return await shielded(container)
        finally:
            stop.set()
            await uninterrupted(asyncio.wait([container]))

    async def _container(self, pod: Pod, env: dict[str, str], stop: asyncio.Event) -> int:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", str(_INIT), *pod.command),
            env=env,
            cwd=self.disk(pod),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )
        assert process.stdin
        assert process.stdout
        stdin = process.stdin
        closer = asyncio.ensure_future(stop.wait())
        closer.add_done_callback(lambda _: stdin.close())
        try:
            while True:
                with contextlib.suppress(ValueError):  # a line too long to keep
                    if not (line := await process.stdout.readline()):
                        return await process.wait()
                    pod.write_log(time.time(), "container", line.decode(errors="replace").rstrip("\n"))
        finally:
            closer.cancel()

    async def listening(self, pod: Pod) -> bool:
        try:
            _, writer = await asyncio.open_connection("127.0.0.1", self.port(pod))
        except OSError:
            return False
        writer.close()
        return True

    async def request(self, pod: Pod, request: httpx.Request) -> httpx.Response:
        request.url = request.url.copy_with(host="127.0.0.1", port=self.port(pod))
        return await self._http.handle_async_request(request)

    async def discard(self, pod: Pod) -> None:
        shutil.rmtree(self._folder / pod.id, ignore_errors=True)

    async def aclose(self) -> None:
        await self._http.aclose()
        for reservation in self._reservations.values():
            reservation.close()

    def port(self, pod: Pod) -> int:
        """The loopback port on which the pod listens."""
        if pod.id not in self._ports:
            reservation = self._reservations[pod.id] = socket.socket()
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            self._ports[pod.id] = reservation.getsockname()[1]
            # Linux lets the pod listen beside a socket that is only bound, and gives the port to nobody else.
            if sys.platform != "linux":
                reservation.close()
        return self._ports[pod.id]

    def _environment(self, pod: Pod, env: dict[str, str]) -> dict[str, str]:
        programs = self._folder / pod.id / "bin"
        programs.mkdir(exist_ok=True)
        xml = smi_xml(pod)
        # A link to the interpreter would lose its virtual environment.
        python = f'exec {shlex.quote(str(self._python))} "$@"'
        smi = f"printf %s {shlex.quote(xml)}" if xml else "echo 'No devices were found'; exit 6"
        for name, script in {"python3": python, "python": python, "nvidia-smi": smi}.items():
            (programs / name).write_text(f"#!/bin/sh\n{script}\n")
            (programs / name).chmod(0o755)
        kept = {
            name: value
            for name, value in os.environ.items()
            if (name.startswith(_KEPT_PREFIXES) or name.upper() in _KEPT_NAMES) and "TOKEN" not in name
        }
        return {
            **kept,
            "PATH": os.pathsep.join([*self._path, str(programs), os.environ.get("PATH", os.defpath)]),
            "HF_TOKEN_PATH": str(self.disk(pod) / "no-token"),  # a real pod is not logged in to the Hub
            **self._env,
            **env,
            "PODLEASE_POD_HOST": "127.0.0.1",
            "PODLEASE_POD_PORT": str(self.port(pod)),
            "PODLEASE_POD_DIR": str(self.disk(pod)),
        }
