"""The engine's side of the engine contract: its folders, its files, its progress lines and being stopped."""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TextIO


class EngineError(Exception):
    """The engine cannot go on. The message is for the user, and is printed without a traceback."""


@dataclass(frozen=True)
class Environment:
    """What the pod tells an engine that has a model."""

    output: Path
    checkpoint: Path
    base_url: str
    model: str
    api_key: str = field(default="", repr=False)
    # This is the commit of the weights that are served, where the pod knows it.
    model_revision: str | None = None

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "Environment":
        names = ("PODLEASE_OUTPUT_DIR", "PODLEASE_CHECKPOINT_DIR", "OPENAI_BASE_URL", "PODLEASE_MODEL")
        if missing := [name for name in names if not environ.get(name)]:
            raise EngineError(
                f"not set: {', '.join(missing)}. `podlease run` sets them for a job with a model"
            )
        output, checkpoint, base_url, model = (environ[name] for name in names)
        key, revision = environ.get("OPENAI_API_KEY", ""), environ.get("PODLEASE_MODEL_REVISION") or None
        return cls(Path(output), Path(checkpoint), base_url, model, key, revision)


@contextmanager
def atomic_writer(path: Path, *, encoding: str = "utf-8") -> Iterator[TextIO]:
    """A text file that appears whole and durable, or not at all. Snapshots skip its `.tmp` name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(path.name + ".tmp")
    try:
        # JSON can carry half of a surrogate pair, which UTF-8 cannot; its escape is valid JSON again.
        with unfinished.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def write_atomic(path: Path, text: str) -> None:
    """Writes a text file that appears whole, or not at all."""
    with atomic_writer(path) as file:
        file.write(text)


def write_once(path: Path, text: str) -> None:
    """Write a checkpoint file. One that never changes is copied off the pod only once."""
    if path.exists():
        raise EngineError(f"the checkpoint {path} already exists: is another engine using this folder?")
    write_atomic(path, text)


def report_round(number: int) -> None:
    print(f"round={number}", flush=True)


def report_progress(done: int, total: int) -> None:
    print(f"progress={done}/{total}", flush=True)


def say(text: str) -> None:
    """Log one line. It may quote a model or a user: it cannot read as progress, or steer a terminal."""
    line = "".join(character if character.isprintable() else " " for character in text[:2000])
    print(line.replace("=", "\N{FULLWIDTH EQUALS SIGN}"), flush=True)


def run_engine(main: Callable[[dict[str, Any], Environment], Awaitable[None]]) -> NoReturn:
    """Run `main(config, environment)` as the program. SIGTERM and SIGINT cancel it, once."""
    try:
        config = _read_config(sys.argv[1:])
        environment = Environment.read(os.environ)
        environment.output.mkdir(parents=True, exist_ok=True)
        environment.checkpoint.mkdir(parents=True, exist_ok=True)
        sys.exit(asyncio.run(_until_stopped(main(config, environment))))
    except (EngineError, OSError) as error:
        say(f"error: {error}")
        sys.exit(1)


def _read_config(arguments: list[str]) -> dict[str, Any]:
    if len(arguments) != 1:
        raise EngineError("an engine takes one argument, the path of its CONFIG.json")
    try:
        config = json.loads(Path(arguments[0]).read_bytes())
    except ValueError as error:
        raise EngineError(f"{arguments[0]} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise EngineError(f"{arguments[0]} must hold a JSON object")
    return config


async def _until_stopped(work: Awaitable[None]) -> int:
    task = asyncio.ensure_future(work)
    received: list[int] = []

    def stop(number: int) -> None:
        # A second signal must not cut short the writing of outputs that the first one began.
        if not received:
            received.append(number)
            task.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    try:
        await task
    except asyncio.CancelledError:
        if not received:
            raise
        return 128 + received[0]
    return 0
