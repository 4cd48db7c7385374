"""Plans a group: every member is checked as an ordinary job is, before anything is rented."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from podlease.context import Context
from podlease.db.records import GroupDefinition
from podlease.errors import InputError
from podlease.estimate.forecast import Estimate
from podlease.estimate.totals import total_estimate
from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.pack import Inputs
from podlease.lifecycle.planning.model_needs import KnownModels
from podlease.lifecycle.planning.plan import Plan
from podlease.lifecycle.planning.planner import plan_job, refuse_provider_keys
from podlease.lifecycle.planning.resume import check_resume
from podlease.locations.gathering import pin_files
from podlease.locations.sources import Sources


@dataclass
class Planner:
    """A request to plan a job that is a group, with what its members' plans have in common."""

    context: Context
    sources: Sources
    job_file: JobFile
    inputs: Inputs
    packed: Path | None
    secrets: Mapping[str, str]
    provider_name: str | None = None
    resume: int | None = None
    changed: bool = False
    on_server: bool = False
    reuse: int | None = None
    _models: KnownModels = field(default_factory=dict, init=False)
    _alike: dict[tuple[str, str | None], Plan] = field(default_factory=dict, init=False)

    async def whole(self) -> Plan:
        """The job's plan as if it ran on one pod."""
        plan = await plan_job(
            self.context,
            self.job_file,
            await pin_files(self.sources, self.job_file, self.inputs),
            self.secrets,
            provider_name=self.provider_name,
            resume=self.resume,
            changed=self.changed,
            reuse=self.reuse,
            packed=self.packed,
            on_server=self.on_server,
        )
        return replace(plan, packed=self.packed)

    async def member(
        self, job_file: JobFile, inputs: Inputs, packed: Path | None, *, resume: int | None = None
    ) -> Plan:
        """A member's plan, with its model pinned to the commit that all members get."""
        if self.reuse is not None:
            raise InputError(
                "--reuse is for one batch, and this job has several members. Run each by itself."
            )
        spec = job_file.spec
        refuse_provider_keys(self.context, job_file, self.secrets)
        inputs = await pin_files(self.sources, job_file, inputs)
        # No offer or estimate depends on these three, and they are what most sweeps vary.
        likeness = (spec.model_dump_json(exclude={"env", "run", "name"}), inputs.sha256)
        if likeness not in self._alike:
            self._alike[likeness] = await plan_job(
                self.context,
                job_file,
                inputs,
                self.secrets,
                provider_name=self.provider_name,
                on_server=self.on_server,
                known_models=self._models,
            )
        plan = self._alike[likeness]
        definition, notes = plan.definition, plan.notes
        own = {"env": spec.env, "command": spec.run, "name": spec.name or spec.engine}
        own["revision"] = definition.model_commit or definition.params.revision
        params = definition.params.model_copy(update=own)
        definition = definition.model_copy(update={"params": params, "parameters": job_file.parameters})
        if resume is not None:
            resumption = await check_resume(self.context, resume, definition, inputs, changed=self.changed)
            definition = definition.model_copy(update={"resume": resumption.prefix})
        return replace(plan, definition=definition, packed=packed, resumed_from=resume, notes=notes)

    def parent(self, kind: str, members: Sequence[Plan], pods: int, notes: Sequence[str] = ()) -> Plan:
        """The plan of the parent, which shows the sum of its members' and the offers of the first."""
        to_run = [member for member in members if not member.is_done]
        first, budget = (to_run or members)[0], self.job_file.spec.budget
        pods = max(min(pods, len(to_run)), 1)
        estimate = total_estimate([member.estimate for member in to_run], pods, budget)
        if estimate is not None and pods > 1 and (rented := _if_all_rent(to_run, pods)) is not None:
            estimate = estimate.model_copy(update={"usd_high": rented.usd_high})
            notes = [
                *notes,
                f"Members that find no free machine rent a pod. If all of them do, they cost about ${rented.usd:.2f}.",
            ]
        group = GroupDefinition(
            kind=kind,
            pods=pods,
            members=len(members),
            worst_case_usd=sum(member.worst_case_usd for member in to_run),
            estimate=estimate,
        )
        models = {member.definition.params.model for member in members}
        shown = {"name": self.job_file.spec.name or self.job_file.spec.engine}
        params = first.definition.params.model_copy(
            update=shown | ({} if len(models) == 1 else {"model": None})
        )
        own = {"group": group, "parameters": self.job_file.parameters, "resume": None, "forecast": None}
        warnings = [warning for member in to_run for warning in member.warnings]
        if estimate is not None and budget is not None and estimate.usd > budget:
            warnings.append(
                f"The members are expected to cost ${estimate.usd:.2f} together, over the `budget` of "
                f"${budget:.2f}, so not all of them will finish. Raise it."
            )
        return replace(
            first,
            definition=first.definition.model_copy(update={"params": params, **own}),
            inputs=self.inputs,
            packed=self.packed,
            notes=list(dict.fromkeys([*notes, *(note for member in members for note in member.notes)])),
            warnings=list(dict.fromkeys(warnings)),
            suggestions=[],
            resumed_from=self.resume,
            changed=self.changed,
            members=list(members),
            is_done=False,
        )


def _if_all_rent(members: Sequence[Plan], pods: int) -> Estimate | None:
    """The members' estimate with no free machine left. It is None unless that would make one of them pay."""
    offered = [member for member in members if member.ranking.accepted]
    if all(member.first_paid_choice == member.ranking.first_choice for member in offered):
        return None
    return total_estimate([member.estimate_for(member.first_paid_choice) for member in offered], pods, None)
