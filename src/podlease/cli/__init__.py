"""The command line. Commands import what they need when they run, so that `--help` stays quick."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from podlease.cli.commands import (
    cancel,
    costs,
    doctor,
    endpoint,
    housekeeping,
    init,
    jobs,
    market,
    plan,
    pod,
    reap,
    run,
    serve,
    tiers,
    users,
    weights,
    worker,
)
from podlease.cli.common import CANCELLED, exit_code_of, say
from podlease.cli.help_sections import SectionedGroup, add_command
from podlease.cli.output import streams

app = typer.Typer(
    name="podlease",
    cls=SectionedGroup,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_SECTIONS: dict[str, list[Callable[..., None] | typer.Typer]] = {
    "Start a job": [init.init, plan.plan, run.run, endpoint.endpoint],
    "Follow a job": [jobs.jobs, jobs.status, jobs.logs, run.attach, cancel.cancel, jobs.fetch],
    "Work on a job's pod": [pod.shell, pod.exec_, pod.cp, pod.forward, pod.rerun],
    "Look at GPUs": [plan.offers, market.probe, market.match],
    "See costs and clean up": [costs.costs, reap.reap, housekeeping.rm, housekeeping.prune],
    "Set up": [doctor.doctor, tiers.app, weights.app],
    "Run the service": [serve.serve, worker.worker, users.app],
}
for title, commands in _SECTIONS.items():
    for command in commands:
        add_command(app, title, command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from podlease.shared.messages import VERSION

        typer.echo(f"podlease {VERSION}")
        raise typer.Exit


@app.callback()
def _podlease(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Run an LLM job on a GPU pod rented for that job alone, and never leave a pod billing."""


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt


def main() -> None:
    """Run the command line, and turn podlease's errors into a message and an exit code."""
    from podlease.errors import PodleaseError

    # A short command would spend a third of its time searching its imports for garbage, as they load and at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    streams.prepare()
    try:
        app()
    except PodleaseError as error:
        say("\n".join([str(error), *getattr(error, "__notes__", ())]))
        sys.exit(exit_code_of(error))
    except KeyboardInterrupt:
        sys.exit(CANCELLED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
