"""A simulation's checkpoint: a small file for the panel, each round and each question, each written once.

The first replicate's files lie beside the panel's, and each further replicate has a folder.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from podlease.engines.runtime.contract import EngineError, write_once
from podlease.engines.simulate.program.records import (
    Answer,
    Event,
    Interview,
    Miss,
    Panel,
    Persona,
    Post,
    Provenance,
    Round,
    Setup,
    Simulation,
)

FORMAT = 2
PANEL_FILE = "panel.json"
_START_AFRESH = "Run the job without --resume to start afresh"
# Format 1 does not say what made it, as only this release wrote it.
_FIRST_RELEASE = Provenance(
    "0.1.0", 1, None, {"temperature": 0.8, "top_p": 0.95, "dry_multiplier": 0.8, "dry_allowed_length": 4}
)


def save_panel(folder: Path, setup: Setup, panel: Panel) -> None:
    _save(folder / PANEL_FILE, {"setup": asdict(setup), **asdict(panel)})


def save_round(folder: Path, finished: Round, replicate: int = 1) -> None:
    _save(_round_path(_folder_of(folder, replicate), finished.number), asdict(finished))


def save_interview(folder: Path, simulation: Simulation, interview: Interview) -> None:
    _save(_interview_path(folder, simulation, interview.question), asdict(interview))


def load_panel(folder: Path) -> tuple[Setup, Panel] | None:
    if not (folder / PANEL_FILE).exists():
        if any(folder.rglob("round-*.json")):
            raise EngineError(f"the checkpoint has rounds but no {PANEL_FILE}. {_START_AFRESH}")
        return None
    with _reading(folder / PANEL_FILE) as saved:
        personas = [Persona(**persona) for persona in saved["personas"]]
        misses = [Miss(**miss) for miss in saved["misses"]]
        return Setup(**saved["setup"]), Panel(personas, misses, saved["usage"], _provenance(saved))


def load_runs(folder: Path, config: Mapping[str, Any], setup: Setup, panel: Panel) -> list[Simulation]:
    """The runs that the config asks for, each as far as the checkpoint has it."""
    events = [Event(**event) for event in config.get("events", ())]
    numbers = [config["replicate"]] if "replicate" in config else range(1, config.get("replicates", 1) + 1)
    runs = []
    for number in numbers:
        own_setup = replace(setup, random_seed=setup.random_seed + number - 1)
        rounds = _load_rounds(_folder_of(folder, number), config["rounds"])
        run = Simulation(own_setup, config["rounds"], panel, rounds, events, config.get("interview", []))
        run.replicate = number
        for finished in rounds:
            if finished.news != run.news_of(finished.number):
                raise EngineError(
                    f"the checkpoint's round {finished.number} was played with other `events`. {_START_AFRESH}"
                )
        for question in run.questions if len(rounds) == run.planned_rounds else ():
            if (path := _interview_path(folder, run, question)).exists():
                with _reading(path) as saved:
                    answers = [Answer(**answer) for answer in saved["answers"]]
                    run.interviews[question] = Interview(question, answers, saved["usage"])
        runs.append(run)
    return runs


def check_same(saved: Setup, wanted: Setup) -> None:
    """Refuses to resume from a checkpoint that was made with another setup."""
    changed = [name for name, value in asdict(wanted).items() if getattr(saved, name) != value]
    if changed:
        names = ", ".join(name.removesuffix("_sha256") for name in changed)
        raise EngineError(f"the checkpoint is of another simulation (changed: {names}). {_START_AFRESH}")


def _load_rounds(folder: Path, at_most: int) -> list[Round]:
    rounds = []
    for number in range(1, min(at_most, len(list(folder.glob("round-*.json")))) + 1):
        with _reading(_round_path(folder, number)) as saved:
            posts = [Post(**post) for post in saved["posts"]]
            misses = [Miss(**miss) for miss in saved["misses"]]
            news = saved.get("news", [])
            rounds.append(Round(number, posts, misses, saved["usage"], news, _provenance(saved)))
    return rounds


def _provenance(saved: dict[str, Any]) -> Provenance:
    return _FIRST_RELEASE if saved["format"] == 1 else Provenance(**saved["provenance"])


def _folder_of(folder: Path, replicate: int) -> Path:
    return folder if replicate == 1 else folder / f"replicate-{replicate:03}"


def _round_path(folder: Path, number: int) -> Path:
    return folder / f"round-{number:05}.json"


def _interview_path(folder: Path, simulation: Simulation, question: str) -> Path:
    """The name has the last round in it, so a run that is extended asks its questions again."""
    digest = hashlib.sha256(question.encode()).hexdigest()[:16]
    name = f"interview-{simulation.planned_rounds:05}-{digest}.json"
    return _folder_of(folder, simulation.replicate) / name


def _save(path: Path, record: dict[str, Any]) -> None:
    write_once(path, json.dumps({"format": FORMAT, **record}, ensure_ascii=False) + "\n")


@contextmanager
def _reading(path: Path) -> Iterator[dict[str, Any]]:
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] not in (1, FORMAT):
            raise EngineError(
                f"the checkpoint {path.name} has format {saved['format']}, and this podlease reads formats up "
                f"to {FORMAT}. Resume with the version that wrote it"
            )
        yield saved
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        raise EngineError(f"the checkpoint {path.name} is missing or damaged. {_START_AFRESH}") from None
