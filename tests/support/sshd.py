"""Real SSH hosts on loopback. The fixture `ssh` starts them.

Each host is an sshd with its own config, keys, home and PATH. The client has its own config and known_hosts.
"""

import contextlib
import os
import pwd
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.cli import until
from support.compiler import build_library
from support.gpu_driver import build_driver
from support.models import shared_cache

from podlease.programs import fetch_program
from podlease.providers import SshProvider
from podlease.settings import Settings

USER = pwd.getpwuid(os.geteuid()).pw_name
# Ends the server when this process's pipe closes, so that a test run that is killed leaves none behind.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill $$ 2>/dev/null) & exec "$@"'
_SERVER = {
    "PidFile": "none",
    "StrictModes": "no",
    "PermitUserRC": "no",
    "PerSourcePenalties": "no",
    "PasswordAuthentication": "no",
    "KbdInteractiveAuthentication": "no",
    "KexAlgorithms": "curve25519-sha256",  # The default takes several times the CPU.
}
# What a host needs to reach the same package index and Hub as the tests do.
_PASSED_ON = (
    "HF_",
    "PIP_",
    "SSL_CERT_",
    "REQUESTS_CA_",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "DO_NOT_TRACK",
)


def program(name):
    return fetch_program("sshd", ["openssh >=9.8"], shared_cache()).with_name(name)


def _new_key(path):
    subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text()


class SshHost:
    """One sshd. `bin` is first on its PATH, and holds a `python3`."""

    def __init__(self, folder, authorized_key, options, env):
        self.folder, self.home, self.bin = folder, folder / "home", folder / "bin"
        for each in (self.home, self.bin, folder / "empty"):
            each.mkdir(parents=True, mode=0o755)
        self.public_key = _new_key(folder / "key")
        (folder / "authorized_keys").write_text(authorized_key)
        self.install("python3", f'exec {shlex.quote(sys.executable)} "$@"')
        env = {
            **{name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)},
            "HF_HOME": os.environ.get("HF_HOME", Path("~/.cache/huggingface").expanduser()),
            "HOME": self.home,
            "PATH": f"{self.bin}:/usr/bin:/bin",
            "LD_LIBRARY_PATH": folder,
            **env,
        }
        config = {
            **_SERVER,
            "HostKey": folder / "key",
            "AuthorizedKeysFile": folder / "authorized_keys",
            "SetEnv": " ".join(f'"{name}={value}"' for name, value in env.items()),
            **options,
        }
        (folder / "config").write_text("".join(f"{name} {value}\n" for name, value in config.items()))
        self._env = _root_env(folder) if os.geteuid() == 0 else {}
        self.port, self._server = None, None

    def install(self, name, script):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def install_gpus(self, count, **macros):
        build_driver(self.folder, COUNT=count, **macros)

    @contextlib.contextmanager
    def someone_uses(self, card):
        (self.folder / str(card)).touch()
        yield
        (self.folder / str(card)).unlink()

    def start(self):
        """Listen, on the same port as before if there was one."""
        port = self.port
        for _ in range(3):  # another process may take the port between our look and the server's bind
            with socket.create_server(("127.0.0.1", 0)) as probe:
                self.port = port or probe.getsockname()[1]
            log = self.folder / "log"
            log.write_text("")
            command = [program("sshd"), "-D", "-f", self.folder / "config", "-E", log]
            command += ["-o", f"ListenAddress=127.0.0.1:{self.port}"]
            self._server = server = subprocess.Popen(
                ["/bin/sh", "-c", _TETHER, "sh", *command], stdin=subprocess.PIPE, env=self._env
            )
            until(lambda: "Server listening" in log.read_text() or server.poll() is not None)  # noqa: B023
            if server.poll() is None:
                return
            self.stop()
        raise RuntimeError(f"sshd did not start: {log.read_text()}")

    @property
    def logins(self):
        return (self.folder / "log").read_text().count("Accepted publickey")

    def cut(self):
        """Drop every connection, and give the number of sshd's processes that served them."""
        killed = 0
        for process in psutil.Process(self._server.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.name().startswith("sshd"):
                    process.kill()
                    killed += 1
        return killed

    def stop(self):
        """Drop every connection, and take no more. Pods go on."""
        if (server := self._server) is not None:
            if server.poll() is None:
                psutil.Process(server.pid).suspend()
                self.cut()
            server.kill()
            server.communicate()
        self._server = None

    def pod_processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("PODLEASE_POD_DIR", "").startswith(f"{self.folder}/"):
                    found.append(process)
        return found

    def is_clean(self):
        """Whether no file or process of a pod is left."""
        return not list(self.home.glob("**/pods/*/*")) and not self.pod_processes()

    def close(self):
        self.stop()
        for process in self.pod_processes():
            with contextlib.suppress(psutil.Error):
                process.kill()


def _root_env(folder):
    library, source = folder / "as_root.so", Path(__file__).with_name("sshd_as_root.c")
    build_library(library, source, f'-DEMPTY="{folder}/empty"', "-ldl")
    return {"LD_PRELOAD": str(library)}


class Ssh:
    """A user's SSH setup, and the hosts that it has aliases for."""

    def __init__(self, folder):
        self.folder, self.hosts = folder, {}
        folder.mkdir()
        self._public_key = _new_key(folder / "id")
        self.known_hosts, self._config = folder / "known_hosts", folder / "config"
        self.known_hosts.touch()
        self._config.write_text(
            f"User {USER}\nIdentityFile {folder / 'id'}\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {self.known_hosts}\nGlobalKnownHostsFile /dev/null\nUpdateHostKeys no\n"
        )
        self.command = shlex.join([str(program("ssh")), "-F", str(self._config)])

    def add_host(self, alias="box", *, known=True, client="", env=None, **options):
        """Start a host. `options` go into its sshd's config, and `client` into the alias's block."""
        host = self.hosts[alias] = SshHost(self.folder / alias, self._public_key, options, env or {})
        host.start()
        with self._config.open("a") as config:
            config.write(f"Host {alias}\nHostName 127.0.0.1\nPort {host.port}\n{client}\n")
        if known:
            self.trust(host, host.public_key)
        return host

    def trust(self, host, public_key):
        with self.known_hosts.open("a") as known_hosts:
            known_hosts.write(f"[127.0.0.1]:{host.port} {public_key}")

    @property
    def env(self):
        return {"PODLEASE_SSH_HOSTS": ",".join(self.hosts), "PODLEASE_SSH_COMMAND": self.command}

    def settings(self, **more):
        return Settings(**{"ssh_hosts": ",".join(self.hosts), "ssh_command": self.command, **more})

    def provider(self, **more):
        return SshProvider(self.settings(**more))


@pytest.fixture
def ssh(tmp_path):
    if sys.platform != "linux":
        pytest.skip("an SSH host must run Linux")
    setup = Ssh(tmp_path / "ssh")
    yield setup
    for host in setup.hosts.values():
        host.close()
