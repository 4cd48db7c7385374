"""`podlease doctor`."""

from typing import TYPE_CHECKING, Annotated

import typer

from podlease.cli import common
from podlease.cli.common import CANCELLED, UNCONFIRMED, AsJson, printable, say
from podlease.errors import InputError, PodleaseError

if TYPE_CHECKING:
    from podlease.doctor.finding import Finding
    from podlease.jobs.views import Job
    from podlease.lifecycle.planning.plan import Plan
    from podlease.providers import GPUProvider
    from podlease.settings import Settings

_INTERRUPTS = ("Cancelling: releasing the pod.", "The release can't be skipped: the pod would go on billing.")


def doctor(
    live: Annotated[
        bool,
        typer.Option(
            "--live", help="Also rent each provider's cheapest pod, and prove that it deletes itself."
        ),
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="With --live, rent without asking.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check each configured part, and say how to mend what is wrong."""
    import asyncio

    from podlease.doctor.checks import check_names, run_checks
    from podlease.doctor.finding import Finding
    from podlease.settings import load_settings

    report = _Report(as_json=as_json)
    try:
        report.settings = settings = load_settings()
        report.add(asyncio.run(run_checks(settings)))
    except InputError as error:
        unread = Finding("not_checked", "It needs the settings.")
        report.add(dict.fromkeys(check_names(), unread) | {"settings": Finding("failed", str(error), error)})
        raise typer.Exit(report.end()) from None
    raise typer.Exit(asyncio.run(_live(settings, report, yes=yes)) if live else report.end())


async def _live(settings: "Settings", report: "_Report", *, yes: bool) -> int:
    """Run a trial on each provider in turn. One that fails does not keep the next from running."""
    from podlease.doctor.trial import trial_providers

    providers = trial_providers(settings)
    for provider in providers:
        report.provider = provider.name if len(providers) > 1 else None
        if not await _run_trial(settings, provider, report, yes=yes):
            return report.end(cancelled=True)
    return report.end()


async def _run_trial(
    settings: "Settings", provider: type["GPUProvider"], report: "_Report", *, yes: bool
) -> bool:
    """Add one provider's trial to the report. False means that the user has called the trials off."""
    import asyncio
    import contextlib

    from podlease.backends.follow import relay_events
    from podlease.backends.in_process import open_in_process
    from podlease.cli.follow_job import signals_cancel
    from podlease.cli.output.progress import Display
    from podlease.doctor.finding import Finding
    from podlease.doctor.trial import Trial, plan_trial, submit_trial

    if unmet := [name for name in ("settings", "database", provider.name) if name in report.failed]:
        report.add({"rent": Finding("not_checked", f"Nothing was rented. First mend: {', '.join(unmet)}.")})
        return True
    async with contextlib.AsyncExitStack() as stack:
        try:
            # The trial stores no files, so a broken bucket must not stand in its way.
            alone = settings.model_copy(update={"minio_endpoint": None})
            backend = await stack.enter_async_context(open_in_process(alone))
            plan = await plan_trial(backend.context, provider.name)
            if not _agreed(plan, provider.title, yes=yes):
                report.add({"rent": Finding("not_checked", "Nothing was rented.")})
                return False
            interrupts = stack.enter_context(signals_cancel(_INTERRUPTS))
            job_id = await submit_trial(backend.context, plan)
            trial = await Trial.take(backend.context, job_id)
        except PodleaseError as error:
            report.add({"rent": Finding.failed(error)})
            return True
        display = Display(backend, job_id)
        with contextlib.suppress(asyncio.CancelledError), display.live():
            async with relay_events(backend, job_id, 0, display.show):
                await trial.run()
        report.add(trial.findings)
        report.jobs += filter(None, [trial.job])
        return not (trial.cancelled or interrupts)


def _agreed(plan: "Plan", provider: str, *, yes: bool) -> bool:
    from podlease.shared.formatting import dollars

    if not plan.dearest_price:  # A machine of the user's costs nothing.
        return True
    first = plan.ranking.first_choice
    say(
        f"\nThe trial rents one pod of {provider}'s for a few minutes: {first.gpu_type}, {first.cloud}, "
        f"${first.price_per_hour:.2f} an hour, or if that is sold out another for up to "
        f"${plan.dearest_price:.2f}.\nThe most it can cost is {dollars(plan.worst_case_usd)}, "
        f"unless {provider} fails to delete the pod."
    )
    if not yes and not common.on_terminal():
        raise InputError("Nothing was rented, as there is no terminal to ask on. Add --yes to agree.")
    return yes or common.confirm("Rent it?")


class _Report:
    """Prints findings as they are added, or at the end as one JSON document."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        # Whose keys are masked, once they could be read.
        self.settings: Settings | None = None
        self.findings: dict[str, Finding] = {}
        self.jobs: list[Job] = []
        # Where several providers have a trial, this is the one whose steps are being added.
        self.provider: str | None = None

    @property
    def failed(self) -> dict[str, int]:
        """The checks that have failed, each with its exit code."""
        return {name: common.exit_code_of(each.error) for name, each in self.findings.items() if each.error}

    def add(self, findings: dict[str, "Finding"]) -> None:
        lines = [""] if self.findings else []
        prefix = f"{self.provider}/" if self.provider else ""
        lines += [f"The trial on {self.provider}:"] if self.provider else []
        self.findings |= {prefix + name: finding for name, finding in findings.items()}
        for name, finding in findings.items():
            status = "FAILED" if finding.error else finding.status.replace("_", " ")
            lines += _wrapped(f"{name:<15}{status:<16}", printable(self._message(finding)))
        if not self._as_json:
            _show("\n".join(lines))
        elif failures := [
            f"{prefix}{name}: {self._message(each)}" for name, each in findings.items() if each.error
        ]:
            say("\n".join(failures))

    def end(self, *, cancelled: bool = False) -> int:
        from podlease.shared.formatting import dollars

        failed = self.failed
        code = max(failed.values(), default=0)
        code = CANCELLED if cancelled and code != UNCONFIRMED else code
        if self._as_json:
            checks = [
                {"name": name, "status": each.status, "message": self._message(each)}
                for name, each in self.findings.items()
            ]
            jobs = [job.model_dump(mode="json") for job in self.jobs]
            common.print_json(
                {"ok": code == 0, "checks": checks, "job": jobs[0] if jobs else None, "jobs": jobs}
            )
        else:
            warned = [name for name, each in self.findings.items() if each.status == "warning"]
            words = [
                f"Failed: {', '.join(failed)}." if failed else "Cancelled." if code else "Nothing failed."
            ]
            words += [f"Warnings: {', '.join(warned)}."] if warned else []
            so_far = " so far" if code == UNCONFIRMED else ""
            for job in self.jobs:
                trial = f"The trial on {job.provider}" if self.provider else "The trial"
                words.append(f"{trial} is job {job.id}, and cost {dollars(job.cost_usd)}{so_far}.")
            _show("\n" + " ".join(words))
        return code

    def _message(self, finding: "Finding") -> str:
        from podlease.doctor.finding import masked

        return finding.message if self.settings is None else masked(finding.message, self.settings)


def _wrapped(head: str, text: str) -> list[str]:
    """On a terminal, the text keeps to its column. In a pipe, its lines stay whole."""
    import shutil
    import sys
    import textwrap

    lines = text.splitlines()
    if sys.stdout.isatty():
        width = max(shutil.get_terminal_size().columns - len(head), 40)
        wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
        lines = [piece for line in lines for piece in wrapper.wrap(line)]
    return [head + lines[0], *(" " * len(head) + line for line in lines[1:])]


def _show(text: str) -> None:
    """A reader that has gone must not turn the exit code into 0."""
    import contextlib

    with contextlib.suppress(OSError):
        print(text, flush=True)
