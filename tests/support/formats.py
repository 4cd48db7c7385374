"""What a release stored, kept in tests/formats/RELEASE. From tests/: `python -m support.formats RELEASE`.

The real commands write it, on the emulator and the stand-in model server. Job 1 swapped a pod, job 2 is a
simulation, job 3 a batch that was cancelled, and job 4 waits on a server with a secret. From release 0.2.0,
job 5 is a user's batch that came through OpenAI's API, and job 6 a sweep of two members.
"""

import contextlib
import json
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

import openai
import pytest
from support.cli import Cli, until
from support.engines import TINY
from support.hub_files import FileHub, needed_files
from support.isolation import isolate
from support.server import Server
from support.standin_model import install_as_vllm

from podlease.testing import Host, serve

FORMATS = Path(__file__).parents[1] / "formats"
SECRET_KEY = "the-key-of-the-recorded-server"
SECRETS = {"PASSWORD": "open sesame"}
ROWS = 60
SOLD_OUT = "NVIDIA H100 PCIe"
REPORTS = ("status 1", "status 2", "status 3", "status 5", "status 6", "logs 1", "costs --by job", "tiers")


@contextlib.contextmanager
def renting(cli, folder, **behaviour):
    """The emulator and a Hub, with the command line set to use them."""
    image = install_as_vllm(folder / "image", **behaviour).parent
    with FileHub() as hub, pytest.MonkeyPatch.context() as patch:
        hub.models[TINY] = needed_files()
        patch.setenv("HF_ENDPOINT", hub.endpoint)
        patch.setenv("HF_HUB_CACHE", str(folder / "hub-cache"))
        with serve(folder=folder / "pods", path=[image], limits={}) as runpod:
            cli.env.update(runpod.env, PODLEASE_PROVIDER="runpod")
            yield runpod


def _run_jobs(cli, runpod, folder):
    cli("tiers", "set", "medium", "max_rounds=42")
    runpod.faults.next_hosts.append(Host(gpu="NVIDIA L4"))
    cli("run", cli.job("script.yaml", name="café", run="echo hello | tee $PODLEASE_OUTPUT_DIR/a.txt"))
    simulate = {"document_text": "The library may close.", "goal": "Close it?", "rounds": 2, "agents": 2}
    cli("run", cli.job("simulate.yaml", model=TINY, simulate=simulate))

    install_as_vllm(folder / "image", hang_after=50)
    (cli.folder / "rows.csv").write_text("prompt\n" + "".join(f"row {n}\n" for n in range(ROWS)))
    run = cli.start("run", cli.job("batch.yaml", model=TINY, batch={"input": "rows.csv", "concurrency": 1}))
    run.says("progress=50/")
    cli("cancel", 3)
    run.result(130)

    install_as_vllm(folder / "image")
    runpod.faults.no_stock.add(SOLD_OUT)
    runpod.faults.catalog_claims_stock = True
    with Server(folder / "server", cli.env | {"PODLEASE_SECRET_KEY": SECRET_KEY}) as server:
        say = 'echo "$PASSWORD" > $PODLEASE_OUTPUT_DIR/said.txt'
        server.submit(
            run=say, secrets=SECRETS, gpu={"type": SOLD_OUT, "fallback": False}, wait_for_stock="1h"
        )
        until(lambda: "No stock" in server.http.get("/api/jobs/4/logs").text)
        _run_a_users_batch(cli, server)
    sweep = {"run": "echo $N > $PODLEASE_OUTPUT_DIR/n.txt", "sweep": {"env.N": [1, 2]}}
    cli("run", cli.job("sweep.yaml", **sweep))


def _run_a_users_batch(cli, server):
    token = cli("users", "add", "ada", "--monthly-budget", 20, "--json").json["token"]
    body = {"model": TINY, "messages": [{"role": "user", "content": "hello"}], "max_tokens": 8}
    line = {"custom_id": "first", "method": "POST", "url": "/v1/chat/completions", "body": body}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=token) as client:
        file = client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
        batch = client.batches.create(input_file_id=file.id, endpoint=line["url"], completion_window="24h")
        until(lambda: client.batches.retrieve(batch.id).status == "completed")
    (cli.folder / "user.json").write_text(json.dumps({"token": token, "batch": batch.id}) + "\n")


def record(target):
    target.mkdir()  # a recording is never rewritten
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Cli(Path(scratch))) as cli:
        with renting(cli, Path(scratch)) as runpod:
            _run_jobs(cli, runpod, Path(scratch))
        for name in ("jobs", "files"):
            shutil.copytree(cli.home / name, target / "home" / name)
        shutil.copytree(cli.folder, target / "project")
        with contextlib.closing(sqlite3.connect(cli.home / "podlease.db", isolation_level=None)) as database:
            database.execute("UPDATE jobs SET driver = NULL, out_dir = NULL")  # these name the machine
            database.execute("PRAGMA page_size = 1024")
            database.execute("VACUUM INTO ?", [str(target / "home" / "podlease.db")])
        reported = {words: cli(*words.split(), "--json").json for words in REPORTS}
        (target / "reported.json").write_text(json.dumps(reported, indent=1) + "\n")


if __name__ == "__main__":
    isolate()
    record(FORMATS / sys.argv[1])
