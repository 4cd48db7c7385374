"""The content of summary.json: for one run, and for the replicates of a study together."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from itertools import groupby
from typing import Any

from podlease.engines.simulate.program.records import STANCES, Simulation, moves, panel_digest

_USAGE = ("calls", "bad_answers", "repeats", "prompt_tokens", "cached_tokens", "completion_tokens")
# These add up over the replicates.
_TOTALS = ("posts", "failed_turns", "failed_answers", *_USAGE)
# These say how a run was made, and are the same for all its replicates.
_SETTINGS = (
    *("goal", "model", "model_revision", "temperature", "sampling", "prompts_version", "podlease_version"),
    *("document_sha256", "panel_sha256", "personas_given", "agents", "rounds_planned", "events", "interview"),
)


def summarise(simulation: Simulation, status: str, error: str | None) -> dict[str, Any]:
    setup, panel, rounds = simulation.setup, simulation.panel, simulation.rounds
    # The panel is drawn once, so only the first replicate counts its tokens.
    usage = Counter(panel.usage if simulation.replicate == 1 else {})
    failures = [{"round": None, **asdict(miss)} for miss in panel.misses]
    for finished in rounds:
        usage.update(finished.usage)
        failures += [{"round": finished.number, **asdict(miss)} for miss in finished.misses]
    answers = [answer for interview in simulation.interviews.values() for answer in interview.answers]
    for interview in simulation.interviews.values():
        usage.update(interview.usage)
    histories = [own for own in simulation.posts_by_agent().values() if own]
    *earlier, latest = [
        {"through_round": list(stretch)[-1].number, **asdict(provenance)}
        for provenance, stretch in groupby(rounds, lambda finished: finished.provenance)
    ] or [asdict(panel.provenance)]
    latest.pop("through_round", None)
    # A sweep's table in the terminal shows the first numbers, so those that tell runs apart come first.
    return {
        "status": status,
        "error": error,
        "final_mean": _rounded(rounds[-1].mean) if rounds else None,
        "ever_changed_stance": sum(bool(moves(own)) for own in histories),
        "agents": len(panel.personas),
        "rounds": len(rounds),
        "posts": len(simulation.posts),
        "replies": sum(post.reply_to is not None for post in simulation.posts),
        "failed_turns": sum(len(finished.misses) for finished in rounds),
        "random_seed": setup.random_seed,
        "replicate": simulation.replicate,
        "goal": setup.goal,
        "model": setup.model,
        "temperature": setup.temperature,
        **latest,
        "earlier_versions": earlier,
        "document_sha256": setup.document_sha256,
        "panel_sha256": panel_digest(panel.personas),
        "personas_given": setup.personas_sha256 is not None,
        "agents_planned": setup.agents,
        "rounds_planned": simulation.planned_rounds,
        "events": [asdict(event) for event in simulation.events],
        "interview": simulation.questions,
        "changed_stance": sum(own[0].stance != own[-1].stance for own in histories),
        "failed_answers": sum(answer.text is None for answer in answers),
        "lookalike_personas": panel.usage.get("lookalike_personas", 0),
        **{name: usage[name] for name in _USAGE},
        "stance_by_round": [
            {"round": finished.number, "mean": finished.mean, "counts": finished.counts}
            for finished in rounds
        ],
        "failures": failures,
    }


def combine(summaries: Mapping[int, dict[str, Any]], planned: int) -> dict[str, Any]:
    """The summary of a study, from those of its replicates by number. At least one must have left one."""
    runs = list(summaries.values())
    furthest, by_round = max(runs, key=lambda run: run["rounds"]), spread_by_round(runs)
    unfinished = [run for run in runs if run["status"] != "completed"]
    status = unfinished[0]["status"] if unfinished else "completed" if len(runs) == planned else "stopped"
    listed = ("random_seed", "status", "rounds", "final_mean", "ever_changed_stance")
    return {
        "status": status,
        "error": next((run["error"] for run in runs if run["error"]), None),
        **{
            f"final_{name}": _rounded(by_round[-1][name]) if by_round else None
            for name in ("mean", "sd", "min", "max")
        },
        "replicates": len(runs) - len(unfinished),
        "replicates_planned": planned,
        "rounds": furthest["rounds"],
        "random_seed": furthest["random_seed"] - furthest["replicate"] + 1,
        **{name: furthest[name] for name in _SETTINGS},
        "mixed_versions": len({_made_with(run) for run in runs if run["rounds"]}) > 1
        or any(run["earlier_versions"] for run in runs),
        **{name: sum(run[name] for run in runs) for name in _TOTALS},
        "stance_by_round": by_round,
        "runs": [{"replicate": n, **{name: run[name] for name in listed}} for n, run in summaries.items()],
    }


def spread_by_round(runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each round, the mean and spread of the runs' own means, over those that have posts in it."""
    reached = defaultdict(list)
    for run in runs:
        for entry in run["stance_by_round"]:
            if entry["mean"] is not None:
                reached[entry["round"]].append(entry)
    spread = []
    for number, entries in sorted(reached.items()):
        means = [entry["mean"] for entry in entries]
        spread.append(
            {
                "round": number,
                "runs": len(means),
                "mean": statistics.fmean(means),
                "sd": statistics.stdev(means) if len(means) > 1 else None,
                "min": min(means),
                "max": max(means),
                "counts": {name: sum(each["counts"].get(name, 0) for each in entries) for name in STANCES},
            }
        )
    return spread


def _rounded(score: float | None) -> float | None:
    return None if score is None else round(score, 3)


def _made_with(run: dict[str, Any]) -> tuple[object, ...]:
    return run["model_revision"], run["prompts_version"], run["podlease_version"]
