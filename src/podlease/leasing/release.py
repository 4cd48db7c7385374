"""Releases leases: deletes whatever carries the lease, until the provider confirms that nothing is left."""

import asyncio
from collections.abc import Mapping, Sequence

from podlease.errors import InputError, JobError, NetworkError, PodleaseError, ReleaseUnconfirmedError
from podlease.leasing.deadlines import LATE_POD_SECONDS
from podlease.leasing.instance import GPUInstance
from podlease.leasing.lease import Lease
from podlease.leasing.ledger import Ledger
from podlease.leasing.listing import Listing
from podlease.leasing.provider import Provider
from podlease.shared.backoff import pauses
from podlease.world import monotonic

# How long a pod whose agent has answered may still be missing from listings.
NEW_POD_SECONDS = 30.0
# How long to keep trying while the provider fails.
PATIENCE_SECONDS = 90.0
_QUIET_TRIES = 3
# Once a pod may exist, a refused key says as little about it as an outage does.
NO_ANSWER = (NetworkError, InputError, JobError)


def pods_of(listing: Listing, lease: Lease, ledger: Ledger) -> list[GPUInstance]:
    """The lease's pods in a listing. If the listing has news of them, such as an address, that is recorded."""
    pods = listing.of_lease(lease.id) or [
        pod for pod in listing.pods if pod.instance_id == lease.pod_id and pod.status != "terminated"
    ]
    if pods:
        moved = pods[0].instance_id == lease.pod_id and pods[0].url not in ("", lease.url)
        if moved or not lease.listed:
            lease.listed = True
            lease.bind(pods[0])
            ledger.update(lease)
    return pods


def absence_proves(provider: Provider, lease: Lease, now: float) -> bool:
    """Whether a listing that began at `now` and lacks the lease shows that its pod is gone, or never was."""
    if lease.listed or not provider.capabilities.listing_is_eventual:
        return True
    if lease.ready_at is not None:
        return now >= lease.ready_at + NEW_POD_SECONDS
    return now >= (lease.unclear_at or lease.asked_at) + LATE_POD_SECONDS


async def release_all(
    providers: Mapping[str, Provider], leases: Sequence[Lease], ledger: Ledger, reason: str
) -> None:
    """Release leases side by side. One that can't be confirmed does not hold the others up."""
    endings = await asyncio.gather(
        *(release(providers[lease.provider], lease, ledger, reason) for lease in leases),
        return_exceptions=True,
    )
    errors = [ending for ending in endings if ending is not None]
    # A bug outranks an outage, which outranks a release that is merely unconfirmed.
    for expected in (PodleaseError, ReleaseUnconfirmedError):
        for error in errors:
            if not isinstance(error, expected):
                raise error
    if errors:
        raise ReleaseUnconfirmedError(" ".join(map(str, errors)))


async def release(provider: Provider, lease: Lease, ledger: Ledger, reason: str) -> None:
    """Give the lease up and close it, or raise `ReleaseUnconfirmedError`."""
    ledger.releasing(lease, reason)
    deleted: set[str] = set()
    waited, problem = 0.0, "it is still listed"
    for tries, pause in enumerate(pauses(0.25, 5)):
        began = monotonic()
        try:
            if await try_release(provider, lease, ledger, deleted):
                return
            searching = not deleted and not absence_proves(provider, lease, provider.world.now())
        except NO_ANSWER as error:
            problem, searching = str(error), False
        if tries == _QUIET_TRIES:
            ledger.note(f"Not yet confirmed that {lease.describe()} is gone. Still checking.")
        if waited >= PATIENCE_SECONDS:
            reap = f"`podlease reap --provider {provider.name}`"
            advice = (
                f"It may still be billing ${lease.price_per_hour:.2f} an hour. Run {reap}, "
                "or delete it in the provider's console."
                if provider.capabilities.runs_image
                else f"It may still be running. Run {reap}."
            )
            raise ReleaseUnconfirmedError(
                f"Could not confirm that {lease.describe()} is gone: {problem.rstrip('.')}. {advice}"
            )
        await asyncio.sleep(pause)
        if not searching:
            # Time that this process spent suspended was no wait for the provider, hence the bound.
            waited += min(monotonic() - began, PATIENCE_SECONDS / 2)


async def try_release(provider: Provider, lease: Lease, ledger: Ledger, deleted: set[str]) -> bool:
    """Delete and look once, and say whether the lease is closed.

    `deleted` collects the pods whose deletion was accepted.
    """
    failure = None
    if lease.pod_id is not None and lease.pod_id not in deleted:
        try:
            await _delete(provider, lease, lease.pod_id, deleted)
        except NetworkError as error:  # it may have worked all the same, or the pod may have ended itself
            failure = error
    for _ in range(2):
        now = provider.world.now()
        pods = pods_of(await provider.listing_of(lease).fresh(), lease, ledger)
        if not pods and (deleted or absence_proves(provider, lease, now)):
            lease.listed = lease.listed or bool(deleted)
            ledger.close(lease)
            return True
        if pods and not deleted:
            lease.ended_at = None  # it has outlived whatever was expected of it
        if failure is not None:
            raise failure
        if not pods:
            break
        for pod in pods:
            await _delete(provider, lease, pod.instance_id, deleted)
    return False


async def _delete(provider: Provider, lease: Lease, pod_id: str, deleted: set[str]) -> None:
    if await provider.delete(pod_id):
        deleted.add(pod_id)
        lease.ended_at = provider.world.now()
