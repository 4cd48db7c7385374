"""Follows a job to its end from the command line, and reports it with the right exit code."""

import asyncio
import contextlib
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from podlease.backends import follow
from podlease.backends.base import Backend
from podlease.cli.common import (
    CANCELLED,
    FAILED,
    UNCONFIRMED,
    exit_code_of,
    outlive_terminal,
    print_json,
    printable,
    say,
)
from podlease.cli.output import describe, streams
from podlease.cli.output.endpoint import Announcer
from podlease.cli.output.members import print_members
from podlease.cli.output.outlook import projection_lines
from podlease.cli.output.progress import Display
from podlease.engines.registry import ENGINES
from podlease.errors import PodleaseError, SupersededError
from podlease.jobs.views import Event, Job

_INTERRUPTS = (
    "Cancelling: collecting what exists, then releasing the pod. Interrupt again to skip the collecting.",
    "Releasing the pod without collecting.",
    "The release can't be skipped: the pod would go on billing.",
)


@contextlib.contextmanager
def signals_cancel(answers: Sequence[str] = _INTERRUPTS) -> Iterator[list[int]]:
    """Turn Ctrl-C and SIGTERM into cancels of this task, so that they can't land inside a release.

    From here until the process ends, a closed terminal (SIGHUP) is ignored.
    """
    outlive_terminal()
    loop, task, heard = asyncio.get_running_loop(), asyncio.current_task(), list[int]()

    def cancel(number: int) -> None:
        if task is not None:
            task.cancel()
        say(answers[min(len(heard), len(answers) - 1)])
        heard.append(number)

    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number in before:
        loop.add_signal_handler(number, cancel, number)
    try:
        yield heard
    finally:
        for number, handler in before.items():
            loop.remove_signal_handler(number)
            signal.signal(number, handler)


async def follow_and_report(
    backend: Backend, job_id: int, out: Path | None, *, replace: bool, as_json: bool, detach: bool = False
) -> int:
    """Follow a job to its end, report it, and give the command's exit code."""
    superseded: list[PodleaseError] = []
    display, announcer = Display(backend, job_id), Announcer(as_json=as_json)

    async def show(events: list[Event]) -> None:
        await display.show(events)
        if job.engine == "endpoint" and not detach:
            await announcer.look(backend, job_id)

    with signals_cancel() as interrupts, contextlib.suppress(asyncio.CancelledError), display.live():
        job = await backend.job(job_id)
        after = job.last_event if job.ended else max(0, job.last_event - 20)
        try:
            await follow.follow_to_end(backend, job, out, show, after=after, detach=detach)
        except SupersededError as error:
            superseded.append(error)
    delivery = await follow.deliver(backend, job_id, out, replace=replace)
    job = delivery.job
    streams.protect_exit_code(urgent=UNCONFIRMED in map(exit_code_of, delivery.problems))
    if job.engine == "endpoint":
        announcer.report(job, list(describe.status_lines(job)))
    else:
        report(job, delivery.folder, await log_error_lines(backend, job), as_json=as_json)
    # It does not matter who drove a job that has ended.
    problems = delivery.problems if job.ended else superseded
    for problem in problems:
        say(str(problem))
    if problems:
        return exit_code_of(problems[-1])
    if job.engine == "endpoint" and job.status == "completed":  # Ctrl-C is how an endpoint is meant to end.
        return 0
    if interrupts or job.status == "cancelled":
        return CANCELLED
    return FAILED if job.status == "failed" else 0


async def log_error_lines(backend: Backend, job: Job) -> list[str]:
    """Lines that show the error in a failed job's log, where it lies before those of the job's message."""
    if job.status == "failed":
        with contextlib.suppress(PodleaseError):  # A server of release 0.1.0 can't be asked for it.
            if lines := await backend.log_error(job.id):
                return ["The last error in its log:", *(f"  {line[:500]}" for line in lines)]
    return []


def report(job: Job, folder: Path | None, log_error: list[str], *, as_json: bool) -> None:
    """Print how the job ended, where its artifacts are, and what to do next."""
    if job.status == "failed" and job.message:
        say("\n".join([job.message, *log_error]))
    if as_json:
        return print_json(job.model_dump(mode="json"))
    if job.roster:
        print_members(job, folder)
    lines = [
        describe.headline(job),
        *(describe.pod_lines(job) if len(job.pods) > 1 and not job.roster else ()),
    ]
    if not job.ended:
        lines.append(f"`podlease attach {job.id}` follows it and brings its artifacts back.")
    elif folder is not None and job.artifacts:
        lines.append(f"Artifacts ({len(job.artifacts):,}): {folder}")
        lines += [f"Report: {folder / each.path}" for each in job.artifacts if each.path == "report.html"]
    elif not job.artifacts and job.status == "completed":
        lines.append("It wrote nothing to $PODLEASE_OUTPUT_DIR, so there are no artifacts.")
    lines += describe.missing_lines(job)
    lines += projection_lines(job)
    # A newer server may have an engine that this client does not know.
    checkpoints = job.engine in ENGINES and ENGINES[job.engine].checkpoints
    if job.ended and job.status != "completed" and job.members:
        lines.append(f"`podlease run FILE --resume {job.id}` runs what is left.")
    elif (
        job.ended
        and job.status != "completed"
        and checkpoints
        and job.progress.done
        and job.reason != "too_many_failed"
    ):
        lines.append(f"`podlease run FILE --resume {job.id}` continues from its last checkpoint.")
    return print(printable("\n".join(lines)))
