"""A pod's first process. It arms the deadline and the lease, takes the agent's code, and ends the pod.

This one file travels in the create request, so it uses the standard library alone. It never exits on a
rented pod: the container would only restart, and billing would go on. For the same reason it must run on a
Python that is too old for the agent, back to 3.8.
"""

from __future__ import annotations

import base64
import contextlib
import hashlib
import hmac
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NoReturn

# The `shared` package, which boot cannot import, has these two as well.
PROTOCOL_VERSION = 2
LINGER_SECONDS = 30.0

# The controller writes the pinned packages in here, which spares one of the pod's few variables.
AGENT_PACKAGES = ""
# The agent ends an idle wait in good order. If it has not done so this much later, boot ends the pod.
IDLE_GRACE_SECONDS = 20.0
MAX_AGENT_STARTS = 6
MAX_BUNDLE_BYTES = 32 * 2**20
_REFUSALS = (401, 403, 405)


@dataclass
class LeaseState:
    """All that decides when the pod ends. Times are on the pod's clock.

    The agent writes it and boot reads it. The boot of 0.1.0 can't read a field that it doesn't know, so a
    later field must be None on its pods, which leaves it out of the file.
    """

    deadline: float
    lease_seconds: float
    alive_at: float  # This is the time of the last heartbeat or progress.
    hold_seconds: float = 0.0
    limit: str = "timeout"
    run_ends: float | None = None
    grace_seconds: float = 0.0
    done_at: float | None = None
    saved_at: float | None = None  # This is when the manifest reached a bucket.
    epoch: int = 0
    idle_ends: float | None = None  # While the pod waits for a person, only their use moves this.


def ends_at(state: LeaseState) -> tuple[float, str]:
    """When the pod ends itself if nothing more happens, and why. This is the lease rule."""
    ends = [(state.deadline, "deadline")]
    if state.run_ends is not None:
        ends.append((max(state.run_ends, state.alive_at) + state.grace_seconds, "deadline"))
    if state.idle_ends is not None:
        ends.append((state.idle_ends + IDLE_GRACE_SECONDS, "idle"))
    if state.saved_at is not None:
        ends.append((state.saved_at + LINGER_SECONDS, "done"))
    elif state.done_at is not None:
        ends.append((max(state.done_at, state.alive_at) + state.hold_seconds, "hold"))
    else:
        ends.append((state.alive_at + state.lease_seconds, "lease"))
    return min(ends)


def stop_margin(seconds: float, unsafe_bytes: int, bytes_per_second: float | None = None) -> float:
    """How long before a deadline, `seconds` after the work began, to stop and copy what is not yet safe."""
    speed = 0.8 * bytes_per_second if bytes_per_second else 10e6  # A link's speed varies.
    return min(min(20, seconds / 3) + unsafe_bytes / speed, seconds / 2)


def save(state: LeaseState, folder: Path) -> None:
    known = {name: value for name, value in asdict(state).items() if value is not None}
    # The file is written in place at a fixed size, which still works on a full disk.
    descriptor = os.open(folder / "standing.json", os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.pwrite(descriptor, json.dumps(known).encode().ljust(512), 0)
    finally:
        os.close(descriptor)


def load(folder: Path) -> LeaseState | None:
    """The saved lease state without any unknown fields, or None if it can't be read."""
    try:
        saved = json.loads((folder / "standing.json").read_bytes())
        return LeaseState(
            **{each.name: saved[each.name] for each in fields(LeaseState) if each.name in saved}
        )
    except (OSError, ValueError, TypeError):
        return None


def authorized(header: str | None) -> bool:
    """Whether an Authorization header holds this pod's token."""
    token = (header or "").replace("Bearer ", "", 1).encode(errors="replace")
    return hmac.compare_digest(hashlib.sha256(token).hexdigest(), os.environ["PODLEASE_POD_TOKEN_SHA256"])


def tls_context(folder: Path) -> Any:
    """The server's TLS settings, or None on a pod whose provider encrypts the way to it."""
    if "PODLEASE_POD_TLS" not in os.environ:
        return None
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "tls.pem")
    return context


def save_tls_identity(identity: str, folder: Path) -> None:
    """Keep a key and its certificate, which are given in base64, for the connections that follow."""
    (folder / "tls.part").touch(0o600)
    (folder / "tls.part").write_bytes(base64.b64decode(identity))
    (folder / "tls.part").replace(folder / "tls.pem")


def self_deletion(env: Mapping[str, str]) -> Any:
    """The provider's `SelfDeletion` as JSON data, or None if the pod is to end its own processes."""
    if env.get("PODLEASE_POD_LOCAL"):  # A provider that was written for podlease 0.1.0 says it this way.
        return None
    return json.loads(env.get("PODLEASE_POD_SELF_DELETION", "null"))


