"""Whether a job may go on from an earlier job's checkpoint, and what differs between the two."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from podlease.context import Context
from podlease.db.records import JobDefinition, JobRecord
from podlease.db.reports.jobs import job_view, job_views
from podlease.engines.answer_reuse import AnswerReuser
from podlease.engines.registry import ENGINES
from podlease.engines.table import table_inputs
from podlease.errors import InputError
from podlease.jobs.inputs.pack import Inputs
from podlease.jobs.resolved import SimParams
from podlease.lifecycle.delivery import outputs_among
from podlease.lifecycle.failed_rows import row_counts
from podlease.shared.formatting import some_of
from podlease.shared.input_folder import INPUT_FOLDER, MODEL_FOLDER
from podlease.shared.reasons import Reason
from podlease.storage.job_files import job_prefix
from podlease.storage.objects import ObjectStore

_DIGESTS = "input-digests.json"
_ASK_AGAIN = "ask_failed_again"
# The artifacts of this many of the newest jobs are known for what they are among the inputs.
_LATER_JOBS = 50
# The user's own engine decides what these mean for its checkpoint, so a change is only pointed out.
_NOTED = {"command": "run", "setup": "setup", "env": "env"}


@dataclass(frozen=True)
class Resumption:
    """The storage prefix of the snapshot to start from, if there is one, and what to tell the user."""

    prefix: str | None
    notes: list[str]
    asks_failed_again: bool = False
    needs_pod: bool = True

    def applied_to(self, definition: JobDefinition) -> JobDefinition:
        if not self.needs_pod:
            definition = definition.model_copy(update={"forecast": None})
        params = definition.params
        if self.asks_failed_again:
            params = params.model_copy(update={"engine_config": params.engine_config | {_ASK_AGAIN: True}})
        return definition.model_copy(
            update={"params": params, "resume": self.prefix, "needs_pod": self.needs_pod}
        )


async def store_digests(storage: ObjectStore, key: str, inputs: Inputs) -> None:
    """Keep the digest of each input, which outlives the archive, so that a resume can name what differs."""
    await storage.write(job_prefix(key) + _DIGESTS, json.dumps(inputs.digests).encode())


async def check_resume(
    context: Context, job_id: int, after: JobDefinition, inputs: Inputs, *, changed: bool
) -> Resumption:
    """Raise `InputError` unless the job fits the checkpoint of job `job_id`, or `changed` lets it differ."""
    job, before = context.db.jobs.get(job_id), context.db.jobs.definition(job_id)
    if not job.ended:
        raise InputError(
            f"Job {job_id} has not ended. Follow it with `podlease attach {job_id}`, or cancel it."
        )
    if before.group is not None and before.group.rows is None:
        raise InputError(
            f"Job {job_id} is a group ({before.group.kind}), and this job is not. Resume it with the same job "
            f"file, or resume one of its members, which `podlease status {job_id}` lists."
        )
    kind, same_engine = ENGINES[after.params.engine], before.params.engine == after.params.engine
    fields = list(_changed_fields(before, after))
    files = await _changed_files(context, job, before, inputs, config_differs=bool(fields))
    files += _changed_locations(before, after)
    differences = " and ".join([*files, *fields])
    what = f"{differences} {'have' if len(files) + len(fields) > 1 else 'has'} changed"
    may_differ = same_engine and kind.resumes_when_changed
    if differences and not may_differ:
        reuse = (
            f" --reuse {job_id} takes its answers to the requests that are unchanged."
            if same_engine and isinstance(kind, AnswerReuser)
            else ""
        )
        raise InputError(
            f"Job {job_id} can't be resumed, as {what} since: its checkpoint would not fit"
            f"{', even with --changed' if changed else ''}. Undo the change, or run the job afresh "
            f"without --resume.{reuse}"
        )
    if differences and not changed:
        raise InputError(
            f"Job {job_id} was not resumed, as {what} since. If its checkpoint still fits, add --changed. "
            "Otherwise undo the change, or run the job afresh without --resume."
        )
    notes = [f"Resuming job {job_id}, although {what}."] if differences else []
    others = [
        f"`{key}`"
        for name, key in _NOTED.items()
        if getattr(before.params, name) != getattr(after.params, name)
    ]
    if others:
        notes.append(f"This job differs from job {job_id} in {' and '.join(others)}.")
    if job.snapshot_prefix is None:
        notes.append(f"Job {job_id} left no checkpoint, so this one starts from the beginning.")
    elif isinstance(kind, AnswerReuser):
        return await _resume_rows(context, job, before.params, after.params, notes)
    return Resumption(job.snapshot_prefix, notes)


async def _resume_rows(
    context: Context, job: JobRecord, old: SimParams, new: SimParams, notes: list[str]
) -> Resumption:
    """Settle what becomes of the earlier job's failed rows, and whether any row is left to ask."""
    view, prefix = job_view(context.db, job.id), job.snapshot_prefix
    counts = await row_counts(context.files, prefix, view.artifacts)
    got_through = view.reason in (None, Reason.TOO_MANY_FAILED)
    # A job that was to ask its failed rows again may have ended before it did.
    again = vllm_args_differ(old, new) or (_ASK_AGAIN in old.engine_config and not got_through)
    if again and (counts is None or counts.failed):
        notes.append(f"The rows that failed in job {job.id} are asked again, as `vllm_args` have changed.")
        return Resumption(prefix, notes, asks_failed_again=True)
    if counts is None or counts.remaining or counts.failed > counts.refused:
        return Resumption(prefix, notes)
    refused = (
        f"The same server would fail its {counts.failed:,} failed {'row' if counts.failed == 1 else 'rows'} again: "
        f"change `vllm_args`, or mend the input and use --reuse {job.id}."
    )
    if counts.failed == counts.rows:
        raise InputError(f"Job {job.id} was not resumed, and nothing was rented. {refused}")
    # Without a pod, the job ends with the outputs in the snapshot, so they must be there and final.
    saved = await context.files.saved_snapshot(prefix) if got_through and prefix else None
    if saved is None or not outputs_among(saved.files):
        return Resumption(prefix, notes)
    notes.append(f"Job {job.id} has nothing left to ask, so nothing is rented.")
    return Resumption(prefix, [*notes, refused] if counts.failed else notes, needs_pod=False)


