"""The kinds of group, and which of them a job asks for."""

from podlease.engines.replicator import Replicator
from podlease.errors import InputError
from podlease.jobs.file.load import JobFile
from podlease.lifecycle.groups.kind import GroupKind
from podlease.lifecycle.groups.replicates import Replicates
from podlease.lifecycle.groups.sharded.kind import ShardedBatch
from podlease.lifecycle.groups.sweep import Sweep

# The first that applies to a job is its kind.
KINDS: dict[str, GroupKind] = {
    kind.name: kind
    for kind in (
        Sweep(),
        ShardedBatch(),
        Replicates(),
    )
}


def kind_for(job_file: JobFile) -> GroupKind | None:
    """The job's kind of group, or None for a job that runs alone."""
    spec = job_file.spec
    kind = next((kind for kind in KINDS.values() if kind.applies_to(spec)), None)
    if kind is None and spec.pods not in (None, 1, "auto"):
        more = "a `sweep` or `replicates`" if isinstance(spec.engine_kind, Replicator) else "a `sweep`"
        problem = (
            f"pods: this `{spec.engine}` job has nothing to spread over pods. Add {more}, or remove `pods`."
        )
        raise InputError.at(job_file.where("pods"), ("pods",), problem)
    return kind
