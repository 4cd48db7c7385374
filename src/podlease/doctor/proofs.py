"""What only a rented pod can show: the proxy, its hardware, and that it deletes itself."""

import asyncio
import contextlib

import httpx

from podlease.doctor.finding import Finding, sentence
from podlease.errors import HostError, NetworkError, PodleaseError
from podlease.leasing.agent_client import CALL_SECONDS
from podlease.leasing.release import NO_ANSWER, pods_of
from podlease.lifecycle.pod_link.host_check import host_problems
from podlease.lifecycle.pod_link.session import PodSession
from podlease.lifecycle.sql_ledger import SqlLedger
from podlease.market import properties as names
from podlease.providers import GPUProvider
from podlease.shared.messages import GPU_COUNT, PIECE_BYTES, POD_HEADER, HostReport, LeaseTerms
from podlease.shared.reasons import Reason
from podlease.world import monotonic

# The deadline that the pod is given, and how long it then has to vanish.
LAST_SECONDS = 3
VANISH_SECONDS = 60

_ON_YOUR_OWN = (
    "podlease still deletes every pod itself, but one whose controller has died stays until "
    "`podlease reap` runs. Run that from a timer, or use `podlease serve`."
)


def channel_setting(provider: GPUProvider) -> str:
    """What a user should check when the way to a pod is at fault."""
    return provider.variables.channel_url or "the network between this machine and the pod"


async def prove_proxy(provider: GPUProvider, session: PodSession) -> Finding:
    """Whether the channel reaches the pod, the pod wants its token, and a whole piece of a file arrives."""

    async def without_token() -> int:
        channel = await provider.channel(session.lease)
        try:
            async with asyncio.timeout(CALL_SECONDS):
                answer = await channel.http.get(f"{channel.url}/health")
        except httpx.HTTPError as error:
            raise NetworkError(f"the pod did not answer ({type(error).__name__})") from error
        if answer.headers.get(POD_HEADER) != session.lease.id:
            raise NetworkError(f"the proxy answered {answer.status_code} in the pod's place")
        return answer.status_code

    if (status := await session.call(without_token)) != 401:
        opened = PodleaseError(f"A request without the pod's token got {status}, not 401")
        return Finding.failed(opened, f"Send no secrets to pods, and check {channel_setting(provider)}.")
    found, size = (
        f"{session.lease.url} reaches the pod, which wants its token.",
        f"{PIECE_BYTES // 2**20} MiB",
    )
    piece, problem = provider.world.rng.randbytes(PIECE_BYTES), ""
    for _ in range(2):
        try:
            await session.agent.install(piece)  # a running agent checks the digest, and keeps nothing
            return Finding("ok", f"{found} A piece of {size}, as files move in, arrived whole.")
        except NetworkError as error:
            problem = str(error)
    return Finding(
        "warning",
        f"{found} But a piece of {size} did not arrive in {CALL_SECONDS:.0f} s: {problem}. "
        "Large `files` may fail. Try again from a faster line.",
    )


def prove_hardware(report: HostReport, session: PodSession) -> Finding:
    # Whether the pod reaches the API is the next proof's business.
    hardware = HostReport(report.properties, report.free_disk_bytes)
    if problems := host_problems(hardware, session.lease.agreement, 0):
        return Finding.failed(
            HostError(Reason.BAD_HOST, "; ".join(problems)),
            "A job would swap this pod. Try again: if other hosts fail too, report it with this output.",
        )
    found = report.properties
    # A job lets pass what could not be measured. Here that would be a proof of nothing.
    wanted = {names.MODEL: "model", names.MEMORY: "memory", names.CUDA_VERSION: "CUDA version"}
    if unread := [label for name, label in wanted.items() if found.get(name) is None]:
        blind = f"The probe could not read the GPU's {' or '.join(unread)}, so jobs can't check that."
        return Finding("warning", f"{blind} Try again for another host.")
    gpu = f"{found.get(GPU_COUNT, 1)} × {found[names.MODEL]}, {found[names.MEMORY]} GiB"
    return Finding("ok", f"The pod has {gpu}, CUDA {found[names.CUDA_VERSION]}, as agreed.")


async def prove_self_deletion(
    provider: GPUProvider, session: PodSession, ledger: SqlLedger, report: HostReport
) -> Finding:
    async def listed_as() -> str:
        pods = pods_of(await provider.listing_of(session.lease).fresh(), session.lease, ledger)
        return pods[0].status if pods else "absent"

    async def wait_for(*wanted: str, in_a_row: int) -> str:
        """The pod's state in the listings, once it is a wanted one or the time is up."""
        give_up, seen = monotonic() + VANISH_SECONDS, list[str]()
        while not any(seen[-in_a_row:] == [state] * in_a_row for state in wanted):
            if monotonic() >= give_up and (not seen or seen[-1] not in wanted):
                break
            state = "unknown"
            with contextlib.suppress(*NO_ANSWER):
                state = await listed_as()
            seen.append(state)
            await asyncio.sleep(0.5)
        return seen[-1]

    # Only a pod that the listing has shown can be seen to leave it.
    if await wait_for("running", in_a_row=1) != "running":
        return Finding.failed(
            NetworkError(f"Not proved: {provider.title} did not list the pod as running"), "Try again."
        )
    ledger.note(f"giving the pod a deadline of {LAST_SECONDS} s, and watching the listing")
    await session.call(lambda: session.agent.set_terms(LeaseTerms(LAST_SECONDS, "timeout", LAST_SECONDS, 0)))
    await asyncio.sleep(LAST_SECONDS)
    state = await wait_for("absent", "stopped", in_a_row=2)
    ledger.check_driver()  # or the deletion may be another controller's
    if state == "absent":
        return Finding("ok", "At its deadline the pod deleted itself, with no request from this machine.")
    if state == "unknown":
        return Finding.failed(
            NetworkError(f"Not proved: {provider.title} stopped listing the pods"), "Try again."
        )
    if state == "stopped":
        what = "The pod could not delete itself, and stopped instead. That ends the GPU's billing."
    else:
        what = f"The pod DID NOT delete or stop itself in {VANISH_SECONDS} s, and would have billed on."
    if report.api_error is not None:
        what += f" It can't reach {provider.title}'s API: {sentence(report.api_error[:300])}"
    elif report.api_status in (401, 403):
        what += f" {provider.title} refuses the pod's own key ({report.api_status})."
    return Finding.failed(PodleaseError(what), _ON_YOUR_OWN)
