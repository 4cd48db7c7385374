"""Connects to hosts by running the user's own `ssh`, which brings their config, agent and jump hosts.

No setting and no part of a job is ever put into the command that the host's shell runs.
"""

import asyncio
import contextlib
import functools
import importlib.util
import io
import os
import signal
import socket
import subprocess
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import httpx

import podlease.shared
from podlease.errors import NetworkError
from podlease.leasing.provider import Channel
from podlease.parsing.ssh import SshHost
from podlease.providers.ssh.connection import UnusableHostError
from podlease.world import HTTP_LIMITS, World

# Of two values for an option, ssh takes the first, so those of PODLEASE_SSH_COMMAND win over these.
_OPTIONS = (
    "BatchMode=yes",  # A question that nobody can answer, such as about a new host key, is a failure.
    "ConnectTimeout=10",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=3",
    "ControlMaster=no",  # An open shared connection is used, but this one is not shared: it may be killed.
    "RequestTTY=no",
    "RemoteCommand=none",
    "ForwardAgent=no",
    "ForwardX11=no",
    "ExitOnForwardFailure=no",  # A forward in the user's config may be taken by their own login.
    "LogLevel=ERROR",
)
_MAX_LINE_BYTES = 2**22
# Removes a socket and its folder once its input closes, as it does even if the controller is killed.
_REMOVER = ("/bin/sh", "-c", 'read -r _; command -p rm -f "$0"; command -p rmdir "${0%/*}"')

_READY, _OLD_PYTHON = "podlease-ready", "podlease-old-python"
# These are run by the user's shell, whichever it is, so they have no backslash, `!` or line break.
_TUNNEL_COMMAND = f"sh -c 'echo {_READY}; exec cat >/dev/null'"
# The code is kept in a file without a name, so nothing of it is left however the connection ends.
_RECEIVER = (
    f'import os, sys, tempfile; print("{_READY}", flush=True); code = tempfile.TemporaryFile(); '
    "code.write(sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))); code.flush(); "
    'own = f"/proc/{os.getpid()}" if sys.platform == "linux" else "/dev"; '
    'sys.path.insert(0, f"{own}/fd/{code.fileno()}"); import host_program; host_program.serve()'
)
_SESSION_COMMAND = (
    'sh -c \'PATH="$PATH:$HOME/.local/bin"; for python in python3 python3.11 python3.12 python3.13 python3.14; '
    'do $python -c "import sys; sys.exit(sys.version_info < (3, 11))" 2>/dev/null </dev/null && '
    f"exec $python -P -c \"$0\"; done; echo {_OLD_PYTHON} $(python3 -V 2>/dev/null)' '{_RECEIVER}'"
)


class OpenSsh:
    """The `Connector` that runs `ssh` processes."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = [os.path.expanduser(word) for word in command]  # noqa: PTH111

    async def session(self, host: SshHost) -> "SshProcess":
        process = SshProcess(host)
        await process.start(self._words(host, "-o", "ClearAllForwardings=yes"), _SESSION_COMMAND)
        process.send(b"%d\n%s" % (len(_host_code()), _host_code()))
        return process

    async def tunnel(self, host: SshHost, port: int) -> "SshTunnel":
        tunnel = SshTunnel(host)
        forward = ("-o", "ClearAllForwardings=no", "-L", f"{tunnel.path}:127.0.0.1:{port:d}")
        await tunnel.start(self._words(host, *forward), _TUNNEL_COMMAND)
        return tunnel

    def _words(self, host: SshHost, *more: str) -> list[str]:
        options = [word for option in _OPTIONS for word in ("-o", option)]
        port = ["-p", str(host.port)] if host.port else []
        return [*self._command, *options, *more, *port, "--", host.destination]


class SshProcess:
    """One `ssh` process. Its command ends when its input closes, so it does not outlive the controller."""

    def __init__(self, host: SshHost) -> None:
        self._host = host
        self._cleanup = contextlib.AsyncExitStack()

    async def start(self, words: list[str], command: str) -> None:
        """Return once the host's command says that it runs."""
        try:
            await self._spawn([*words, command])
            # The user's shell may print before it.
            while not (line := (await self.receive()).decode(errors="replace").strip()).endswith(_READY):
                if _OLD_PYTHON in line:
                    found = line.partition(_OLD_PYTHON)[2].strip()[:40] or "no `python3`"
                    raise UnusableHostError(
                        f"Host {self._host.name} has {found}, and podlease needs Python 3.11 or later there. "
                        "Install one on its PATH or in ~/.local/bin, as `uv python install 3.12` does."
                    )
        except BaseException:
            await self.close()
            raise

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None and not self._reader.at_eof()

    def send(self, line: bytes) -> None:
        self._writer.write(line)

    async def receive(self) -> bytes:
        line = b""
        with contextlib.suppress(OSError, ValueError):
            line = await self._reader.readline()
        if line.endswith(b"\n"):
            return line
        said = ""
        with contextlib.suppress(OSError, ValueError):  # It may have been closed meanwhile.
            said = os.pread(self._errors.fileno(), 2**16, 0).decode(errors="replace")
        raise explained(self._host, said)

    async def close(self) -> None:
        await self._cleanup.aclose()

    async def _spawn(self, words: list[str]) -> None:
        try:
            ours, theirs = socket.socketpair()
            self._cleanup.callback(ours.close)
            with theirs:
                self._errors = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                # In a session of its own it has no terminal to ask on, and Ctrl-C leaves it for the release.
                self._process = subprocess.Popen(
                    words,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=self._errors,
                    env={**os.environ, "SSH_ASKPASS_REQUIRE": "never"},
                    start_new_session=True,
                )
        except OSError as error:
            raise UnusableHostError(
                f"Host {self._host.name} can't be reached, as `{words[0]}` does not run ({error.strerror}). "
                "Install OpenSSH's client, or set PODLEASE_SSH_COMMAND."
            ) from error
        self._cleanup.callback(self._kill)
        self._reader, self._writer = await asyncio.open_unix_connection(sock=ours, limit=_MAX_LINE_BYTES)
        self._cleanup.callback(self._writer.transport.abort)

    def _kill(self) -> None:
        if self._process.poll() is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)  # A jump host's `ssh` is in the group too.
            self._process.wait()


