"""The commands about jobs that exist."""

import json
import sys
from collections import Counter
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from podlease.cli.commands.run import Out, Replace
from podlease.cli.common import AsJson, JobId, print_json, printable, say, with_backend
from podlease.cli.job_ids import job_number
from podlease.errors import InputError
from podlease.jobs.log_text import LOG_KINDS, LogSource, with_source

if TYPE_CHECKING:
    from podlease.backends.base import Backend
    from podlease.jobs.views import Job

_SOURCES = get_args(LogSource)


def jobs(
    status: Annotated[
        list[str] | None, typer.Option(metavar="STATUS", help="Only jobs in this state.")
    ] = None,
    name: Annotated[str, typer.Option(metavar="TEXT", help="Only jobs with this text in their name.")] = "",
    limit: Annotated[int, typer.Option(min=1, max=1000, help="How many to show.")] = 50,
    before: Annotated[
        int | None, typer.Option(metavar="ID", parser=job_number, help="Only earlier jobs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    from podlease.cli.output import describe
    from podlease.jobs.views import Status
    from podlease.shared import formatting

    if before is not None and not 0 < before < 2**31:
        raise InputError(f"--before: no job has the number {before}.")
    statuses = [each.strip().lower() for each in status or ()]
    if unknown := set(statuses) - set(get_args(Status)):
        raise InputError(f"No job is ever {min(unknown)!r}. The states are {', '.join(get_args(Status))}.")
    found = with_backend(
        lambda backend: backend.jobs(statuses=statuses, name=name, before=before, limit=limit)
    )
    if as_json:
        return print_json([job.model_dump(mode="json") for job in found])
    if not found and (statuses or name or before):
        return print("No job matches. `podlease jobs` alone lists the newest.")
    if not found:
        return print("No jobs yet. `podlease init` writes a job file to start from.")
    has_parameters = any(job.parameters for job in found)
    has_users = any(job.owner != "administrator" for job in found)
    rows = [
        (
            job.id,
            job.name,
            f"failed ({job.reason})" if job.status == "failed" else job.status,
            f"{job.created_at.astimezone():%Y-%m-%d %H:%M}",
            describe.elapsed(job),
            formatting.dollars(job.cost_usd),
            _pod_states(job),
            *([job.owner] if has_users else []),
            *([formatting.parameters_text(job.parameters)] if has_parameters else []),
        )
        for job in found
    ]
    headings = ("ID", "Name", "Status", "Started", "Took", "Cost", "Pod", *(["Owner"] if has_users else []))
    return describe.print_table((*headings, "Parameters") if has_parameters else headings, rows)


def _pod_states(job: "Job") -> str:
    states = Counter(pod.state for pod in job.pods if pod.state != "gone")
    return ", ".join(state if count == 1 else f"{count} {state}" for state, count in states.items())


def status(job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job: its state, its pods and swaps, its cost and its artifacts."""
    from podlease.cli.follow_job import log_error_lines

    async def work(backend: "Backend") -> None:
        await _refresh(backend, job_id)
        _print_job(job := await backend.job(job_id), as_json)
        if not as_json:
            for line in await log_error_lines(backend, job):
                print(printable(line))

    with_backend(work)


def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    source: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"Only one of: {', '.join(_SOURCES)}.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a job's log. Lines that are not the engine's say where they come from."""
    from podlease.backends.follow import stream

    if unknown := set(source or ()) - set(_SOURCES):
        raise InputError(f"There is no log named {min(unknown)!r}. Choose from {', '.join(_SOURCES)}.")

    async def work(backend: "Backend") -> None:
        await backend.job(job_id)
        await _refresh(backend, job_id)
        opening = "["
        async for event in stream(backend, job_id, LOG_KINDS, follow=follow):
            origin, text = event.data.get("source", "podlease"), event.data["text"]
            text += "\n" if event.kind == "notice" else ""
            if source and origin not in source:
                continue
            if as_json:  # Each entry is written as it is read, so that memory stays flat.
                entry = json.dumps({"at": event.at, "source": origin, "text": text})
                text, opening = f"{opening}\n{entry}", ","
            elif origin != "engine":
                text = with_source(origin, printable(text))
            print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
        if as_json:
            print("[]" if opening == "[" else "\n]")

    with_backend(work)


def fetch(
    job_id: JobId,
    out: Out = None,
    yes: Replace = False,
    checkpoint: Annotated[
        bool, typer.Option("--checkpoint", help="Fetch the checkpoint folder, in place of the outputs.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Put an ended job's artifacts in a folder, checked by SHA-256."""
    from podlease.backends import fetching

    async def work(backend: "Backend") -> None:
        await backend.refresh(job_id)
        bring = fetching.fetch_checkpoint if checkpoint else fetching.fetch
        job, folder = await bring(backend, await backend.job(job_id), out, replace=yes)
        if as_json:
            print_json(job.model_dump(mode="json"))
        else:
            print(f"{'Checkpoint' if checkpoint else 'Artifacts'} ({len(job.artifacts):,}): {folder}")

    with_backend(work)


async def _refresh(backend: "Backend", job_id: int) -> None:
    if note := await backend.refresh(job_id):
        say(note)


def _print_job(job: "Job", as_json: bool) -> None:
    from podlease.cli.output.describe import status_lines
    from podlease.cli.output.members import print_members

    if as_json:
        print_json(job.model_dump(mode="json"))
    else:
        print(printable("\n".join(status_lines(job))), flush=True)
        if job.roster:
            print_members(job)
