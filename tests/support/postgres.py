"""A real PostgreSQL on loopback. `from support.postgres import postgres_url` gives a test a fresh database."""

import atexit
import contextlib
import functools
import os
import pwd
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psycopg
import pytest
from support.models import shared_cache

from podlease.programs import ensure_program

_QUICK = ("fsync=off", "full_page_writes=off", "shared_buffers=32MB", "unix_socket_directories=")
# Ends the server when this process's pipe closes, so that a test run that is killed leaves none behind.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill -QUIT $$) & exec "$@"'


@dataclass
class Postgres:
    port: int
    password: str

    def url(self, database):
        return f"postgresql+psycopg://podlease:{self.password}@127.0.0.1:{self.port}/{database}"

    def execute(self, statement):
        with psycopg.connect(self.url("postgres").replace("+psycopg", ""), autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self):
        """The PODLEASE_DATABASE_URL of an empty database."""
        name = f"test_{secrets.token_hex(6)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    @contextlib.contextmanager
    def outage(self, url):
        """One database drops its connections and takes no more, while the others carry on."""
        name = url.rpartition("/")[2]
        self.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        self.execute(
            f"SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE datname = '{name}'"
        )
        try:
            yield
        finally:
            self.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")


@contextlib.contextmanager
def running_postgres():
    with tempfile.TemporaryDirectory(prefix="postgres-") as name:
        scratch, password = Path(name), secrets.token_hex(12)
        user = _unprivileged(scratch)
        programs = _within_reach(ensure_program("postgres", shared_cache()).parent, scratch, user)
        options = {"cwd": scratch, "env": {"PATH": os.environ["PATH"]}, **user}
        (scratch / "password").write_text(password)
        (scratch / "password").chmod(0o644)
        initdb = [programs / "initdb", "-D", "data", "-U", "podlease", "--pwfile=password", "--auth=password"]
        subprocess.run([*initdb, "-E", "UTF8", "--no-sync"], check=True, stdout=subprocess.DEVNULL, **options)
        for _ in range(3):  # another process may take the port between our look and the server's bind
            with socket.create_server(("127.0.0.1", 0)) as probe:
                postgres = Postgres(probe.getsockname()[1], password)
            command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(postgres.port)]
            command += [word for setting in _QUICK for word in ("-c", setting)]
            with (
                (scratch / "log").open("w") as log,
                subprocess.Popen(
                    ["/bin/sh", "-c", _TETHER, "sh", *command],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    **options,
                ) as server,
            ):
                if _becomes_ready(postgres, server):
                    yield postgres
                    return
        raise RuntimeError(f"PostgreSQL did not start: {(scratch / 'log').read_text()}")


@functools.cache
def shared_postgres():
    """One server for this process, until it exits."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(running_postgres())


@pytest.fixture
def postgres_url():
    return shared_postgres().new_database()


def _unprivileged(scratch):
    """PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    os.chown(scratch, nobody.pw_uid, nobody.pw_gid)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _within_reach(programs, scratch, user):
    """A copy of a fetched PostgreSQL, where it lies in a home that the unprivileged user can't enter."""
    if not user or all(folder.stat().st_mode & 0o001 for folder in (programs, *programs.parents)):
        return programs
    return shutil.copytree(programs.parent, scratch / "programs", symlinks=True) / "bin"


def _becomes_ready(postgres, server):
    deadline = time.monotonic() + 90
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(psycopg.OperationalError):
            postgres.execute("SELECT 1")
            return True
        time.sleep(0.05)
    return False
