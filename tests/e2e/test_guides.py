"""The examples that the guides rest on, as far as they need no real model. `test_real_model.py` runs the others."""

import json
import re
import shutil
from pathlib import Path

import openai
from support.engines import TINY
from support.standin_model import install_as_vllm

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_training_that_diverges_is_mended_on_its_pod(cli):
    shutil.copy(EXAMPLES / "train.py", cli.folder)
    job_file, working = cli.folder / "train.yaml", (EXAMPLES / "train.yaml").read_text()
    job_file.write_text(working.replace("LEARNING_RATE: 0.1", "LEARNING_RATE: 50"))
    run = cli.start("run", job_file, "--out", "out", "--json")
    run.says("`podlease rerun 1`")
    job_file.write_text(working)
    cli("rerun", "last")
    job = run.result().json
    assert (job["status"], len(job["pods"])) == ("completed", 1)
    fitted = json.loads((cli.folder / "out/summary.json").read_text())
    assert fitted["epoch"] == 20 and fitted["loss"] < 0.1


def test_the_translated_task_runs_on_the_gpus_that_it_names(cli, runpod):
    job = cli("run", EXAMPLES / "from-skypilot.yaml", "--json").json
    assert (job["status"], job["artifacts"][0]["path"]) == ("completed", "summary.json")
    assert "A100" in job["pods"][0]["gpu_type"]
    assert runpod.history[0].request["gpu"]["count"] == 2


def test_the_first_rental_answers_every_row_within_its_budget(cli, runpod, tmp_path):
    install_as_vllm(tmp_path / "image", text="Happy")
    job = cli("run", EXAMPLES / "rented-gpu.yaml", "--set", f"model={TINY}", "--out", "out", "--json").json
    lines = (cli.folder / "out/results.jsonl").read_text().splitlines()
    assert [json.loads(line)["output"] for line in lines] == ["Happy"] * 4
    assert 0 < job["cost_usd"] < 1


def test_the_endpoint_answers_until_it_is_cancelled(cli, runpod, tmp_path):
    install_as_vllm(tmp_path / "image", text="Hello")
    exports = cli("run", EXAMPLES / "endpoint.yaml", "--set", f"model={TINY}", "--detach").out
    url, key = re.findall(r"^export OPENAI_\w+=(\S+)$", exports, re.MULTILINE)
    with openai.OpenAI(base_url=url, api_key=key) as client:
        answer = client.chat.completions.create(model=TINY, messages=[{"role": "user", "content": "Hi"}])
    assert answer.choices[0].message.content == "Hello"
    assert cli("cancel", "last", "--json").json["status"] == "completed"
