"""A real MinIO on loopback, and a proxy in front of it that fails on demand."""

import contextlib
import os
import secrets
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import httpx
from support.models import shared_cache

from podlease.programs import ensure_program
from podlease.settings import Settings


@dataclass
class Minio:
    port: int
    access_key: str
    secret_key: str

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    @cached_property
    def client(self):
        """boto3's client, to see the bucket by other means than podlease's."""
        import boto3

        return boto3.session.Session().client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
            region_name="us-east-1",
        )

    def new_bucket(self):
        """The MINIO_* variables of a fresh, empty bucket."""
        name = f"test-{secrets.token_hex(6)}"
        self.client.create_bucket(Bucket=name)
        return {
            "MINIO_ENDPOINT": self.endpoint,
            "MINIO_ACCESS_KEY": self.access_key,
            "MINIO_SECRET_KEY": self.secret_key,
            "MINIO_BUCKET": name,
        }

    def s5cmd(self, *arguments):
        """The command and environment that run the real s5cmd against this server."""
        command = [ensure_program("s5cmd", shared_cache()), "--endpoint-url", self.endpoint, *arguments]
        keys = {"AWS_ACCESS_KEY_ID": self.access_key, "AWS_SECRET_ACCESS_KEY": self.secret_key}
        return {
            "args": command,
            "env": {**keys, "AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"},
        }


def settings_for(env):
    """Settings from `new_bucket`'s variables."""
    return Settings(**{name.lower(): value for name, value in env.items()})


@contextlib.contextmanager
def running_minio(**variables):
    """A server with no buckets, on a free port. `variables` are added to its environment."""
    program = ensure_program("minio", shared_cache())
    with tempfile.TemporaryDirectory(prefix="minio-") as scratch:
        log = Path(scratch, "log")
        for _ in range(3):  # another process may take the port between our look and MinIO's bind
            with socket.create_server(("127.0.0.1", 0)) as probe:
                minio = Minio(probe.getsockname()[1], "test-access", secrets.token_hex(16))
            env = {
                "PATH": os.environ["PATH"],
                "HOME": scratch,
                "MINIO_ROOT_USER": minio.access_key,
                "MINIO_ROOT_PASSWORD": minio.secret_key,
                "MINIO_UPDATE": "off",
                "MINIO_BROWSER": "off",
                "MINIO_CALLHOME_ENABLE": "off",
                **variables,
            }
            command = [
                program,
                "server",
                f"{scratch}/data",
                "--quiet",
                "--address",
                f"127.0.0.1:{minio.port}",
            ]
            with (
                log.open("w") as output,
                subprocess.Popen(command, env=env, stdout=output, stderr=output) as server,
            ):
                try:
                    if _becomes_ready(minio, server):
                        yield minio
                        return
                finally:
                    server.kill()
                    if "client" in vars(minio):
                        minio.client.close()
        raise RuntimeError(f"MinIO did not start: {log.read_text()}")


def _becomes_ready(minio, server):
    deadline = time.monotonic() + 90
    with httpx.Client(trust_env=False, verify=False) as http:
        while server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if http.get(f"{minio.endpoint}/minio/health/cluster").status_code == 200:
                    return True
            time.sleep(0.05)
    return False


class FaultProxy(socketserver.ThreadingTCPServer):
    """Passes TCP through to a loopback port. Use it as a context manager, with `endpoint` as MINIO_ENDPOINT.

    down: close every connection, open ones too, at its next byte.
    drop_after: close a connection once it has carried this many bytes of answers.
    stall_after: pass no more answers once `answered` has reached this.
    refuse_posts: answer form uploads as a service without them does.
    """

    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target = port
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.down = self.refuse_posts = False
        self.drop_after = self.stall_after = None
        self.connections = self.dropped = self.answered = 0
        self.lock = threading.Lock()
        self.open = set()
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.closing.set()
        with self.lock:
            _hang_up(*self.open)
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        with proxy.lock:
            proxy.connections += 1
            proxy.open.add(client)
        if proxy.down or proxy.closing.is_set():
            return
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", proxy.target)) as upstream:
            requests = threading.Thread(target=self._requests, args=(upstream,))
            requests.start()
            try:
                self._answers(upstream)
            finally:
                _hang_up(client, upstream)
                requests.join()

    def finish(self):
        with self.server.lock:
            self.server.open.discard(self.request)

    def _requests(self, upstream):
        refused = False
        with contextlib.suppress(OSError):
            while (data := self.request.recv(2**18)) and not self.server.down:
                if self.server.refuse_posts and data.startswith(b"POST ") and b"form-data" in data:
                    refused = True
                    self.request.sendall(b"HTTP/1.1 501 Not Implemented\r\n")
                    self.request.sendall(b"Content-Length: 0\r\nConnection: close\r\n\r\n")
                if not refused:
                    upstream.sendall(data)
        _hang_up(upstream)

    def _answers(self, upstream):
        proxy, carried = self.server, 0
        while (data := upstream.recv(2**18)) and not proxy.down:
            while proxy.stall_after is not None and proxy.answered >= proxy.stall_after:
                if proxy.closing.wait(0.02):
                    return
            limit = proxy.drop_after
            dropping = limit is not None and carried + len(data) > limit
            data = data[: max(0, limit - carried)] if dropping else data
            carried += len(data)
            with proxy.lock:
                proxy.answered += len(data)
                proxy.dropped += dropping
            self.request.sendall(data)
            if dropping:
                return


def _hang_up(*connections):
    for connection in connections:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
