"""Jobs and plans in words and tables."""

import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from podlease.cli.common import printable
from podlease.cli.output.endpoint import endpoint_lines
from podlease.cli.output.outlook import outlook, projection_lines
from podlease.jobs.views import Event, Job, Pod
from podlease.shared.formatting import dollars, duration, parameters_text, size
from podlease.shared.reasons import SWAP_REASONS

if TYPE_CHECKING:
    from rich.console import RenderableType

    from podlease.lifecycle.planning.plan import Plan

PHASES = {
    "weights": "getting the weights",
    "model": "starting the model server",
    "setup": "running setup",
    "restart": "resuming after a restart",
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def elapsed(job: Job) -> str:
    return duration(((job.ended_at or datetime.now(UTC)) - job.created_at).total_seconds())


def show(renderable: "RenderableType") -> None:
    from rich.console import Console

    width = None if sys.stdout.isatty() else max(shutil.get_terminal_size().columns, 160)
    Console(markup=False, emoji=False, highlight=False, width=width).print(renderable)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.table import Column, Table

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(printable("" if cell is None else str(cell)) for cell in row))
    show(table)


def headline(job: Job) -> str:
    why = f" ({job.reason})" if job.status == "failed" else ""
    if job.ended:
        return f"Job {job.id} {job.status}{why} after {elapsed(job)}. It cost {dollars(job.cost_usd)}."
    return f"Job {job.id} is {job.status}, {elapsed(job)} in. It has cost {dollars(job.cost_usd)} so far."


def pod_lines(job: Job) -> Iterator[str]:
    several = len({pod.provider for pod in job.pods}) > 1
    for pod in job.pods:
        where = f" on {pod.provider}" if several else ""
        swapped = (pod is not job.pods[-1] or bool(job.members)) and pod.end_reason in SWAP_REASONS
        ending = {
            "live": "billing now" if pod.price_per_hour else "running",
            "unconfirmed": "DELETION NOT CONFIRMED",
            "gone": f"{'swapped' if swapped else 'gone'} ({pod.end_reason})",
        }[pod.state]
        cost = f"{duration(pod.billed_seconds)}, {dollars(pod.cost_usd)}"
        yield f"Pod {pod.id or '(not seen yet)'}{where}: {_hardware(pod)}; {cost}; {ending}"
        if swapped and pod.end_message:
            yield f"  {pod.end_message}"


def status_lines(job: Job) -> Iterator[str]:
    yield headline(job)
    if job.message and (job.status == "failed" or job.engine == "endpoint"):
        yield job.message
    yield f"Name: {job.name} ({job.engine}, tier {job.tier}, on {job.provider}, model {job.model or 'none'})"
    if job.owner != "administrator":
        yield f"Owner: {job.owner}"
    if job.parameters:
        yield f"Parameters: {parameters_text(job.parameters)}"
    if job.parent is not None:
        yield f"It is a member of job {job.parent}."
    if progress := progress_text(job):
        yield f"Progress: {progress}"
    if (usage := job.usage).calls:
        price = job.cost_per_million_tokens
        yield (
            f"Model: {usage.calls:,} calls ({usage.failures:,} failed), {usage.prompt_tokens:,} tokens in and "
            f"{usage.completion_tokens:,} out"
            + ("" if price is None else f", {dollars(price)} per million tokens")
        )
    yield from endpoint_lines(job)
    yield from projection_lines(job)
    yield from pod_lines(job)
    if job.removed_at is not None:
        yield f"Its files were removed on {job.removed_at.astimezone():%Y-%m-%d}."
    if job.artifacts:
        yield f"Artifacts ({len(job.artifacts):,}):"
        yield from (f"  {artifact.path}  {size(artifact.size)}" for artifact in job.artifacts[:20])
        if len(job.artifacts) > 20:
            yield "  ..."
    yield from missing_lines(job)


def missing_lines(job: Job) -> Iterator[str]:
    if job.missing:
        yield f"Missing ({len(job.missing):,}):"
        yield from (f"  {each.path}: {each.why}" for each in job.missing[:20])
        if len(job.missing) > 20:
            yield f"  `podlease status {job.id} --json` lists them all."