def vllm_args_differ(old: SimParams, new: SimParams) -> bool:
    """Whether a job that is being planned has other `vllm_args` than one to which planning may have added a limit."""
    return old.vllm_args not in (new.vllm_args, [*new.vllm_args, "--max-num-seqs", *old.vllm_args[-1:]])


def changed_model(before: JobDefinition, new: SimParams, commit: str | None) -> str | None:
    """A phrase for how a job's model, which is at `commit`, differs from an earlier job's, if it does."""
    old = before.params
    if old.model != new.model:
        return f"`model` ({old.model or 'none'} to {new.model or 'none'})"
    if before.model_commit and commit:
        # A branch may have moved, and two names may mean one commit.
        moved = before.model_commit != commit
        return f"the model's revision (commit {before.model_commit} to {commit})" if moved else None
    was, is_now = old.revision or "main", new.revision or "main"
    if {was, before.model_commit}.isdisjoint({is_now, commit} - {None}):
        return f"the model's revision ({was} to {is_now})"
    return None


def _changed_fields(before: JobDefinition, after: JobDefinition) -> Iterator[str]:
    old, new = before.params, after.params
    if old.engine != new.engine:
        yield f"`engine` ({old.engine} to {new.engine})"
    if change := changed_model(before, new, after.model_commit):
        yield change
    for key in ENGINES[new.engine].resume_conflicts(old.engine_config, new.engine_config):
        yield f"`{key}`"


async def _changed_files(
    context: Context, job: JobRecord, before: JobDefinition, inputs: Inputs, *, config_differs: bool
) -> list[str]:
    """A phrase for the inputs that differ, in a list that is empty if none do."""
    if before.inputs_sha256 in (inputs.sha256, inputs.sha256_without_table or inputs.sha256):
        return []
    for_table = table_inputs(ENGINES[before.params.engine])
    # Such an engine's input changes with its config, which is then the thing to name.
    explained = config_differs and ENGINES[before.params.engine].config_in_inputs
    old = await stored_digests(context, before.inputs_key or job.key) if before.inputs_sha256 else {}
    new = inputs.digests if inputs.sha256 else {}
    if old is None and inputs.sha256_without_table is None and any(name in for_table for name in new or ()):
        return []  # A server that has only been told the digests checks this once it has the upload.
    if old is None or new is None:
        return [] if explained else ["its input"]
    names = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
    names = [name for name in names if name not in for_table]
    own = [name for name in names if name.partition("/")[0] != INPUT_FOLDER]
    replaced = _replaced_by_outputs(context, job, [name for name in own if name in old and name in new], new)
    counted = [name for name in own if name != inputs.job_file and name not in replaced]
    described = [_described(name, old, new) for name in counted]
    if len(own) < len(names) and not explained:
        described.insert(0, f"what `{before.params.engine}` reads")
    return [f"its input ({some_of(described)})"] if described else []


def _changed_locations(before: JobDefinition, after: JobDefinition) -> list[str]:
    """A phrase for the files at locations that differ. A model's files are told of by its revision."""
    old, new = ({file.name: file.version for file in each.pinned} for each in (before, after))
    names = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
    described = [_described(name, old, new) for name in names if not name.startswith(f"{MODEL_FOLDER}/")]
    return [f"what its locations hold ({some_of(described)})"] if described else []


def _replaced_by_outputs(
    context: Context, job: JobRecord, names: list[str], new: Mapping[str, str]
) -> set[str]:
    """The inputs over which an artifact of this job, or of a later resume, was written. They are still sent.

    What an unrelated job has written over an input is a change all the same.
    """
    if not names:
        return set()
    newest = job_views(context.db, limit=_LATER_JOBS, owner_id=context.only_owner)
    writers = [job.id, *(each.id for each in newest if each.id > job.id and each.resumed_from is not None)]
    written = {(file.path, file.sha256) for each in writers for file in job_view(context.db, each).artifacts}
    return {name for name in names if (name, new[name]) in written}


def _described(name: str, old: Mapping[str, str], new: Mapping[str, str]) -> str:
    if name not in old:
        return f"{name} is new"
    return f"{name} differs" if name in new else f"{name} is gone"


async def stored_digests(context: Context, key: str) -> dict[str, str] | None:
    """The digests of a job's inputs. Release 0.1.0 kept none."""
    for storage in (context.files.folder, context.files.bucket):
        if storage is not None and (body := await storage.read(job_prefix(key) + _DIGESTS)) is not None:
            digests: dict[str, str] | None = json.loads(body)
            return digests
    return None
