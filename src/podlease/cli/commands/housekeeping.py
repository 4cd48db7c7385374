"""`podlease rm` and `podlease prune`."""

from typing import TYPE_CHECKING, Annotated

import typer

from podlease.cli.common import AsJson, print_json, say, with_backend
from podlease.cli.job_ids import complete_job_id, job_number
from podlease.errors import InputError

if TYPE_CHECKING:
    from podlease.service.schemas import Cleanup

DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would be freed.")]


def rm(
    job_ids: Annotated[
        list[int],
        typer.Argument(
            metavar="ID...",
            help="Jobs' numbers, or `last`.",
            parser=job_number,
            autocompletion=complete_job_id,
        ),
    ],
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Delete the stored artifacts and checkpoints of ended jobs. Costs, logs and --out folders stay."""
    unique = list(dict.fromkeys(job_ids))
    _report(with_backend(lambda backend: backend.remove(unique, dry_run=dry_run)), as_json)


def prune(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="How long ago a job ended, such as 30d.")],
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Remove every job that ended long enough ago, as `rm` does."""
    from podlease.parsing import units

    age = older_than.strip()
    if age.replace(".", "").isdecimal() and age.strip("0."):
        raise InputError(f"--older-than {age} has no unit, so nothing was removed. For days, write {age}d.")
    try:
        seconds = units.seconds(age)
    except ValueError as error:
        raise InputError(f"--older-than: {error}.") from None
    _report(with_backend(lambda backend: backend.prune(seconds, dry_run=dry_run)), as_json)


def _report(cleanup: "Cleanup", as_json: bool) -> None:
    from podlease.shared.formatting import size, some_of

    for job in cleanup.jobs:
        if job.note:
            say(job.note)
        if job.needed_by or job.left_bytes:
            others = some_of([f"job {each}" for each in job.needed_by] or ["an administrator's job"])
            say(f"{size(job.left_bytes)} of job {job.id} is left for {others}. A later `prune` frees it.")
    if as_json:
        print_json(cleanup.model_dump(mode="json"))
    elif not cleanup.jobs:
        print("No job that holds files ended that long ago.")
    else:
        ids = some_of([str(job.id) for job in cleanup.jobs], 20)
        which = f"job {ids}" if len(cleanup.jobs) == 1 else f"{len(cleanup.jobs):,} jobs ({ids})"
        freed = size(cleanup.freed_bytes)
        print(
            f"Would remove {which} and free {freed}."
            if cleanup.dry_run
            else f"Removed {which} and freed {freed}."
        )
