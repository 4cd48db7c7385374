"""The service's side of the durable runner, which hands a server's jobs to Temporal."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace

from sqlalchemy.exc import IntegrityError

from podlease.concurrency import in_background
from podlease.context import Context
from podlease.db.admission import Limits
from podlease.db.records import JobRecord
from podlease.db.user_budget import OverBudgetError
from podlease.errors import InputError, NetworkError, SupersededError
from podlease.lifecycle.groups.abandoned import settle_group
from podlease.lifecycle.planning.plan import Plan
from podlease.lifecycle.planning.submit import submit
from podlease.lifecycle.story import CANCELLED
from podlease.runners import json_logging
from podlease.runners.temporal.background import background_tasks
from podlease.runners.temporal.client import Temporal
from podlease.runners.temporal.dev_server import embedded_temporal
from podlease.runners.temporal.vault import Vault
from podlease.runners.temporal.worker import run_worker, work
from podlease.service.runner import Idempotency

__all__ = ["DurableRunner", "IdempotencyConflictError", "open_durable_runner", "run_worker"]

log = logging.getLogger(__name__)

# This is the longest that a request waits for what can also be done after it.
_PROMPT_SECONDS = 1


class IdempotencyConflictError(InputError):
    """The key has been used for a different request."""


@contextlib.asynccontextmanager
async def open_durable_runner(context: Context, *, embedded: bool) -> AsyncIterator["DurableRunner"]:
    """Start the runner. With `embedded`, Temporal and a worker run here; otherwise it need not be up yet."""
    settings, db = context.settings, context.db
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(json_logging.hiding(json_logging.keys_of(settings)))
        if embedded:
            address = await stack.enter_async_context(embedded_temporal(settings))
        elif (address := settings.temporal_address or "") == "":
            raise InputError("Set TEMPORAL_ADDRESS to the Temporal server's host:port.")
        # A server may not replace the key with one that it made itself, since other workers would lack that.
        vault = Vault(settings, db, may_change_key=embedded or settings.secret_key is not None)
        db.installation.set_limits(Limits(pods=settings.max_pods, usd_per_hour=settings.max_usd_per_hour))
        temporal = Temporal(context, address)
        await stack.enter_async_context(background_tasks(context, temporal, has_local_pods=embedded))
        if embedded:
            await stack.enter_async_context(in_background(work(context, temporal, vault)))
        yield DurableRunner(context, temporal, vault)


class DurableRunner:
    """The `JobRunner` of a server."""

    on_server = True

    def __init__(self, context: Context, temporal: Temporal, vault: Vault) -> None:
        self._context, self._db, self._vault = context, context.db, vault
        self.temporal = temporal

    def replayed(self, idempotency: Idempotency | None) -> int | None:
        """The job that an earlier request with this key made."""
        if idempotency is None:
            return None
        earlier = self._db.workflows.earlier_request(_digest(idempotency.key))
        if earlier is not None and earlier.request_digest != idempotency.request_digest:
            raise IdempotencyConflictError(
                f"This Idempotency-Key made job {earlier.job_id}, from a different request. "
                "Use a new key for a new job."
            )
        return None if earlier is None else earlier.job_id

    async def submit(self, plan: Plan, secrets: Mapping[str, str], idempotency: Idempotency | None) -> int:
        """Store the job, and start its workflow now or when Temporal is back."""
        if (earlier := self.replayed(idempotency)) is not None:
            return earlier
        plan = _within(plan, self._context.settings.max_usd_per_hour)
        names = plan.definition.params.secrets
        if unset := [name for name in names if name not in secrets]:
            raise InputError(f"The job names the secrets {', '.join(unset)}, but came without their values.")
        try:
            job_id = await submit(
                self._context,
                plan,
                plan.packed,
                runner="temporal",
                idempotency_key=None if idempotency is None else _digest(idempotency.key),
                request_digest=None if idempotency is None else idempotency.request_digest,
                sealed_secrets=self._vault.seal({name: secrets[name] for name in names}),
            )
        except (
            IntegrityError,
            OverBudgetError,
        ):  # Another request may have come with the same key meanwhile.
            if (earlier := self.replayed(idempotency)) is None:
                raise
            return earlier
        log.info("Job submitted", extra={"job_id": job_id})
        with contextlib.suppress(NetworkError, TimeoutError):
            async with asyncio.timeout(_PROMPT_SECONDS):
                await self.temporal.start(job_id)
        return job_id

    async def cancel(self, job: JobRecord) -> None:
        """Ask the job to end. The request is kept in the database, where whoever drives the job sees it."""
        if job.ended or job.cancel_asked_at is not None:
            return
        log.info("Job cancelled", extra={"job_id": job.id})
        is_alone = job.runner == "temporal" and job.group_kind is None
        if is_alone and self._db.jobs.end_if_unrented(job.id, CANCELLED):
            with contextlib.suppress(NetworkError, TimeoutError):
                async with asyncio.timeout(_PROMPT_SECONDS):
                    await self._context.files.tidy(job.key, None)
        else:
            self._db.jobs.ask_cancel(job.id)
            if job.group_kind is not None and job.epoch == 0:  # No worker has it, and there may be none.
                with contextlib.suppress(NetworkError, SupersededError):
                    await settle_group(self._context, job, CANCELLED)

    async def check(self) -> None:
        """Raises `NetworkError` if Temporal fails."""
        await self.temporal.check()


def _within(plan: Plan, usd_per_hour: float | None) -> Plan:
    """The plan without the offers that the limit could never make room for."""
    plan.require_offer()
    plan = replace(plan, members=[_within(member, usd_per_hour) for member in plan.members])
    params, demand = plan.definition.params, plan.definition.demand
    if usd_per_hour is None or params.max_price <= usd_per_hour or not plan.definition.needs_pod:
        return plan
    fitting = [
        each for each in plan.ranking.accepted if Limits(None, usd_per_hour).allow(1, each.price_per_hour)
    ]
    if not fitting:
        cheapest = min(offer.price_per_hour for offer in plan.ranking.accepted)
        raise InputError(
            f"The cheapest pod that fits the job costs ${cheapest:.2f} an hour, and this server allows "
            f"${usd_per_hour:.2f} for all pods together (PODLEASE_MAX_USD_PER_HOUR). Ask for a cheaper GPU."
        )
    capped = {"max_price": usd_per_hour}
    definition = plan.definition.model_copy(
        update={"params": params.model_copy(update=capped), "demand": demand.model_copy(update=capped)}
    )
    return replace(plan, definition=definition, ranking=replace(plan.ranking, accepted=fitting))


def _digest(idempotency_key: str) -> str:
    """The key's SHA-256, which fits an index whatever the key's length and content."""
    return hashlib.sha256(idempotency_key.encode(errors="surrogatepass")).hexdigest()