class SshTunnel(SshProcess):
    """An `ssh` process that forwards a Unix socket, which only this user can open, to a port of its host."""

    def __init__(self, host: SshHost) -> None:
        super().__init__(host)
        self._clients: dict[int, httpx.AsyncClient] = {}
        # TMPDIR may be longer than a socket's path can be.
        self.path = tempfile.mkdtemp(prefix="podlease-ssh-", dir="/tmp") + "/socket"
        quiet = subprocess.DEVNULL
        self._cleanup.enter_context(
            subprocess.Popen(
                [*_REMOVER, self.path],
                stdin=subprocess.PIPE,
                stdout=quiet,
                stderr=quiet,
                start_new_session=True,
            )
        )

    @property
    def channel(self) -> Channel:
        return Channel(self._client(-1), "http://pod", self._client)

    def _client(self, number: int) -> httpx.AsyncClient:
        if number not in self._clients:
            # It carries no TLS, so no certificates need be loaded.
            transport = httpx.AsyncHTTPTransport(uds=self.path, limits=HTTP_LIMITS, verify=False)
            # A caller may still hold the client, so it stays open, and fails as on any dropped connection.
            self._cleanup.push_async_callback(transport.aclose)
            self._clients[number] = World(transport=transport).http()
        return self._clients[number]


def explained(host: SshHost, said: str) -> NetworkError:
    """The error for an `ssh` that has ended. Its exit code is the same for every cause, so its words decide."""
    lines = [line.strip() for line in said.splitlines() if line.strip()]
    quoted = "".join(filter(str.isprintable, " ".join(lines[-2:])))[-300:].rstrip(".")
    by_hand = f"`ssh {f'-p {host.port} ' if host.port else ''}{host.destination}`"
    if "REMOTE HOST IDENTIFICATION HAS CHANGED" in said:
        return UnusableHostError(
            f"Host {host.name} shows another host key than the one in your known_hosts, so nothing was sent to it. "
            f"Find out why before you trust it: {by_hand} says more."
        )
    if "Host key verification failed" in said:
        return UnusableHostError(
            f"Host {host.name} has a host key that your `ssh` does not know, so nothing was sent to it. "
            f"Run {by_hand} once, check the fingerprint, and accept it."
        )
    if "Permission denied (" in said or "Too many authentication failures" in said:
        asks = "password" in quoted or "keyboard-interactive" in quoted
        what = "takes none of your keys" + (" and asks for a password, which podlease never types" * asks)
        return UnusableHostError(
            f"Host {host.name} {what} ({quoted}). Add your key to it with `ssh-copy-id`. "
            "If the key has a passphrase, load it with `ssh-add`."
        )
    return NetworkError(f"Host {host.name} can't be reached ({quoted or 'the connection was closed'}).")


@functools.cache
def _host_code() -> bytes:
    """A zip of `host_program` and all that it imports."""
    shared, nvml = Path(podlease.shared.__file__).parent, importlib.util.find_spec("pynvml")
    assert nvml is not None and nvml.origin is not None
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as code:
        code.writestr("host_program.py", Path(__file__).with_name("host_program.py").read_bytes())
        code.writestr("pynvml.py", Path(nvml.origin).read_bytes())
        code.writestr("podlease/__init__.py", "")
        for source in shared.glob("*.py"):
            code.writestr(f"podlease/shared/{source.name}", source.read_bytes())
    return buffer.getvalue()
