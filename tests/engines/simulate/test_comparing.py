"""What a group's report claims from its members' summaries."""

import json

import pytest
from support.debates import Page

from podlease.engines.replicator import MemberRun
from podlease.engines.simulate.comparing import write_replicates, write_scenarios
from podlease.engines.simulate.program.records import (
    STANCES,
    Event,
    Panel,
    Persona,
    Post,
    Round,
    Setup,
    Simulation,
)
from podlease.engines.simulate.program.summaries import combine, summarise

MARKUP = "<script>alert(1)</script>"


def run(score, number=1, name="Ann"):
    """The summary of a run in which one agent posts once."""
    stance = next(stance for stance, each in STANCES.items() if each == score)
    rounds = [Round(1, [Post("r1a1", 1, 1, None, "Hm.", stance, [])], [], {}, [MARKUP])]
    panel, setup = Panel([Persona(1, name, 30, "", "", "")], [], {}), Setup(MARKUP, 1, number, MARKUP, "0")
    return summarise(
        Simulation(setup, 1, panel, rounds, [Event(1, MARKUP)], replicate=number), "completed", None
    )


def study(*scores):
    runs = {number: run(score, number) for number, score in enumerate(scores, 1)}
    return combine(runs, len(runs)) if len(runs) > 1 else runs[1]


def written(write, folder, *summaries):
    write([MemberRun(n, {"x": f"{MARKUP}{n}"}, each) for n, each in enumerate(summaries, 1)], folder)
    page = Page((folder / "report.html").read_text(encoding="utf-8"))
    assert "script" not in {tag for tag, _ in page.elements}
    return json.loads((folder / "summary.json").read_text()), page


@pytest.mark.parametrize(
    ("first", "second", "claim"),
    [
        ([-1], [2, 2, 2], "3.00 above scenario 1 in round 1. One run can't tell a difference from chance"),
        (
            [0, 1, 2],
            [-2, -1, 0],
            "2.00 below scenario 1 in round 1. Their runs overlap, so this does not show",
        ),
        ([0, 0], [1, 1], "1 time in 3. That is too often to rule out"),
        ([0] * 5, [1] * 5, "only in their seeds do that 1 time in 126.\n"),
    ],
)
def test_scenarios_are_plotted_together_and_called_different_only_as_far_as_their_runs_show(
    tmp_path, first, second, claim
):
    summary, page = written(write_scenarios, tmp_path, study(*first), study(*second))
    assert claim in page.text
    assert [each["stance_by_round"][0]["runs"] for each in summary["scenarios"]] == [len(first), len(second)]
    assert [found["class"] for tag, found in page.elements if tag == "polyline"] == ["c0", "c1"]
    assert summary["same_panel"]


def test_scenarios_with_other_people_or_no_results_are_pointed_out(tmp_path):
    summary, page = written(write_scenarios, tmp_path, run(1), {}, run(1, name="Bo"))
    assert not summary["same_panel"]
    assert "different panels" in page.text
    assert "did not complete, and count only as far as they got: 2." in page.text


def test_replicates_that_end_on_both_sides_are_said_to_disagree(tmp_path):
    _, page = written(write_replicates, tmp_path, run(-1), run(2, 2))
    assert "+0.50 over 2 runs. They range from −1.00 to +2.00, so they disagree" in page.text


@pytest.mark.parametrize(
    "damage",
    [
        {"status": MARKUP},
        {"random_seed": MARKUP},
        {"replicate": 1},
        {"stance_by_round": [{"round": 10**9, "mean": 0, "counts": {}}]},
        {"stance_by_round": [{"round": 1, "mean": float("nan"), "counts": {}}]},
        {"events": [None]},
    ],
)
def test_a_replicate_whose_summary_is_unsound_is_left_out_and_the_study_is_not_called_complete(
    tmp_path, damage
):
    summary, page = written(write_replicates, tmp_path, run(1), run(-2, 2) | damage)
    assert (summary["status"], summary["replicates"], summary["replicates_planned"]) == ("stopped", 1, 2)
    assert (summary["final_mean"], summary["final_sd"]) == (1, None)
    assert "no spread to give" in page.text
