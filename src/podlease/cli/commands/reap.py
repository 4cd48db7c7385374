"""`podlease reap`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from podlease.cli.common import FAILED, UNCONFIRMED, AsJson, confirm, on_terminal, print_json, printable, say
from podlease.cli.output import streams
from podlease.errors import InputError, PodleaseError

if TYPE_CHECKING:
    from podlease.backends.base import Reaper
    from podlease.service.schemas import ReapReport, Stranger


@dataclass(frozen=True)
class _Outcome:
    report: "ReapReport"
    # What became of each pod that only matches by name, if the user asked for those.
    by_name: list[dict[str, object]]
    had_database: bool
    asked_every_provider: bool


def reap(
    provider: Annotated[
        str | None,
        typer.Option(metavar="P", help="Default: the settings' one, and any with a lease still open."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
    any_owner: Annotated[
        bool, typer.Option("--any-owner", help="Also offer to delete pods that only match by name.")
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="With --any-owner, delete without asking.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Delete the pods whose lease is over, and record what became of jobs that nobody drives."""
    import asyncio

    outcome = asyncio.run(_reap(provider, dry_run=dry_run, any_owner=any_owner, yes=yes))
    report, code = outcome.report, _exit_code(outcome, dry_run=dry_run, any_owner=any_owner)
    streams.protect_exit_code(urgent=code == UNCONFIRMED)
    if as_json:
        print_json(
            {
                "dry_run": dry_run,
                **report.model_dump(include={"reaped", "closed_jobs"}),
                "by_name": outcome.by_name,
            }
        )
    elif outcome.had_database:
        _print_report(report, dry_run=dry_run, any_owner=any_owner)
    else:
        hint = (
            " `podlease reap --any-owner` offers to delete them."
            if report.strangers and not any_owner
            else ""
        )
        print(f"Pods found that are named like podlease's: {len(report.strangers)}.{hint}")
    raise typer.Exit(code)


async def _reap(provider: str | None, *, dry_run: bool, any_owner: bool, yes: bool) -> _Outcome:
    import contextlib

    from podlease.backends import open_backend
    from podlease.backends.without_database import open_without_database
    from podlease.providers.registry import provider_names, providers_with_keys
    from podlease.service.reaping import DatabaseError
    from podlease.settings import load_settings

    settings, had_database, asked_all = load_settings(), True, True
    # A job may have named its provider itself, and only the database remembers that.
    keyed, widened = providers_with_keys(settings), settings
    if "provider" not in settings.model_fields_set:
        widened = settings.model_copy(update={"provider": ",".join([settings.provider, *keyed])})
    async with contextlib.AsyncExitStack() as stack:
        reaper: Reaper | None = None
        try:
            reaper = await stack.enter_async_context(open_backend(widened if any_owner else settings))
            report = await reaper.reap(provider, dry_run=dry_run)
        except (DatabaseError, InputError) as error:
            # A database that can't be opened at all, such as a later release's, is reported as bad input.
            cannot_open = reaper is None and settings.url is None and any_owner
            if not (isinstance(error, DatabaseError) or cannot_open):
                raise
            say(f"{error}\nWithout it no lease is known, so pods can only be found by their names.")
            reaper = by_name = await stack.enter_async_context(open_without_database(widened))
            report = await by_name.reap(provider, dry_run=dry_run)
            had_database, asked_all = False, not by_name.unchecked
            for line in by_name.unchecked:
                say(line)
            if others := ",".join(sorted({*keyed} - {*provider_names(provider or widened.provider)})):
                say(f"The pods on {others} were not checked. To check them, add `--provider {others}`.")
        offered = report.strangers if any_owner else []
        ends = await _offer_to_delete(reaper, offered, dry_run, yes) if offered else []
        return _Outcome(report, ends, had_database, asked_all)


def _exit_code(outcome: _Outcome, *, dry_run: bool, any_owner: bool) -> int:
    ends = [each["outcome"] for each in outcome.by_name]
    if "unconfirmed" in ends or not (dry_run or all(each.confirmed for each in outcome.report.reaped)):
        return UNCONFIRMED
    if outcome.had_database:
        return 0
    # Any pod that is left may be one whose lease is over.
    all_gone = outcome.asked_every_provider and ends.count("deleted") == len(outcome.report.strangers)
    if not dry_run and not all_gone:
        return UNCONFIRMED
    return 0 if any_owner and outcome.asked_every_provider else FAILED


def _print_report(report: "ReapReport", *, dry_run: bool, any_owner: bool) -> None:
    for each in report.reaped:
        outcome = "Deleted" if each.confirmed else "NOT CONFIRMED GONE:"
        verb = "Would delete" if dry_run else outcome
        price = f"${each.price_per_hour:.2f} an hour"
        print(
            printable(
                f"{verb} pod {each.pod_id or '(not seen yet)'} of job {each.job_id} ({price}): {each.why}."
            )
        )
    for job_id in report.closed_jobs:
        print(f"Recorded the end of job {job_id}.")
    if not report.reaped:
        print("No pod is left of any lease that is over.")
    if report.on_a_lease and not dry_run:
        print(
            f"Pods still on a lease: {report.on_a_lease}. "
            "`podlease jobs` shows them, and `podlease cancel ID` ends one."
        )
    if report.strangers and not any_owner:
        print(
            f"Left alone, as this database has no lease for them: {len(report.strangers)}. See --any-owner."
        )


async def _offer_to_delete(
    reaper: "Reaper", pods: list["Stranger"], dry_run: bool, yes: bool
) -> list[dict[str, object]]:
    """Ask whether to delete pods that match only by name, and give what became of each."""
    say("These pods are named like podlease's, but may be another installation's, and at work:")
    for pod in pods:
        say(f"  {pod.pod_id}  {pod.name}  {pod.gpu_type}  ${pod.price_per_hour:.2f} an hour")
    agreed = not dry_run and (yes or (on_terminal() and confirm("Delete them, and whatever is on them?")))
    if not agreed:
        say(
            "They were left alone."
            + ("" if dry_run or on_terminal() else " Without a terminal, --yes deletes.")
        )
    outcomes: list[dict[str, object]] = []
    for pod in pods:
        outcome = "deleted" if agreed else "left"
        try:
            if agreed:
                await reaper.delete_stranger(pod)
                say(f"Deleted pod {pod.pod_id}.")
        except PodleaseError as error:
            say(str(error))
            outcome = "unconfirmed"
        outcomes.append({**pod.model_dump(include={"pod_id", "name", "price_per_hour"}), "outcome": outcome})
    return outcomes