def deletion_steps(deletion: Any) -> Generator[Any, Any, NoReturn]:
    """The steps by which a pod deletes itself, for ever, since success is the end of the process.

    A step is either seconds to wait, or a request, whose status must be sent back (0 for no answer).
    """
    failures = 0
    while True:
        statuses = []
        for request in deletion["delete"]:
            statuses.append((yield request))
            if statuses[-1] // 100 == 2:
                break
        else:
            failures += 1
        # An API that has been retired answers 404 or 410, but the first answers 404 for a new pod too.
        refused = statuses[0] in _REFUSALS and all(each in (*_REFUSALS, 404, 410) for each in statuses)
        if deletion["stop"] and (refused or failures > 3):
            yield deletion["stop"]
        yield min(2**failures, 15) if failures else 15


def http_request(env: Mapping[str, str], request: Any) -> tuple[str, str, dict[str, str], bytes | None]:
    """The method, URL, headers and body of one of the provider's requests, with this pod's id and key."""
    deletion = self_deletion(env)
    pod_id = env.get(deletion["id_variable"], "")
    headers = {
        "Authorization": f"Bearer {env.get(deletion['key_variable'], '')}",
        "User-Agent": "podlease-pod",
        "Content-Type": "application/json",
    }
    body = request["body"].replace("{id}", pod_id).encode() if request["body"] else None
    api = env.get(deletion["api_variable"] or "", deletion["api_url"]).rstrip("/")
    return request["method"], request["url"].replace("{api}", api).replace("{id}", pod_id), headers, body


def effective_status(deletion: Any, status: int, body: bytes) -> int:
    """The status of the provider's answer, or 403 if it is a success whose body says that it failed."""
    with contextlib.suppress(ValueError, AttributeError, TypeError):
        answer = json.loads(body)
        # GraphQL reports a refusal under `errors`.
        if status // 100 == 2 and (
            answer.get("errors") or answer.get(deletion.get("success_field")) is False
        ):
            return 403
    return status


def call_api(request: Any) -> int:
    """Send one of the provider's requests. Returns the effective status, or raises OSError."""
    import http.client
    import ssl
    import urllib.error
    import urllib.request

    method, url, headers, body = http_request(os.environ, request)
    context = None
    if url.startswith("https:"):
        context = ssl.create_default_context()
        # Bare images lack CA certificates, but pip carries its own.
        for folder in (*sys.path, os.environ.get("PODLEASE_POD_DIR", "/podlease") + "/packages"):
            for bundle in ("certifi", "pip/_vendor/certifi"):
                with contextlib.suppress(OSError):
                    context.load_verify_locations(f"{folder}/{bundle}/cacert.pem")
    try:
        prepared = urllib.request.Request(url, body, headers, method=method)
        with urllib.request.urlopen(prepared, timeout=10, context=context) as answer:
            return effective_status(self_deletion(os.environ), answer.status, answer.read(2**20))
    except urllib.error.HTTPError as error:
        return error.code
    except http.client.HTTPException as error:
        raise OSError(repr(error)) from error


def descendants(root: int) -> list[int]:
    """The ids of the living processes below `root`."""
    children: dict[int, list[int]] = {}
    if Path("/proc/self/stat").exists():
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, IndexError, ValueError):
                state, parent = (entry / "stat").read_bytes().rpartition(b")")[2].split()[:2]
                if state != b"Z":
                    children.setdefault(int(parent), []).append(int(entry.name))
    else:
        with subprocess.Popen(["ps", "-Ao", "pid=,ppid=,stat="], stdout=subprocess.PIPE) as listing:
            for pid, parent, state in (line.split() for line in listing.communicate()[0].splitlines()):
                if int(pid) != listing.pid and not state.startswith(b"Z"):
                    children.setdefault(int(parent), []).append(int(pid))
    found = list(children.get(root, []))
    for each in found:
        found.extend(children.get(each, []))
    return found


def kill_descendants() -> None:
    for _ in range(50):
        pids = descendants(os.getpid())
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        if not pids:
            return
        time.sleep(0.02)


