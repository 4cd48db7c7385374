"""The program that runs on a host for as long as a controller is connected, and answers its requests.

A request and its answer are one line of JSON each. It is sent over the connection with `podlease.shared`,
so the host needs nothing but Python. The pods that it starts do not depend on it.
"""

import contextlib
import functools
import importlib.util
import json
import os
import re
import shutil
import socket
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from podlease.shared import probe
from podlease.shared.pod_folders import PodFolders

POD_PREFIX = "pod-"
_KILL_SECONDS = 20


class RefusedError(Exception):
    """The host has not done what was asked."""


class Host:
    """This machine, as a place for pods. Each public method is one kind of request."""

    def __init__(self, folder: str) -> None:
        # Machines that share a home folder must not take each other's pods for their own.
        root = Path(folder).expanduser().resolve() / "pods" / socket.gethostname()
        self._folders = PodFolders(root, POD_PREFIX)
        self._cuda = functools.cache(probe.cuda_properties)

    def inspect(self) -> dict[str, Any]:
        cards = [
            {"properties": card.properties | self._cuda(), "free": not (card.in_use or _is_claimed(card))}
            for card in _allowed_cards()
        ]
        return {
            "python": sys.version.split()[0],
            "vllm": shutil.which("vllm"),
            "cards": cards,
            "problem": self._problem(),
            "kills_at_logout": _kills_at_logout(),
        }

    def listen(self) -> int:
        """A loopback port that answers one HTTP request, by which a controller tries a tunnel."""
        listener = socket.create_server(("127.0.0.1", 0))
        listener.settimeout(120)

        def answer() -> None:
            with contextlib.suppress(OSError), listener, listener.accept()[0] as connection:
                connection.recv(2**16)
                connection.sendall(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")

        port: int = listener.getsockname()[1]
        threading.Thread(target=answer, daemon=True).start()
        return port

    def create(
        self, name: str, lease: str, kind: str, count: int, arguments: list[str], env: dict[str, str]
    ) -> dict[str, Any]:
        """Start a pod on `count` free cards of one kind. Its boot holds their claims until it ends."""
        claims: dict[int, socket.socket] = {}
        model = None
        with contextlib.ExitStack() as stack:
            for card in _allowed_cards() if count else []:
                wanted = len(claims) < count and probe.card_kind(card.properties) == kind
                if wanted and not card.in_use and (claim := _claim(card)) is not None:
                    claims[card.index], model = stack.enter_context(claim), card.properties.get(probe.MODEL)
            if len(claims) < count:
                raise RefusedError(f"{len(claims)} of its GPUs are free, and the job needs {count}")
            own = ",".join(map(str, claims))
            # With this order CUDA numbers the cards as the driver does. vLLM can't take their UUIDs.
            env |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": own, probe.OWN_CARDS: own}
            held = [claim.fileno() for claim in claims.values()]
            try:
                return asdict(self._folders.start(name, lease, model, arguments, env, held))
            except OSError as error:
                raise RefusedError(f"no pod can be started in {self._folders.root}: {error}") from error

    def pods(self) -> list[dict[str, Any]]:
        return [asdict(pod) for pod in self._folders.pods()]

    def delete(self, pod: str) -> bool:
        existed, give_up = self._folders.has(pod), time.monotonic() + _KILL_SECONDS
        while existed and self._folders.kill(pod):
            if time.monotonic() > give_up:
                raise OSError("the pod's processes do not die, which a hung GPU driver can cause")
            time.sleep(0.01)
        self._folders.remove(pod)
        return existed

    def log(self, pod: str) -> list[str]:
        return self._folders.log(pod)

    def _problem(self) -> str | None:
        """Why no pod can run here, as the rest of a sentence about the host."""
        if sys.platform != "linux":
            return f"runs {sys.platform}, and podlease needs Linux there."
        root = self._folders.root
        nearest = next(folder for folder in (root, *root.parents) if os.path.lexists(folder))
        if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):  # noqa: PTH112
            return f"does not let you write in {nearest}. Set PODLEASE_SSH_DIR to a folder of your own."
        bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled").glob("pip-*.whl")
        found = [importlib.util.find_spec(package) for package in ("pip", "aiohttp")]
        if not (any(found) or any(bundled) or shutil.which("uv")):
            return f"has no `uv`, and no pip for {sys.executable}. Install one: a pod needs three packages."
        return None


def _allowed_cards() -> list[probe.Card]:
    """The cards that pods may have: all, unless the host's own CUDA_VISIBLE_DEVICES names some."""
    cards, named = probe.cards(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if named is None:
        return cards
    allowed = {name.strip() for name in named.split(",")}
    return [card for card in cards if {str(card.index), card.uuid} & allowed]


# A card is claimed by binding a socket whose name is in Linux's abstract namespace. Only one process on the
# machine can hold a name, whoever its user is, and the kernel frees the name when that process ends.


def _claim_name(card: probe.Card) -> str:
    return f"\0podlease-gpu-{card.uuid or card.index}"


def _claim(card: probe.Card) -> socket.socket | None:
    claim = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        claim.bind(_claim_name(card))
    except OSError:
        claim.close()
        return None
    return claim


def _is_claimed(card: probe.Card) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as asking:
        return asking.connect_ex(_claim_name(card)) == 0


def _kills_at_logout(settings: Path = Path("/etc/systemd")) -> bool:
    """Whether systemd is set to kill a user's processes when their session ends."""
    answer = "no"
    for path in [settings / "logind.conf", *sorted(settings.glob("logind.conf.d/*.conf"))]:
        with contextlib.suppress(OSError):
            found = re.findall(r"(?m)^\s*KillUserProcesses\s*=\s*(\w+)", path.read_text(errors="replace"))
            answer = found[-1] if found else answer
    return answer.lower() in ("yes", "true", "on", "1")


def serve() -> None:
    """Answer requests until the connection closes."""
    host_in = functools.cache(Host)
    for line in sys.stdin.buffer:
        request = json.loads(line)
        answer = {"number": request["number"]}
        try:
            action: Callable[..., object] = getattr(host_in(request["folder"]), request["action"])
            answer["result"] = action(**request["arguments"])
        except RefusedError as refusal:
            answer["refused"] = str(refusal)
        except Exception as error:
            answer["failed"] = str(error) or repr(error)
        print(json.dumps(answer), flush=True)
