"""What commands share: options, exit codes, and ways to speak."""

import contextlib
import json
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from podlease.cli.job_ids import complete_job_id, job_number
from podlease.errors import InputError, PodleaseError, ReleaseUnconfirmedError
from podlease.jobs.log_text import strip_escapes

if TYPE_CHECKING:
    from podlease.backends.base import Backend

T = TypeVar("T")

FAILED, BAD_INPUT, UNCONFIRMED, CANCELLED = 1, 2, 3, 130

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
JobId = Annotated[
    int,
    typer.Argument(
        metavar="ID", help="The job's number, or `last`.", parser=job_number, autocompletion=complete_job_id
    ),
]
Provider = Annotated[
    str | None,
    typer.Option(
        metavar="P",
        help="`local`, `ssh`, `runpod` or `vast`, or several with commas. Default: PODLEASE_PROVIDER.",
    ),
]


def exit_code_of(error: PodleaseError) -> int:
    if isinstance(error, ReleaseUnconfirmedError):
        return UNCONFIRMED
    return BAD_INPUT if isinstance(error, InputError) else FAILED


def printable(text: str) -> str:
    """Text from a pod or a user, with nothing left in it that would steer a terminal."""
    return strip_escapes(text.replace("\r\n", "\n").replace("\r", "\n"))


def say(text: str) -> None:
    """Print progress or an error. A closed terminal is no reason to abandon a pod."""
    with contextlib.suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)


def outlive_terminal() -> None:
    """Ignore a closed terminal (SIGHUP) from here until the process ends."""
    # Unlike SIG_IGN, a handler is not inherited by the programs that a local job runs.
    signal.signal(signal.SIGHUP, lambda *_: None)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2), flush=True)


def on_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def confirm(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def with_backend(work: Callable[["Backend"], Awaitable[T]]) -> T:
    """Run `work` on the backend that the settings choose, in an event loop of its own."""
    import asyncio

    from podlease.backends import open_backend
    from podlease.settings import load_settings

    async def main() -> T:
        async with open_backend(load_settings()) as backend:
            return await work(backend)

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise typer.Exit(CANCELLED) from None