class Boot:
    """The pod's supervisor. It runs the agent, answers in its place meanwhile, and enforces the lease."""

    def __init__(self) -> None:
        self.folder = Path(os.environ.setdefault("PODLEASE_POD_DIR", "/podlease")).absolute()
        # The pod's clock is monotonic while boot lives, and follows the wall clock across restarts.
        self.offset = time.time() - time.monotonic()
        self.state = load(self.folder) or LeaseState(
            float(os.environ["PODLEASE_DEADLINE"]),
            float(os.environ["PODLEASE_POD_LEASE_SECONDS"]),
            self.now(),
        )
        self.deletion = self_deletion(os.environ)
        self.stage, self.disk_id = "boot", ""
        self.error: str | None = None
        self.image_at_fault = False
        self.spawning = threading.Lock()

    def now(self) -> float:
        return time.monotonic() + self.offset

    def renew(self) -> None:
        self.state.alive_at = self.now()
        with contextlib.suppress(OSError):
            save(self.state, self.folder)

    def guard(self) -> NoReturn:
        """Watch the lease state, and end the pod when its time has come."""
        while True:
            self.state = load(self.folder) or self.state
            at, why = ends_at(self.state)
            if self.now() >= at:
                self.end(why)
            time.sleep(max(0.01, min(0.5, at - self.now())))

    def end(self, why: str) -> NoReturn:
        """Delete the pod through its provider, or else end its processes and remove its folder."""
        with contextlib.suppress(OSError):
            print(f"podlease: ending this pod ({why})", flush=True)
        if self.stage == "boot":  # A deletion may take a while, and no work must begin meanwhile.
            self.error = self.error or f"it is deleting itself ({why}). Its clock may be ahead"
        if self.deletion is None:
            self.spawning.acquire()
            kill_descendants()
            shutil.rmtree(self.folder, ignore_errors=True)
            os._exit(0)
        steps, status = deletion_steps(self.deletion), None
        while True:
            step, status = steps.send(status), 0
            if isinstance(step, dict):
                with contextlib.suppress(Exception):
                    status = call_api(step)
            else:
                time.sleep(step)

    def answer(self, connection: socket.socket) -> None:
        """Answer one HTTP request."""
        with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
            stack.enter_context(connection).settimeout(20)
            if tls := tls_context(self.folder):
                connection = stack.enter_context(tls.wrap_socket(connection, server_side=True))
            stream = stack.enter_context(connection.makefile("rb"))
            method, path, _ = stream.readline(4096).decode().split()
            headers: dict[str, str] = {}
            while (line := stream.readline(16384).decode("latin-1").strip()) and len(headers) < 200:
                name, _, value = line.partition(":")
                headers[name.lower()] = value.strip()
            status, body = self.route(f"{method} {path}", headers, stream)
            content = json.dumps(body).encode()
            connection.sendall(
                f"HTTP/1.1 {status} Boot\r\nX-Podlease-Pod: {os.environ['PODLEASE_LEASE_ID']}\r\n"
                f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n"
                "Connection: close\r\n\r\n".encode()
                + content
            )

    def route(self, request: str, headers: dict[str, str], stream: Any) -> tuple[int, object]:
        body = b""
        if "chunked" in headers.get("transfer-encoding", ""):
            while size := int(stream.readline(64).split(b";")[0], 16):
                if len(body) + size > MAX_BUNDLE_BYTES:
                    return 413, "too large"
                body += stream.read(size + 2)[:-2]
            stream.readline(64)
        else:
            body = stream.read(max(0, min(int(headers.get("content-length", 0)), MAX_BUNDLE_BYTES)))
        if not authorized(headers.get("authorization")):
            return 401, "this pod's token is required"
        if "x-podlease-epoch" in headers:
            self.renew()
        if request == "GET /health":
            health = {"stage": self.stage, "disk_id": self.disk_id, "error": self.error}
            return 200, {**health, "version": PROTOCOL_VERSION, "image_at_fault": self.image_at_fault}
        if request != "PUT /agent":
            return 410, "no agent is running"
        if hashlib.sha256(body).hexdigest() != headers.get("x-podlease-sha256"):
            return 400, "the bundle was damaged on the way"
        with self.spawning:
            if self.stage == "boot":
                if "x-podlease-tls" in headers:
                    save_tls_identity(headers["x-podlease-tls"], self.folder)
                (self.folder / "agent.part").write_bytes(body)
                (self.folder / "agent.part").replace(self.folder / "agent.zip")
                self.stage = "installing"
        return 200, None

    def serve(self, listener: socket.socket, until: Any) -> None:
        """Answer requests until `until()` is true."""
        while not until():
            if select.select([listener], [], [], 0.005 if self.error is None else 1)[0]:
                with contextlib.suppress(OSError):
                    threading.Thread(target=self.answer, args=(listener.accept()[0],), daemon=True).start()

    def install(self) -> None:
        """Install the agent's packages in a folder of their own, so the image's stay as they are."""
        import importlib.metadata

        try:
            pins = AGENT_PACKAGES.split()
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                if all(importlib.metadata.version(pin.split("==")[0]) == pin.split("==")[1] for pin in pins):
                    return
            if not (self.folder / "packages").exists():
                self.pip(pins)
        except Exception as error:
            self.error = f"installing the agent failed: {error}"

    def pip(self, pins: list[str]) -> None:
        """Install the packages with the first installer that works."""
        target, scratch = self.folder / "packages.part", self.folder / "tmp"
        shutil.rmtree(target, ignore_errors=True)
        scratch.mkdir(exist_ok=True)
        installers = [[sys.executable, "-m", "pip", "install", "--no-cache-dir", "--no-compile"]]
        if uv := shutil.which("uv"):
            installers.insert(0, [uv, "pip", "install", "--no-cache", "--python", sys.executable])
        with contextlib.suppress(ImportError):  # Where there is no pip, Python may carry its wheel.
            import ensurepip

            for wheel in Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl"):
                installers.append(
                    [sys.executable, f"{wheel}/pip", "install", "--no-cache-dir", "--no-compile"]
                )
        output = []
        for installer in installers:
            with subprocess.Popen(
                [*installer, "--target", str(target), *pins],
                env={**os.environ, "TMPDIR": str(scratch)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            ) as process:
                for line in process.stdout or ():
                    output.append(line.decode(errors="replace"))
                    self.renew()
            if process.returncode == 0:
                target.replace(self.folder / "packages")
                return
        raise OSError("".join(output[-12:]))

    def compile_agent(self) -> None:
        """Compile the agent's code on another core, while the agent is busy loading its packages."""
        import compileall

        for package in ("shared", "pod"):
            compileall.compile_dir(str(self.folder / "code" / "podlease" / package), quiet=2)

    def supervise(self, listener: socket.socket) -> None:
        """Wait for the agent's code, run it, and start it again when it exits."""
        self.folder.mkdir(parents=True, exist_ok=True)
        save(self.state, self.folder)
        if "PODLEASE_POD_TLS" in os.environ and not (self.folder / "tls.pem").exists():
            save_tls_identity(os.environ["PODLEASE_POD_TLS"], self.folder)
        if not (self.folder / "disk").exists():
            (self.folder / "disk").write_text(os.urandom(8).hex())
        self.disk_id = (self.folder / "disk").read_text()
        if sys.version_info < (3, 11):  # noqa: UP036
            self.image_at_fault = True
            raise OSError(f"the image has Python {sys.version.split()[0]}, and podlease needs 3.11 or later")
        # Installing starts at once, since a proxy takes some seconds to let the agent's code through.
        installing = threading.Thread(target=self.install, daemon=True)
        installing.start()
        self.serve(listener, (self.folder / "agent.zip").exists)
        self.stage = "installing"
        shutil.unpack_archive(self.folder / "agent.zip", self.folder / "code")
        threading.Thread(target=self.compile_agent, daemon=True).start()
        self.serve(listener, lambda: not installing.is_alive())
        if self.error is not None:
            return
        own_path = os.environ.get("PYTHONPATH", "")
        env = {
            **os.environ,
            "PYTHONPATH": f"{self.folder / 'code'}:{self.folder / 'packages'}:{own_path}".rstrip(":"),
            "PODLEASE_POD_DIR": str(self.folder),
            "PODLEASE_POD_IMAGE_PATH": own_path,
            "PODLEASE_POD_CLOCK": repr(self.offset),
            "PODLEASE_POD_SOCKET": str(listener.fileno()),
        }
        for _ in range(MAX_AGENT_STARTS):
            with self.spawning:
                agent = subprocess.Popen(
                    [sys.executable, "-P", "-m", "podlease.pod"], env=env, pass_fds=[listener.fileno()]
                )
            while (ended := os.wait())[0] != agent.pid:  # Boot also reaps orphaned processes.
                pass
            agent.returncode = os.waitstatus_to_exitcode(ended[1])
            kill_descendants()
        raise OSError(f"the agent exited {MAX_AGENT_STARTS} times, last with code {agent.returncode}")


def main() -> NoReturn:
    boot = Boot()
    threading.Thread(target=boot.guard, daemon=True).start()
    with contextlib.suppress(Exception):
        import ctypes

        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER keeps daemons in our tree.
    # A rented container that is told to stop may be started again, so its folder stays.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if boot.deletion else boot.end("stopped"))
    while True:
        try:
            if "PODLEASE_POD_SOCKET" in os.environ:
                listener = socket.socket(fileno=int(os.environ.pop("PODLEASE_POD_SOCKET")))
            else:
                host, port = os.environ.get("PODLEASE_POD_HOST"), os.environ.get("PODLEASE_POD_PORT")
                listener = socket.create_server((host or "0.0.0.0", int(port or 5000)))
            listener.setblocking(False)
            try:
                boot.supervise(listener)
            except Exception as error:
                boot.error = str(error)
            boot.stage = "boot"
            boot.serve(listener, lambda: False)
        except Exception as error:
            print(f"podlease: {error!r}", flush=True)
            time.sleep(1)


if __name__ == "__main__":
    main()
