"""An installation's client of Temporal: its task queue, its jobs' workflows and its reaper's schedule."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import timedelta

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleIntervalSpec,
    ScheduleOverlapPolicy,
    SchedulePolicy,
    ScheduleSpec,
    WorkflowExecutionStatus,
)
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig, TelemetryFilter
from temporalio.service import RPCError, RPCStatusCode

from podlease.context import Context
from podlease.db.records import JobRecord
from podlease.errors import NetworkError
from podlease.runners.temporal.group_workflow import GroupCall, GroupWorkflow
from podlease.runners.temporal.login import Login, explain
from podlease.runners.temporal.workflow import REAP_LIMIT, TASK_TIMEOUT, JobInput, JobWorkflow, ReapWorkflow

REAP_EVERY = timedelta(seconds=20)
_CALL_SECONDS = 5


class TemporalError(NetworkError):
    """Temporal gave no usable answer, which says nothing about any workflow."""


def workflow_id(job: JobRecord) -> str:
    # With the key, since a database restored from a backup gives its ids out again.
    return f"podlease-j{job.id}-{job.key}"


class Temporal:
    """A client of Temporal that connects when first used, and again after a failure."""

    def __init__(self, context: Context, address: str) -> None:
        self._db = context.db
        self.address, self.namespace = address, context.settings.temporal_namespace
        self.task_queue = f"podlease-{self._db.installation.id()}"
        self.schedule_id = f"{self.task_queue}-reaper"
        # The embedded server takes neither, whatever the environment holds for other programs.
        self._login = Login.of(context.settings) if context.settings.temporal_address else Login()
        self._client: Client | None = None

    @contextlib.asynccontextmanager
    async def calling(self) -> AsyncIterator[Client]:
        """For one call, bounded in time."""
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                self._client = self._client or await self._connect()
                yield self._client
        except (RPCError, TimeoutError) as error:
            cause = str(error) or f"no answer in {_CALL_SECONDS} s"
            raise TemporalError(f"Temporal at {self.address} failed: {cause}") from error

    async def check(self) -> Client:
        async with self.calling() as client:
            request = DescribeNamespaceRequest(namespace=self.namespace)
            await client.workflow_service.describe_namespace(request)
        return client

    async def start(self, job_id: int) -> None:
        """Safe to repeat, from anywhere: a job has one workflow."""
        job = self._db.jobs.get(job_id)
        run: Callable[..., Awaitable[None]] = GroupWorkflow.run if job.group_kind else JobWorkflow.run
        params = self._db.jobs.definition(job_id).params
        with contextlib.suppress(WorkflowAlreadyStartedError):
            async with self.calling() as client:
                await client.start_workflow(
                    run,
                    GroupCall(job_id) if job.group_kind else JobInput.of(job_id, params),
                    id=workflow_id(job),
                    task_queue=self.task_queue,
                    task_timeout=TASK_TIMEOUT,
                    id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                )
        self._db.workflows.mark_started(job_id)

    async def start_stored(self) -> None:
        for job_id in self._db.workflows.unstarted():
            await self.start(job_id)

    async def status(self, job: JobRecord) -> WorkflowExecutionStatus | None:
        """None if Temporal says that it has no such workflow."""
        async with self.calling() as client:
            try:
                return (await client.get_workflow_handle(workflow_id(job)).describe()).status
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise
        return None

    async def schedule_reaper(self) -> None:
        action = ScheduleActionStartWorkflow(
            ReapWorkflow.run,
            id=self.schedule_id,
            task_queue=self.task_queue,
            execution_timeout=REAP_LIMIT,
            task_timeout=TASK_TIMEOUT,
        )
        spec = ScheduleSpec(intervals=[ScheduleIntervalSpec(every=REAP_EVERY)])
        policy = SchedulePolicy(overlap=ScheduleOverlapPolicy.SKIP, catchup_window=REAP_EVERY)
        with contextlib.suppress(ScheduleAlreadyRunningError):
            async with self.calling() as client:
                await client.create_schedule(
                    self.schedule_id, Schedule(action, spec, policy), trigger_immediately=True
                )

    async def _connect(self) -> Client:
        login = self._login
        try:
            return await Client.connect(
                self.address,
                namespace=self.namespace,
                tls=login.tls,
                api_key=login.api_key,
                runtime=_runtime(),
            )
        except RuntimeError as error:
            raise TemporalError(f"Temporal at {self.address} {explain(error)}.") from error


@functools.cache
def _runtime() -> Runtime:
    """One whose own log goes through Python's, and so comes out as JSON."""
    forwarding = LogForwardingConfig(logging.getLogger("temporalio.core"))
    wanted = TelemetryFilter(core_level="ERROR", other_level="ERROR")
    return Runtime(telemetry=TelemetryConfig(logging=LoggingConfig(wanted, forwarding)))
