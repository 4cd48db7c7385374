"""The `openai` package, with strict validation, against a real `podlease serve` and a real model."""

import functools
import json
import runpy
import sys
from pathlib import Path

import openai
from openai.types import Completion
from openai.types.chat import ChatCompletion
from support.batch_api import lines_of
from support.cli import until
from support.models import SMALL_MODEL
from support.server import Server

EXAMPLE = Path(__file__).parents[2] / "examples" / "openai_batch.py"
ENDED = ("completed", "failed", "expired", "cancelled")


def test_the_example_gets_answers_and_a_cancelled_batch_keeps_those_it_has(tmp_path, monkeypatch, capsys):
    with Server(tmp_path) as server:
        tier = server.http.get("/api/tiers/small").json() | {"model_id": SMALL_MODEL, "vllm_args": None}
        server.http.put("/api/tiers/small", json=tier).raise_for_status()
        for name, value in server.client_env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE)])
        monkeypatch.setattr(
            openai, "OpenAI", functools.partial(openai.OpenAI, _strict_response_validation=True)
        )
        made = runpy.run_path(str(EXAMPLE))
        with made["client"] as client:

            def read(file_id):
                return [json.loads(line) for line in client.files.content(file_id).iter_lines()]

            def when(batch, condition):
                return until(lambda: condition(now := client.batches.retrieve(batch.id)) and now, 240)

            batch, printed = made["batch"], capsys.readouterr().out
            assert "completed, with 3 answers" in printed and "Paris" in printed, printed
            answers = [
                ChatCompletion.model_validate(line["response"]["body"]) for line in read(batch.output_file_id)
            ]
            assert batch.usage.output_tokens == sum(answer.usage.completion_tokens for answer in answers) > 0
            assert (batch.model, batch.error_file_id) == (SMALL_MODEL, None)
            assert server.job(batch.job_id)["status"] == "completed"

            body = {"model": "small", "max_tokens": 4}
            rows = [
                {
                    "custom_id": f"n{n}",
                    "method": "POST",
                    "url": "/v1/completions",
                    "body": body | {"prompt": f"{n},"},
                }
                for n in range(5000)
            ]
            file = client.files.create(file=lines_of(*rows), purpose="batch")
            batch = client.batches.create(
                input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
            )
            seen = when(batch, lambda now: now.request_counts.completed or now.status in ENDED).request_counts
            assert client.batches.cancel(batch.id).status == "cancelling"
            batch = when(batch, lambda now: now.status in ENDED)
            output, errors = read(batch.output_file_id), read(batch.error_file_id)
            assert (
                batch.status == "cancelled"
                and len(output) == batch.request_counts.completed >= seen.completed
            )
            assert sorted(line["custom_id"] for line in output + errors) == sorted(
                row["custom_id"] for row in rows
            )
            assert {line["error"]["code"] for line in errors} == {"batch_cancelled"}
            assert Completion.model_validate(output[0]["response"]["body"]).usage.completion_tokens > 0
        assert server.cli.local_processes() == []
