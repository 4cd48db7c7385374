"""The files that a simulation leaves, all derived from its finished rounds and interviews."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from podlease.engines.runtime.contract import atomic_writer, write_atomic
from podlease.engines.runtime.spreadsheet import table_writer
from podlease.engines.simulate.program.overview import render_replicates
from podlease.engines.simulate.program.records import Simulation
from podlease.engines.simulate.program.report import render
from podlease.engines.simulate.program.summaries import combine, summarise

_OF_ANY_JOB = ("personas.json", "report.html", "summary.json")
_OF_A_RUN = (*_OF_ANY_JOB, "posts.jsonl", "stances.csv")
_INTERVIEWS = "interviews.jsonl"


def output_names(runs: Sequence[Simulation]) -> set[str]:
    """The paths that `write_runs` writes."""
    names = {*_OF_A_RUN, *([_INTERVIEWS] if runs[0].questions else [])}
    if len(runs) == 1:
        return names
    return {*_OF_ANY_JOB, *(f"{run.replicate}/{name}" for run in runs for name in names)}


def remove_stale_outputs(folder: Path, runs: Sequence[Simulation]) -> None:
    """Removes what a resumed job wrote for other replicates or questions than this one has."""
    wanted = output_names(runs)
    numbered = [path for path in folder.glob("*") if path.name.isdecimal() and path.is_dir()]
    for place in (folder, *numbered):
        for name in (*_OF_A_RUN, _INTERVIEWS):
            if (place / name).relative_to(folder).as_posix() not in wanted:
                (place / name).unlink(missing_ok=True)
    for place in numbered:
        with suppress(OSError):  # It is not empty.
            place.rmdir()


def write_runs(folder: Path, runs: Sequence[Simulation], status: str, error: str | None = None) -> None:
    """Writes one run's outputs, or each replicate's into a folder of its own, with their mean and spread."""
    if len(runs) == 1:
        write_outputs(folder, runs[0], status, error)
        return
    summaries = {}
    for run in runs:
        ending = ("completed", None) if run.is_complete else (status, error)
        summaries[run.replicate] = write_outputs(folder / str(run.replicate), run, *ending)
    _write_personas(folder, runs[0])
    write_replicates(folder, summaries, len(runs))


def write_replicates(folder: Path, summaries: Mapping[int, dict[str, Any]], planned: int) -> None:
    """Writes the top-level report and summary, from each replicate's summary by its number."""
    summary = combine(summaries, planned)
    write_atomic(folder / "report.html", render_replicates(summary, summaries))
    write_json(folder / "summary.json", summary)


def write_outputs(
    folder: Path, simulation: Simulation, status: str, error: str | None = None
) -> dict[str, Any]:
    """Writes one run's outputs, and returns its summary."""
    personas = simulation.panel.personas
    names = {persona.id: persona.name for persona in personas}
    summary = summarise(simulation, status, error)
    _write_personas(folder, simulation)
    posts = ({**vars(post), "name": names[post.agent], "score": post.score} for post in simulation.posts)
    _write_lines(folder / "posts.jsonl", posts)
    with table_writer(
        folder / "stances.csv", ["round", "agent", "name", "role", "stance", "score"]
    ) as add_row:
        for finished in simulation.rounds:
            posted = {post.agent: (post.stance, post.score) for post in finished.posts}
            for persona in personas:
                stated = posted.get(persona.id, (None, None))
                add_row([finished.number, persona.id, persona.name, persona.role, *stated])
    if simulation.questions:
        _write_lines(folder / _INTERVIEWS, _answers(simulation, names))
    write_atomic(folder / "report.html", render(simulation, summary))
    write_json(folder / "summary.json", summary)
    return summary


def write_json(path: Path, value: object) -> None:
    write_atomic(path, json.dumps(value, ensure_ascii=False, indent=2) + "\n")


def _answers(simulation: Simulation, names: Mapping[int, str]) -> Iterator[dict[str, Any]]:
    last_stance = {post.agent: post.stance for post in simulation.posts}
    for interview in filter(None, map(simulation.interviews.get, simulation.questions)):
        for answer in interview.answers:
            yield {
                "agent": answer.agent,
                "name": names[answer.agent],
                "stance": last_stance.get(answer.agent),
                "question": interview.question,
                "answer": answer.text,
                "error": answer.error,
            }


def _write_personas(folder: Path, simulation: Simulation) -> None:
    write_json(folder / "personas.json", [asdict(persona) for persona in simulation.panel.personas])


def _write_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with atomic_writer(path) as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
