"""`doctor --live`: a job of its own rents the cheapest pod, puts it to the proofs, and releases it."""

import asyncio
import contextlib
import math
from pathlib import Path
from typing import Self

from podlease.backends.follow import require_released
from podlease.concurrency import uninterrupted
from podlease.context import Context
from podlease.db.reports.jobs import job_view
from podlease.doctor import proofs
from podlease.doctor.finding import Finding, unforeseen
from podlease.errors import (
    FaultError,
    InputError,
    JobError,
    NetworkError,
    PodleaseError,
    ReleaseUnconfirmedError,
    SupersededError,
)
from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.pack import Inputs
from podlease.jobs.views import Job
from podlease.leasing.ledger import MemoryLedger
from podlease.lifecycle import orders
from podlease.lifecycle.driver import Driver
from podlease.lifecycle.planning.plan import Plan
from podlease.lifecycle.planning.planner import plan_job
from podlease.lifecycle.planning.submit import submit
from podlease.lifecycle.pod_link.session import PodSession
from podlease.lifecycle.story import CANCELLED
from podlease.market.offer import is_over
from podlease.providers import GPUProvider, LocalProvider
from podlease.providers.registry import PROVIDERS, account_providers, provider_names
from podlease.settings import Settings
from podlease.shared.messages import Result
from podlease.shared.reasons import Reason

STEPS = ("rent", "boot", "proxy", "hardware", "self-deletion", "clean-up")
# The budget pays for this long at the highest price allowed: the boot allowance, and time for the proofs.
BUDGET_SECONDS = 900
# The cheapest offers are the likeliest to be sold out.
_OFFERS = 5
_WATCHDOGS = {"lease": 120, "unreachable": 60, "swaps": 0}
# Stored with the job from the start. So whoever finds it without its driver ends it, and runs nothing.
_ABANDONED = Result(CANCELLED.reason, "`podlease doctor --live` ended before its trial did.")
_TAKES_NO_GPU = Finding("not_checked", "The trial takes no GPU on a machine of your own.")


def trial_providers(settings: Settings) -> list[type[GPUProvider]]:
    """The providers that the settings name, this machine apart. With none, it is one that needs an account."""
    named = [PROVIDERS[name] for name in provider_names(settings.provider) if name in PROVIDERS]
    elsewhere = [each for each in named if each is not LocalProvider]
    return elsewhere or [min(account_providers(), key=lambda each: not each.is_configured(settings))]


async def plan_trial(context: Context, name: str) -> Plan:
    """A job that may rent any of the provider's cheapest offers, with a budget of a few minutes."""
    provider = context.provider(name)
    # A machine of the user's has its GPUs checked without a pod, and they may all be busy.
    gpu = "cheapest" if provider.capabilities.runs_image else "none"

    async def plan(**limits: float) -> Plan:
        job = {"name": "doctor --live", "run": "true", "gpu": gpu, "watchdogs": _WATCHDOGS, **limits}
        nothing = Inputs(None, 0, [], [], None)
        return await plan_job(context, JobFile.of(job, "."), nothing, {}, provider_name=provider.name)

    unlimited = await plan()
    if not provider.capabilities.runs_image:
        return unlimited
    if not (offers := unlimited.ranking.accepted):
        raise InputError(
            f"No offer of {provider.title}'s can run the stock image. `podlease offers` lists them."
        )
    likely = [offer for offer in offers if offer.in_stock] or offers
    price = max(offer.price_per_hour for offer in likely[:_OFFERS])
    usd = price * BUDGET_SECONDS / 3600 + max(offer.traffic_usd for offer in likely[:_OFFERS])
    return await plan(max_price=price, budget=math.ceil(round(usd * 100, 6)) / 100)


async def submit_trial(context: Context, plan: Plan) -> int:
    return await submit(context, plan, Path(), runner="direct", result=_ABANDONED)


