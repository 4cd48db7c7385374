"""Pods that need no container: each is a tree of processes with a folder of its own.

The local provider keeps such pods on this machine, and the SSH provider on each of its hosts.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

# A pod inherits what it needs to find programs, models and the network, and none of its starter's keys.
_INHERITED = (
    *("PATH", "HOME", "USER", "LANG", "TZ", "TMPDIR", "PYTHONPATH", "LD_LIBRARY_PATH", "XDG_CACHE_HOME"),
    *("HF_HOME", "HF_ENDPOINT", "DO_NOT_TRACK", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
)
_INHERITED_PREFIXES = ("LC_", "SSL_CERT_", "HF_HUB_", "PIP_", "CUDA_", "NVIDIA_", "NCCL_", "VLLM_", "OMP_")
# Every process of a pod has its folder in this variable, unless it has cleared its environment.
_MARK = "PODLEASE_POD_DIR"
_LOG_LINES = 200


@dataclass(frozen=True)
class FolderPod:
    """A pod as its folder describes it. `url` is on the loopback address of the pod's machine."""

    id: str
    name: str
    lease: str
    gpu: str | None
    url: str
    running: bool = True


class PodFolders:
    """The pods under one folder. Their ids start with `prefix`."""

    def __init__(self, root: Path, prefix: str) -> None:
        self.root, self._prefix = root, prefix
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def start(
        self,
        name: str,
        lease: str,
        gpu: str | None,
        arguments: Sequence[str],
        env: Mapping[str, str],
        held: Sequence[int] = (),
    ) -> FolderPod:
        """Run Python with the arguments in a session of its own, so that it outlives this process.

        The descriptors in `held` stay open for as long as it lives. After an `OSError` nothing is left.
        """
        pod_id = self._prefix + lease[:12]
        folder = self.root / pod_id
        inherited = {
            variable: value
            for variable, value in os.environ.items()
            if (variable in _INHERITED or variable.startswith(_INHERITED_PREFIXES))
            and not variable.endswith("_KEY")
        }
        folder.mkdir(parents=True, mode=0o700)
        try:
            # Boot inherits the bound socket, so two pods can't race for one port.
            with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "boot.log").open("wb") as log:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                record = {"name": name, "lease": lease, "gpu": gpu, "url": url}
                (folder / "pod.json").write_text(json.dumps(record))
                self._children[pod_id] = subprocess.Popen(
                    [sys.executable, *arguments],
                    env={
                        **inherited,
                        **env,
                        _MARK: str(folder),
                        "PODLEASE_POD_SOCKET": str(listener.fileno()),
                    },
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[listener.fileno(), *held],
                    start_new_session=True,
                )
            (folder / "boot.pid").write_text(str(self._children[pod_id].pid))
        except OSError:
            self.remove(pod_id)
            raise
        return FolderPod(pod_id, name, lease, gpu, url)

    def pods(self) -> list[FolderPod]:
        """Every pod. Raises `OSError` if the folder is there and can't be read."""
        for child in self._children.values():
            child.poll()  # A boot that has ended itself would stay as a zombie.
        found = []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for folder in sorted(self.root.iterdir()):
                # A folder that is being made or removed has no whole record.
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
                    record = json.loads((folder / "pod.json").read_text())
                    name, lease, gpu, url = (record[key] for key in ("name", "lease", "gpu", "url"))
                    found.append(FolderPod(folder.name, name, lease, gpu, url, _boot_lives(folder)))
        return found

    def has(self, pod_id: str) -> bool:
        return pod_id.startswith(self._prefix) and "/" not in pod_id and (self.root / pod_id).is_dir()

    def kill(self, pod_id: str) -> bool:
        """Kill the pod's processes, known by their environment or their ancestry. False once there are none."""
        folder, children, doomed = self.root / pod_id, defaultdict(list), []
        for pid, parent in _living_processes():
            children[parent].append(pid)
            if _is_marked(pid, folder):
                doomed.append(pid)
        for pid in doomed:
            doomed += children.pop(pid, [])
        killed = False
        for pid in doomed:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                killed = True
        return killed

    def remove(self, pod_id: str) -> None:
        """Remove the folder of a pod whose processes have been killed."""
        if (child := self._children.pop(pod_id, None)) is not None:
            child.kill()
            child.wait()
        if self.has(pod_id):
            (self.root / pod_id / "pod.json").unlink(missing_ok=True)
            shutil.rmtree(self.root / pod_id, ignore_errors=True)

    def log(self, pod_id: str) -> list[str]:
        """The last lines that boot has printed."""
        with contextlib.suppress(OSError):
            if self.has(pod_id):
                lines = (self.root / pod_id / "boot.log").read_text(errors="replace").splitlines()
                return [line[:1000] for line in lines[-_LOG_LINES:]]
        return []

    def abandon(self) -> None:
        """Leave the pods that were started here to their leases, without a warning from `Popen`."""
        for child in self._children.values():
            if child.poll() is None:
                child.returncode = 0


def _boot_lives(folder: Path) -> bool:
    try:
        return _is_marked(int((folder / "boot.pid").read_text()), folder)
    except (OSError, ValueError):
        return False


# A host has no psutil, and is always Linux. Only a controller on another system needs that package.


def _is_marked(pid: int, folder: Path) -> bool:
    if sys.platform == "linux":
        try:
            return os.fsencode(f"{_MARK}={folder}") in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        except OSError:
            return False
    import psutil

    try:
        return psutil.Process(pid).environ().get(_MARK) == str(folder)
    except psutil.Error:
        return False


def _living_processes() -> Iterator[tuple[int, int]]:
    """The id of each process that is no zombie, and its parent's."""
    if sys.platform == "linux":
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, ValueError):
                state, parent = (entry / "stat").read_bytes().rpartition(b")")[2].split()[:2]
                if state != b"Z":
                    yield int(entry.name), int(parent)
        return
    import psutil

    for process in psutil.process_iter(["ppid", "status"]):
        if process.info["status"] != psutil.STATUS_ZOMBIE:
            yield process.pid, process.info["ppid"]
