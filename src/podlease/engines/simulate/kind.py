"""The `simulate` engine, as the controller sees it."""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from podlease.engines.inputs import InputSource, Member, PreparedInputs
from podlease.engines.kind import EngineKind, Remains
from podlease.engines.replicator import MemberRun, Replicator
from podlease.engines.simulate.program.checkpoints import PANEL_FILE, load_panel, load_runs
from podlease.engines.simulate.program.document import DOCUMENT_PATH
from podlease.engines.simulate.program.personas import PERSONAS_PATH
from podlease.engines.simulate.program.records import DEFAULT_TEMPERATURE, Persona
from podlease.engines.simulate.sampling import debate_workload, sample_document
from podlease.engines.simulate.spec import MAX_DOCUMENT_BYTES, SimulateSpec
from podlease.engines.simulate.starter import STARTER
from podlease.engines.workload import InputSample, Workload
from podlease.errors import InputError
from podlease.parsing.encoding import decode_text, encoding_doubt, open_text, read_text
from podlease.shared.formatting import binary_size

TIER_MIN_ROUNDS_PER_MINUTE = {"small": 0.3, "medium": 0.3, "large": 0.4}
# Those floors hold for a round of up to this many turns, and fall in proportion for a larger one.
_TURNS_AT_FLOOR = 64
_MAX_PERSONAS_BYTES = 64 * 2**20


