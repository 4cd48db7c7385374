"""The examples, end to end, on a real model under a real llama-server."""

import csv
import json
import os
from pathlib import Path

from support.engines import paths
from support.models import SMALL_MODEL

from podlease.programs import ensure_program

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(cli, example, *changes, env=None):
    overrides = [word for change in (f"model={SMALL_MODEL}", *changes) for word in ("--set", change)]
    ran = cli("run", EXAMPLES / example, *overrides, "--out", "out", env=env)
    assert cli.local_processes() == []
    return ran, cli("status", 1, "--json").json, cli.folder / "out"


def test_the_demo_goes_from_job_file_to_report(cli):
    ran, job, out = run(cli, "simulation.yaml", "simulate.rounds=2", "simulate.agents=2")
    assert ran.out.endswith(f"Report: {out / 'report.html'}\n")
    assert paths(job) == ["personas.json", "posts.jsonl", "report.html", "stances.csv", "summary.json"]
    posts = [json.loads(line) for line in (out / "posts.jsonl").read_text().splitlines()]
    assert {post["round"] for post in posts} == {1, 2} and all(post["text"].strip() for post in posts)
    assert "<svg" in (out / "report.html").read_text()
    assert job["usage"]["completion_tokens"] > 50 and job["progress"]["round"] == 2


def test_the_batch_example_answers_every_row_under_its_schema(cli):
    _, _, out = run(cli, "batch.yaml")
    rows = [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]
    with (EXAMPLES / "rider-comments.csv").open(encoding="utf-8") as table:
        assert [row["input"] for row in rows] == list(csv.DictReader(table))
    assert all(row["output"]["mood"] in ("happy", "unhappy") for row in rows)


def test_the_script_example_gets_answers_from_weights_that_came_through_minio(cli, minio, tmp_path):
    cli.env.update(minio.new_bucket())
    cli("weights", "push", SMALL_MODEL)
    programs = ensure_program("llama-server", Path(cli.env["PODLEASE_CACHE"])).parent
    # With empty caches and no Hub, the model can only come from the mirror, through today's conversion.
    elsewhere = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_ENDPOINT": "http://127.0.0.1:9"}
    elsewhere |= {
        "PODLEASE_CACHE": str(tmp_path / "cache"),
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
    }
    _, _, out = run(cli, "script.yaml", env=elsewhere)
    answers = json.loads((out / "answers.json").read_text())
    assert "Paris" in answers[0]["answer"]
    correct = sum(answer["correct"] for answer in answers)
    assert json.loads((out / "summary.json").read_text()) == {"correct": correct, "questions": 3}
