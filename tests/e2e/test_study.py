"""Studies from the command line, on the emulator's pods, with a stand-in for vLLM."""

import json
from pathlib import Path

import pytest
from support.debates import Page
from support.engines import TINY
from support.standin_model import install_as_vllm

EXAMPLE = Path(__file__).parents[2] / "examples" / "study.yaml"


@pytest.fixture(autouse=True)
def vllm(runpod, tmp_path):
    install_as_vllm(tmp_path / "image")


def read(path):
    return json.loads(path.read_text())


def test_the_example_plots_its_scenarios_together_and_keeps_each_replicate(cli):
    ran = cli("run", EXAMPLE, "--set", f"model={TINY}", "--set", "pods=2", "--out", "study")
    out = cli.folder / "study"
    assert ran.out.endswith(f"Report: {out / 'report.html'}\n")
    summary, page = read(out / "summary.json"), Page((out / "report.html").read_text())
    assert summary["same_panel"]
    assert [each["label"] for each in summary["scenarios"]] == ["events=none", "events=round 3"]
    assert [[entry["runs"] for entry in each["stance_by_round"]] for each in summary["scenarios"]] == [
        [5] * 4
    ] * 2
    assert "The factory will pay for the buses, so tax will not rise. (scenario 2)" in page.text
    assert all((out / link).exists() for link in page.values("href"))
    assert len((out / "2/5/interviews.jsonl").read_text().splitlines()) == 6
    assert len(read(out / "2/summary.json")["model_revision"]) == 40


def test_replicates_on_several_pods_have_one_invented_panel_and_can_be_added_to(cli):
    # Without a seed, two pods that each drew a panel would not draw the same.
    simulate = {
        "document_text": "Buses will be free.",
        "goal": "Good?",
        "agents": 3,
        "rounds": 2,
        "replicates": 2,
    }
    job = cli.job(model=TINY, pods=2, simulate=simulate)
    first = cli("run", job, "--out", "first", "--json").json
    more = ("--set", "simulate.replicates=3", "--resume", first["id"])
    second = cli("run", job, *more, "--out", "out", "--json").json
    out = cli.folder / "out"
    assert [(len(each["members"]), len(each["pods"])) for each in (first, second)] == [(2, 2), (3, 1)]
    assert all(read(out / number / "personas.json") == read(out / "personas.json") for number in "123")
    summary = read(out / "summary.json")
    assert [run["random_seed"] - summary["random_seed"] for run in summary["runs"]] == [0, 1, 2]
    assert [entry["runs"] for entry in summary["stance_by_round"]] == [3, 3]
    assert summary["calls"] == first["usage"]["calls"] + second["usage"]["calls"]

    panel = ("--set", f"simulate.personas=job:{second['id']}/personas.json")
    assert cli("plan", job, *panel, "--json").json["estimate"]["completion_tokens"] > 0
