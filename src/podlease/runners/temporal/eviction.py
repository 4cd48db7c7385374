"""Ends the workflows that a stopped worker still holds in memory, which the SDK leaves to the garbage collector.

That would run each story's `finally` wherever it happened to be, even inside another job's workflow, which
would then schedule this job's teardown as its own.
"""

from weakref import WeakSet

from temporalio.bridge.proto.workflow_activation import (
    RemoveFromCache,
    WorkflowActivation,
    WorkflowActivationJob,
)
from temporalio.worker import UnsandboxedWorkflowRunner, WorkflowInstance, WorkflowInstanceDetails


class EvictingRunner(UnsandboxedWorkflowRunner):
    """The sandbox would import podlease anew for each job. Replayed histories guard determinism instead."""

    def __init__(self) -> None:
        self._instances = WeakSet[WorkflowInstance]()

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        self._instances.add(instance := super().create_instance(det))
        return instance

    def evict_all(self) -> None:
        """Tells Temporal nothing. Each workflow is an event loop of its own, so this needs a thread."""
        eviction = WorkflowActivation(jobs=[WorkflowActivationJob(remove_from_cache=RemoveFromCache())])
        for instance in list(self._instances):
            instance.activate(eviction)