class Trial:
    """Drives the trial's job. However `run` ends, `findings` then has every step, and `job` the job if readable."""

    def __init__(self, context: Context, job_id: int, driver: Driver) -> None:
        self._db, self._id, self._driver = context.db, job_id, driver
        self._provider = context.provider(self._db.jobs.get(job_id).provider)
        self._definition = self._db.jobs.definition(job_id)
        self._steps, self._ledger = driver.steps, driver.steps.ledger
        self._step = STEPS[0]
        self.findings = dict.fromkeys(STEPS, Finding("not_checked", "The trial did not get this far."))
        self.job: Job | None = None
        self.cancelled = False

    @classmethod
    async def take(cls, context: Context, job_id: int) -> Self:
        return cls(context, job_id, await Driver.take(context, job_id, {}))

    async def run(self) -> None:
        try:
            await self._driver.supervise(self._prove())
        except asyncio.CancelledError:
            self.cancelled = True
            raise
        except PodleaseError as error:
            self.cancelled = isinstance(error, JobError) and error.reason == Reason.CANCELLED
            if not self.cancelled:
                self.findings[self._step] = self._explained(error)
        except Exception as error:  # the pod must be released, and reported, all the same
            self.findings[self._step] = unforeseen(error)
        finally:
            await uninterrupted(self._end())

    async def _prove(self) -> None:
        db, ledger, found = self._db, self._ledger, self.findings
        db.jobs.set_status(self._id, ledger.epoch, "provisioning")
        try:
            await self._provider.provision(orders.provider_config(self._id, self._definition, []), ledger)
        finally:
            self._note_rental()
        record = db.leases.of_job(self._id)[-1]
        took = self._provider.world.now() - record.asked_at
        is_rented = self._provider.capabilities.runs_image
        where = self._definition.params.image if is_rented else record.data_center
        found["boot"] = Finding("ok", f"The agent answered on {where} after {took:.0f} s.")
        self._step = "proxy"
        db.jobs.set_status(self._id, ledger.epoch, "starting")
        session = PodSession(self._provider, ledger, record, self._definition.params)
        found["proxy"] = await proofs.prove_proxy(self._provider, session)
        self._step = "hardware"
        report = await session.call(session.agent.host)
        ledger.record(record, lambda lease: lease.record_host_check(report, passed=False))
        found["hardware"] = proofs.prove_hardware(report, session) if is_rented else _TAKES_NO_GPU
        self._step = "self-deletion"
        found["self-deletion"] = await proofs.prove_self_deletion(self._provider, session, ledger, report)

    def _note_rental(self) -> None:
        lease = self._ledger.opened[-1] if self._ledger.opened else None
        ceiling = self._definition.params.max_price  # a pod that billed more was given back at once
        if lease is not None and lease.pod_id is not None and not is_over(lease.price_per_hour, ceiling):
            where = ", ".join(filter(None, (lease.gpu_type, lease.cloud, lease.data_center)))
            rented = f"Pod {lease.pod_id}: {where}, ${lease.price_per_hour:.2f} an hour."
            self.findings["rent"], self._step = Finding("ok", rented), "boot"

    def _explained(self, error: PodleaseError) -> Finding:
        provider = self._provider
        if (
            isinstance(error, FaultError) and error.reason == Reason.NO_CAPACITY
        ):  # its advice is for a job file
            return Finding.failed(
                JobError(error.reason, "None of the cheapest offers could be rented"),
                f"`podlease logs {self._id}` has {provider.title}'s answers. If they are about stock, try again later; "
                f"if about access, give {provider.variables.key or 'your account'} permission to write pods.",
            )
        if self._step == "boot":
            mend = (
                "Try again for another host. If the system log shows a started container, "
                f"check {proofs.channel_setting(provider)}."
            )
            return Finding("failed", f"{error}\n{mend}", error)
        if isinstance(error, FaultError) and error.reason == Reason.LEASE_EXPIRED:  # likewise
            error = JobError(error.reason, "The pod ended before it was told to")
        return Finding.failed(error, "" if self._step == "rent" else "Try again.")

    def _result(self) -> Result:
        if self.cancelled:
            return CANCELLED
        failures = [f"{name}: {each.message}" for name, each in self.findings.items() if each.error]
        return Result(Reason.TRIAL_FAILED, "\n".join(failures)) if failures else Result()

    async def _end(self) -> None:
        result = self._result()
        try:
            with contextlib.suppress(SupersededError):  # the new driver releases the pod
                await self._steps.release(result, final=True)
                await self._steps.close(result)
            self.job = job_view(self._db, self._id)
            require_released(self.job.model_copy(update={"status": "failed"}))  # also if taken over
        except ReleaseUnconfirmedError as error:
            self.findings["clean-up"] = Finding.failed(error)
        except Exception as error:
            self.findings["clean-up"] = await self._release_unrecorded(error)
        else:
            left = (
                f"{self._provider.title} confirms that no pod of the trial is left."
                if self.job.pods
                else "Nothing was rented."
            )
            self.findings["clean-up"] = Finding("ok", left)

    async def _release_unrecorded(self, cause: Exception) -> Finding:
        try:
            await self._provider.release(self._ledger.opened, MemoryLedger(), Reason.ERROR)
        except ReleaseUnconfirmedError as error:
            return Finding.failed(error)
        return Finding.failed(
            NetworkError(f"No pod of the trial is left, but that could not be recorded: {cause}"),
            "Run `podlease reap` once the database is back.",
        )
