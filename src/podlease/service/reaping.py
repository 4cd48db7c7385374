"""What `podlease reap` does, on this machine or on a server, and with or without a database."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict

from podlease.concurrency import all_of
from podlease.context import Context
from podlease.db.connections import DatabaseError
from podlease.errors import InputError, NetworkError, NotFoundError, PodleaseError, ReleaseUnconfirmedError
from podlease.lifecycle import reaper
from podlease.providers import GPUInstance, GPUProvider
from podlease.providers.registry import provider_names
from podlease.service.schemas import ReapedPod, ReapReport, Stranger

# The command line takes the error from here, and imports nothing of the database.
__all__ = ["DatabaseError", "delete_stranger", "find_by_name", "reap"]


async def reap(context: Context, provider: str | None, *, dry_run: bool) -> ReapReport:
    """Sweep the providers in a list with commas, or else all that may have a pod of this database's.

    If one can't be swept, the others still are, and then the error says what was done.
    """
    report = ReapReport()
    names = provider_names(provider) if provider else reaper.providers_to_sweep(context)

    async def sweep(name: str) -> None:
        found = await reaper.sweep(context, context.provider(name), dry_run=dry_run)
        report.reaped += [ReapedPod(**asdict(each)) for each in found.reaped]
        report.closed_jobs += found.closed_jobs
        report.strangers += _strangers(name, found.strangers)

    if failed := await _on_each(names, sweep):
        raise _unswept(failed, [name for name in names if name not in failed], report, dry_run=dry_run)
    over = {each.job_id for each in report.reaped}
    leases = [each for each in context.db.leases.unclosed() if each.job_id not in over]
    report.on_a_lease = sum(lease.state == "open" and lease.provider in names for lease in leases)
    return report


async def _on_each(names: list[str], sweep: Callable[[str], Awaitable[None]]) -> dict[str, PodleaseError]:
    """Sweep side by side, and give the error of each provider that failed. The database's own error is raised."""

    async def error_of(name: str) -> PodleaseError | None:
        try:
            await sweep(name)
        except DatabaseError:
            raise
        except (NetworkError, InputError) as error:
            return error
        return None

    errors = await all_of(*map(error_of, names))
    return {name: error for name, error in zip(names, errors, strict=True) if error is not None}


def _unswept(
    failed: dict[str, PodleaseError], swept: list[str], report: ReapReport, *, dry_run: bool
) -> PodleaseError:
    """The error of a `reap` that left some providers out. Its type decides the exit code."""
    lines = _unchecked(failed)
    if swept:
        others = ",".join(swept)
        done = "would be deleted" if dry_run else "were deleted"
        count = sum(dry_run or each.confirmed for each in report.reaped)
        lines.append(
            f"Pods that {done} on {others}: {count}. `podlease reap --provider {others}` sweeps only there."
        )
    if left := [each for each in report.reaped if not (dry_run or each.confirmed)]:
        lines += [f"Pod {each.pod_id} of job {each.job_id} is NOT CONFIRMED GONE." for each in left]
        return ReleaseUnconfirmedError("\n".join(lines))
    is_outage = any(isinstance(error, NetworkError) for error in failed.values())
    return (NetworkError if is_outage else InputError)("\n".join(lines))


async def delete_stranger(context: Context, provider: str, pod_id: str) -> None:
    """Delete a pod that matches only by name. Raises `ReleaseUnconfirmedError` unless it is seen gone."""
    source = context.provider(provider)
    if any(
        pod.instance_id == pod_id for pod in (await reaper.sweep(context, source, dry_run=True)).strangers
    ):
        await source.terminate(pod_id)
    elif any(
        pod.instance_id == pod_id and pod.status != "terminated"
        for pod in (await source.listing.fresh()).pods
    ):
        raise NotFoundError(
            f"Pod {pod_id} was left alone: it has a lease here, or is not named like podlease's."
        )


async def find_by_name(
    names: list[str], provider_named: Callable[[str], GPUProvider]
) -> tuple[ReapReport, list[str]]:
    """The report of a controller without a database, to which every pod that is named like its own is a stranger.

    Beside it is a sentence for each provider that could not be asked. If none could, that is an error.
    """
    report = ReapReport()

    async def look(name: str) -> None:
        provider = provider_named(name)
        pods = (await provider.listing.fresh()).pods
        report.strangers += _strangers(name, [pod for pod in pods if reaper.has_our_name(provider, pod)])

    failed = await _on_each(names, look)
    if len(failed) == len(names):
        raise _unswept(failed, [], report, dry_run=True)
    return report, _unchecked(failed)


def _unchecked(failed: dict[str, PodleaseError]) -> list[str]:
    return [f"The pods on {name} were not checked: {error}" for name, error in failed.items()]


def _strangers(provider: str, pods: list[GPUInstance]) -> list[Stranger]:
    return [
        Stranger(
            provider=provider,
            pod_id=pod.instance_id,
            name=pod.name,
            gpu_type=pod.gpu_type,
            price_per_hour=pod.price_per_hour,
        )
        for pod in pods
    ]