def progress_text(job: Job) -> str:
    progress = job.progress
    parts = [
        f"round {progress.round}" if progress.round is not None else "",
        f"{progress.done:,}/{progress.total:,}" if progress.done is not None and progress.total else "",
        outlook(job),
    ]
    return ", ".join(filter(None, parts))


def event_line(event: Event) -> str | None:
    """The line of progress that an event is worth, if any. Logs are shown elsewhere."""
    data = event.data
    if event.kind == "pod" and "member" in data:
        own = {name: value for name, value in data.items() if name != "member"}
        return f"[{data['member']}] {event_line(event.model_copy(update={'data': own}))}"
    if event.kind == "notice":
        return str(data["text"])
    if event.kind == "status":
        return str(data["status"])
    if event.kind == "phase" and data["state"] == "start":
        return PHASES.get(data["name"])
    if event.kind == "pod" and data["state"] == "gone":
        return f"pod {data['id']} is gone"
    if event.kind == "pod" and data["price_per_hour"]:
        return f"rented pod {data['id']}: {data['gpu_type']}, {data['cloud']}, ${data['price_per_hour']:.2f} an hour"
    return f"started pod {data['id']}" if event.kind == "pod" else None


def notes(plan: "Plan") -> list[str]:
    return [*plan.inputs.notes, *plan.notes]


def skipped_lines(plan: "Plan") -> Iterator[str]:
    if skipped := plan.inputs.skipped:
        more = f" and {len(skipped) - 20:,} more" if len(skipped) > 20 else ""
        yield f"Not uploaded: {', '.join(skipped[:20])}{more}."


def cost_lines(plan: "Plan") -> Iterator[str]:
    """What the first choice costs, and the most that the job can."""
    params, offers = plan.definition.params, plan.ranking.accepted
    if not offers:
        return
    first, paid = plan.ranking.first_choice, plan.first_paid_choice
    if not first.price_per_hour:
        yield f"It runs on {first.machine_id or 'this machine'}, and costs nothing."
    if not plan.dearest_price:
        return
    choice = "First choice" if paid == first else "With no free machine left"
    pool = ", ".join(filter(None, (paid.provider if "," in plan.provider else None, paid.cloud)))
    bid = " as a bid" if paid.spot else ""
    full = dollars(paid.price_per_hour * params.timeout / 3600 + paid.traffic_usd)
    if paid.traffic_usd:
        full += f", of which {dollars(paid.traffic_usd)} is traffic"
    yield (
        f"{choice}: {paid.count} × {paid.gpu_type}, {pool}, ${paid.price_per_hour:.2f} an hour{bid}. "
        f"The full timeout of {duration(params.timeout)} on it costs {full}."
    )
    if plan.worst_case_usd == params.budget:
        yield f"The most the job can cost is its budget, {dollars(plan.worst_case_usd)}."
    elif (group := plan.definition.group) is not None:
        yield (
            f"The most that its {counted(group.members, 'member')} can cost is {dollars(plan.worst_case_usd)}, "
            "with the dearest offer and every limit used up. Set `budget` to cap it lower."
        )
    else:
        yield (
            f"The most the job can cost is {dollars(plan.worst_case_usd)}: the dearest offer, "
            f"${plan.dearest_price:.2f} an hour, with {counted(params.watchdogs.swaps, 'swap')} "
            "and every limit used up. Set `budget` to cap it lower."
        )
    if params.debug:
        wait = min(plan.dearest_price * params.debug / 3600, plan.worst_case_usd)
        yield (
            f"After a failure, `debug` keeps the pod until it has been idle for {duration(params.debug)}, "
            f"which costs up to {dollars(wait)} of that. Time that you spend on the pod is within it too."
        )
    if params.hold_set:
        yield f"Holding the results for {duration(params.hold)} costs up to {dollars(plan.hold_usd)} of that."


def _hardware(pod: Pod) -> str:
    price = f"${pod.price_per_hour:.2f} an hour" if pod.price_per_hour else None
    return ", ".join(filter(None, (pod.gpu_type or "no GPU", pod.cloud, pod.data_center, price)))
