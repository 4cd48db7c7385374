"""Writes a group's report and summary from its members' summaries, which are checked first: pods wrote them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from podlease.engines.replicator import MemberRun
from podlease.engines.runtime.contract import write_atomic
from podlease.engines.simulate.program import outputs
from podlease.engines.simulate.program.overview import render_scenarios
from podlease.engines.simulate.program.summaries import spread_by_round
from podlease.shared.formatting import parameters_text

_Count = Annotated[int, Field(ge=0, le=2**60)]
_Number = Annotated[int, Field(ge=1, le=10_000)]
_Score = Annotated[float, Field(ge=-2, le=2)]
_Amount = Annotated[float, Field(ge=0, le=1e12)]


class _Event(BaseModel):
    round: _Number
    text: str


class _RunRound(BaseModel):
    round: _Number
    mean: _Score | None
    counts: dict[str, _Count]


class _StudyRound(BaseModel):
    round: _Number
    runs: _Number
    mean: _Score
    sd: _Amount | None
    min: _Score
    max: _Score
    counts: dict[str, _Count]


class _Scenario(BaseModel):
    """What a sweep's report needs of a member's summary, with replicates or without."""

    status: Literal["completed", "stopped", "failed", "running"]
    goal: str
    panel_sha256: str
    rounds: _Count
    events: list[_Event]


class _Study(_Scenario):
    replicates: _Count
    stance_by_round: list[_StudyRound]


class _Run(_Scenario):
    """What a study's report needs of one run's summary."""

    stance_by_round: list[_RunRound]
    error: str | None
    final_mean: _Score | None
    model: str
    model_revision: str | None
    podlease_version: str
    document_sha256: str
    temperature: _Amount
    sampling: dict[str, _Count | _Amount]
    earlier_versions: list[Any]
    personas_given: bool
    interview: list[str]
    random_seed: _Count
    replicate: _Count
    prompts_version: _Count
    agents: _Count
    rounds_planned: _Count
    ever_changed_stance: _Count
    posts: _Count
    failed_turns: _Count
    failed_answers: _Count
    calls: _Count
    bad_answers: _Count
    repeats: _Count
    prompt_tokens: _Count
    cached_tokens: _Count
    completion_tokens: _Count


def write_replicates(members: Sequence[MemberRun], folder: Path) -> None:
    runs = {member.number: _checked(_Run, member) for member in members}
    sound = {number: run for number, run in runs.items() if run and run["replicate"] == number}
    if sound:
        outputs.write_replicates(folder, sound, len(members))


def write_scenarios(members: Sequence[MemberRun], folder: Path) -> None:
    # A `--set` value is the same for all, so a scenario is named after what sets it apart.
    first = members[0].parameters
    varied = [key for key in first if any(each.parameters.get(key) != first[key] for each in members)]
    scenarios = [_scenario(member, varied or list(first)) for member in members]
    if panels := {each["panel_sha256"] for each in scenarios if each["stance_by_round"]}:
        summary = {"same_panel": len(panels) == 1, "scenarios": scenarios}
        write_atomic(folder / "report.html", render_scenarios(summary))
        outputs.write_json(folder / "summary.json", summary)


def _scenario(member: MemberRun, keys: Sequence[str]) -> dict[str, Any]:
    found = _checked(_Study, member)
    if found is None and (run := _checked(_Run, member)):
        found = {name: run[name] for name in _Scenario.model_fields}
        found |= {"replicates": int(run["status"] == "completed"), "stance_by_round": spread_by_round([run])}
    named = {key.removeprefix("simulate."): member.parameters.get(key) for key in keys}
    if found and "events" in named:  # Their texts stand under the plot.
        named["events"] = " and ".join(f"round {event['round']}" for event in found["events"]) or "none"
    return {
        "member": member.number,
        "label": parameters_text(named),
        "parameters": dict(member.parameters),
        **(found or {"status": "failed", "replicates": 0, "stance_by_round": []}),
    }


def _checked(form: type[BaseModel], member: MemberRun) -> dict[str, Any] | None:
    try:
        return form.model_validate(member.summary).model_dump()
    except ValidationError:
        return None