class SimulateEngine(EngineKind[SimulateSpec], Replicator):
    """Has personas debate a question on a document. The document goes to the pod as UTF-8, and a panel as JSON."""

    name = "simulate"
    section_type = SimulateSpec
    starter = STARTER
    input_paths = (DOCUMENT_PATH, PERSONAS_PATH)
    input_key = "personas"
    common_output = "personas.json"

    def config(self, section: SimulateSpec, tier: Mapping[str, Any]) -> dict[str, Any]:
        rounds = section.rounds or tier["max_rounds"]
        if problem := section.late_event(rounds):
            raise InputError(f"simulate.events: {problem}.")
        config = {
            "goal": section.goal,
            "rounds": rounds,
            "agents": section.agents or (None if section.personas else tier["target_agents"]),
            "random_seed": section.random_seed,
            **section.model_dump(
                include={"events", "interview", "replicates", "temperature"}, exclude_defaults=True
            ),
        }
        if section.events:
            config["events"].sort(key=lambda event: event["round"])
        return config | ({"personas": True} if section.personas else {})

    def server_args(self, config: Mapping[str, Any]) -> list[str]:
        return ["--enable-prompt-tokens-details"]  # Without it, vLLM reports no cached tokens.

    def watchdog_defaults(self, tier: str, config: Mapping[str, Any] | None = None) -> dict[str, float]:
        # A table's size is not in the config, so it counts as the largest.
        turns = (config["agents"] or 1000) * config.get("replicates", 1) if config else 1
        return {"rounds_per_minute": TIER_MIN_ROUNDS_PER_MINUTE[tier] * min(1, _TURNS_AT_FLOOR / turns)}

    def prepare_inputs(self, section: SimulateSpec, source: InputSource, scratch: Path) -> PreparedInputs:
        document = self.prepare_local_inputs(section, source)
        if section.personas is None:
            return document
        # The readers are slow to import.
        from podlease.engines.batch.input.files import InputFile, find_files
        from podlease.engines.simulate.people import read_people

        if sent := source.prepared.get(PERSONAS_PATH):  # It is checked again, as any table is.
            (copy := scratch / "personas.json").write_bytes(
                sent.read_whole(PERSONAS_PATH, limit=_MAX_PERSONAS_BYTES)
            )
            files = [InputFile(PERSONAS_PATH, lambda: nullcontext(copy))]
        else:
            files = find_files(section.personas, source, (self.name, "personas"))
        people, notes = read_people(files, section.agents, scratch)
        panel = Member.of_bytes(
            json.dumps([asdict(person) for person in people], ensure_ascii=False).encode()
        )
        notes = [*document.notes, *([] if sent else notes)]
        return PreparedInputs({**document.files, PERSONAS_PATH: panel}, notes=notes)

    def prepare_local_inputs(self, section: SimulateSpec, source: InputSource) -> PreparedInputs:
        if section.document is None:
            name = "simulate.document_text"
            return _prepared(decode_text((section.document_text or "").encode(), name), name)
        if sent := source.prepared.get(DOCUMENT_PATH):
            data = sent.read_whole(DOCUMENT_PATH, limit=MAX_DOCUMENT_BYTES)
            return _prepared(decode_text(data, DOCUMENT_PATH), DOCUMENT_PATH)
        instead = "send the text as `document_text`"
        with source.file((self.name, "document"), section.document, cite_line=True, instead=instead) as path:
            text = read_text(path, limit=2 * MAX_DOCUMENT_BYTES)  # UTF-16 doubles the size.
            with open_text(path) as file:
                doubt = encoding_doubt(file)
            return _prepared(text, section.document, f"{path.name}: {doubt}" if doubt else None)

    def write_results(self, remains: Remains, folder: Path) -> None:
        from podlease.engines.simulate.program import outputs  # It is slow to import.

        if (saved := load_panel(remains.checkpoint)) is None:
            return
        runs, said = load_runs(remains.checkpoint, remains.config, *saved), remains.summary
        planned, is_complete = runs[0].planned_rounds, all(run.is_complete for run in runs)
        is_final = said.get("status") != "running" and set(remains.outputs) >= outputs.output_names(runs)
        # A resumed job's pod starts with the earlier job's outputs, which may be of a smaller plan.
        is_of_this_plan = (
            said.get("rounds_planned") == planned
            and said.get("replicates_planned", 1) == len(runs)
            and said.get("interview", []) == runs[0].questions
        )
        posts = said.get("posts")
        is_behind = not isinstance(posts, int) or posts < sum(len(run.posts) for run in runs)
        if (
            is_final
            and is_of_this_plan
            and not is_behind
            and (said.get("status") == "completed" or not is_complete)
        ):
            return  # The pod's own summary also says why the simulation ended.
        outputs.write_runs(folder, runs, "completed" if is_complete else "stopped")

    def resume_conflicts(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
        def fixed(config: Mapping[str, Any]) -> dict[str, Any]:
            played = min(before.get("rounds", 0), after["rounds"])
            return {
                **{key: config.get(key) for key in ("goal", "agents", "random_seed", "personas")},
                "temperature": config.get("temperature", DEFAULT_TEMPERATURE),
                "events": [event for event in config.get("events", ()) if event["round"] <= played],
            }

        return super().resume_conflicts(fixed(before), fixed(after)) if "goal" in before else []

    def replicates(self, section: SimulateSpec) -> int:
        return section.replicates or 1

    def common_checkpoint(self, config: Mapping[str, Any]) -> str | None:
        # The panel's file also holds a seed that was drawn, which the replicates count on from.
        return None if config.get("personas") and config["random_seed"] is not None else PANEL_FILE

    def write_replicates(self, members: Sequence[MemberRun], folder: Path) -> None:
        from podlease.engines.simulate.comparing import write_replicates

        write_replicates(members, folder)

    def write_scenarios(self, members: Sequence[MemberRun], folder: Path) -> None:
        from podlease.engines.simulate.comparing import write_scenarios

        write_scenarios(members, folder)

    def sample_inputs(self, section: SimulateSpec, files: Mapping[str, Member]) -> InputSample | None:
        document = files[DOCUMENT_PATH].read_whole(DOCUMENT_PATH, limit=MAX_DOCUMENT_BYTES)
        if section.personas is None:
            return sample_document(document, None)
        if PERSONAS_PATH not in files:  # It lies at a location, and the server samples it.
            return None
        panel = files[PERSONAS_PATH].read_whole(PERSONAS_PATH, limit=_MAX_PERSONAS_BYTES)
        return sample_document(document, [Persona(**person) for person in json.loads(panel)])

    def workload(self, config: Mapping[str, Any], sample: InputSample, context: int | None) -> Workload:
        return debate_workload(config, sample, context)

    def count_inputs(self, rows: int | None) -> dict[str, int]:
        return {"document": 1}


def _prepared(text: str, name: str, note: str | None = None) -> PreparedInputs:
    data = text.encode()
    if not text.strip():
        raise InputError(f"{name} is empty. The agents need a text to debate.")
    if len(data) > MAX_DOCUMENT_BYTES:
        raise InputError(f"{name} is larger than {binary_size(MAX_DOCUMENT_BYTES)} as UTF-8, the limit.")
    return PreparedInputs({DOCUMENT_PATH: Member.of_bytes(data)}, notes=[note] if note else [])
