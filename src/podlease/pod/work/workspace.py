"""The job's folders on the pod, and the environment that its programs run in."""

import importlib.util
import os
import shutil
import site
import sys
import sysconfig
import tarfile
import venv
from collections.abc import Callable
from pathlib import Path

from podlease.pod import boot
from podlease.shared import self_deletion
from podlease.shared.messages import CHECKPOINT, OUTPUT, TLS_VARIABLE, Order
from podlease.shared.paths import leaves_folder
from podlease.shared.probe import OWN_CARDS

_BOOT_VARIABLES = (
    "PODLEASE_POD_BOOT",
    "PODLEASE_POD_SOCKET",
    "PODLEASE_POD_TOKEN_SHA256",
    TLS_VARIABLE,
    self_deletion.VARIABLE,
)


class Workspace:
    """The folders of a job's files, results, uploads and virtual environment."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = folder / "files"
        self.results = folder / "results"
        self.uploads = folder / "uploads"
        self.venv = folder / "venv"
        for each in (self.files, self.results / OUTPUT, self.results / CHECKPOINT, self.uploads):
            each.mkdir(parents=True, exist_ok=True)

    def image_env(self, order: Order | None) -> dict[str, str]:
        """The image's own environment, without the agent's packages or the pod's key, plus the job's."""
        hidden = (*_BOOT_VARIABLES, *_key_variables(order))
        env = {name: value for name, value in os.environ.items() if name not in hidden}
        del env["PYTHONPATH"]
        if own_path := env.pop("PODLEASE_POD_IMAGE_PATH"):
            env["PYTHONPATH"] = own_path
        env["PYTHONUNBUFFERED"] = "1"
        if order is not None:
            env |= order.env | order.secrets
        if (own := os.environ.get(OWN_CARDS)) is not None:
            given = {} if order is None else order.env | order.secrets
            env["CUDA_VISIBLE_DEVICES"] = _among(own, given.get("CUDA_VISIBLE_DEVICES"))
        return env

    def job_env(self, order: Order | None) -> dict[str, str]:
        """The environment of the job's own programs, with its virtual environment and result folders."""
        env = self.image_env(order)
        return {
            "PIP_CACHE_DIR": str(self.folder / "pip-cache"),
            **env,
            **({"VIRTUAL_ENV": str(self.venv)} if self.venv.exists() else {}),
            "PATH": f"{self.venv / 'bin'}{os.pathsep}{env.get('PATH', os.defpath)}",
            "PODLEASE_OUTPUT_DIR": str(self.results / OUTPUT),
            "PODLEASE_CHECKPOINT_DIR": str(self.results / CHECKPOINT),
        }

    def make_venv(self) -> None:
        """Make a venv that sees the image's packages, so that pip can add to them but not change them."""
        venv.EnvBuilder(symlinks=True).create(self.venv)
        lines = [f"import site; site.addsitedir({folder!r})" for folder in site.getsitepackages()]
        if importlib.util.find_spec("pip") is None:  # A wheel is importable as it is, and costs no install.
            bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
            for wheels in (bundled, Path(sysconfig.get_config_var("WHEEL_PKG_DIR") or bundled)):
                lines += map(str, wheels.glob("pip-*.whl"))
        packages = sysconfig.get_path("purelib", "venv", {"base": str(self.venv)})
        Path(packages, "image.pth").write_text("\n".join(lines) + "\n")
        for name in ("pip", "pip3", f"pip3.{sys.version_info.minor}"):
            script = self.venv / "bin" / name
            script.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n')
            script.chmod(0o755)

    def clear_results(self) -> None:
        shutil.rmtree(self.results, ignore_errors=True)
        for name in (OUTPUT, CHECKPOINT):
            (self.results / name).mkdir(parents=True, exist_ok=True)

    def unpack(self, digest: str, target: Path, headway: Callable[[], None]) -> None:
        """Unpack the folders and regular files of an uploaded archive into `target`."""
        with tarfile.open(self.uploads / digest) as archive:
            for member in archive:
                if leaves_folder(member.name):
                    raise OSError(f"the archive's path {member.name!r} leaves its folder")
                path = target / member.name
                (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
                if member.isfile() and (source := archive.extractfile(member)) is not None:
                    with source, path.open("wb") as copy:
                        while piece := source.read(2**20):
                            copy.write(piece)
                            headway()
                    path.chmod(0o755 if member.mode & 0o100 else 0o644)


def _among(own: str, asked: str | None) -> str:
    """The pod's cards that a job asks for. It counts them from 0, as in a container, and gets no other's."""
    cards = {str(number): card for number, card in enumerate(own.split(","))}
    numbers = cards if asked is None else [each.strip() for each in asked.split(",")]
    return ",".join(cards[number] for number in numbers if number in cards)


def _key_variables(order: Order | None) -> list[str]:
    """The variables that may hold the key which the provider gave this pod."""
    if deletion := boot.self_deletion(os.environ):
        return [deletion["key_variable"]]
    # A pod that 0.1.0 rented was not told which it is. A job's own keys come with its order.
    return [name for name in os.environ if name.endswith("_API_KEY")] if order else []


def write_whole(path: Path, text: str) -> None:
    """Write a private file atomically."""
    part = path.with_name(path.name + ".part")
    with open(part, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
    part.replace(path)
