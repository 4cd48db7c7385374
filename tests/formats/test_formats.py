"""Whatever a release stored opens whole today."""

import hashlib
import json
import re
import shutil

import openai
import pytest
from support.formats import FORMATS, ROWS, SECRET_KEY, SECRETS, renting
from support.server import Server

RELEASES = sorted(path.parent for path in FORMATS.glob("*/reported.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, cli):
    shutil.copytree(request.param / "home", cli.home)
    shutil.copytree(request.param / "project", cli.folder, dirs_exist_ok=True)
    return request.param


@pytest.fixture
def runpod(cli, release, tmp_path):
    with renting(cli, tmp_path) as emulator:
        # The account's fingerprint as it is stored. The recording's emulator had another port.
        account = hashlib.sha256(f"{emulator.api_url} {emulator.api_key}".encode()).hexdigest()[:16]
        with cli.database() as database, database:
            database.execute("UPDATE jobs SET account = ?", [account])
        yield emulator


def as_far_as(then, now):
    """`now`, without the keys that later releases have added."""
    if isinstance(then, dict):
        return {key: as_far_as(then[key], now[key]) for key in then}
    if isinstance(then, list):
        return [as_far_as(*pair) for pair in zip(then, now, strict=True)]
    return now


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_commands_report_what_they_did_then(cli, release):
    for words, then in json.loads((release / "reported.json").read_text()).items():
        # A cost report is of the last 30 days unless it is told otherwise.
        days = ("--since", then["since"], "--until", then["until"]) if words.startswith("costs") else ()
        assert as_far_as(then, cli(*words.split(), *days, "--json").json) == then, words
    cli("fetch", 1, "--out", "out")
    assert (cli.folder / "out" / "a.txt").read_text() == "hello\n"


def test_a_manifest_still_decides_a_job_whose_end_was_not_recorded(cli, release, runpod):
    then = json.loads((release / "reported.json").read_text())["status 1"]
    with cli.database() as database, database:
        database.execute(
            "UPDATE jobs SET status = 'running', verdict = NULL, exit_code = NULL, artifacts = '[]', "
            "kept = NULL, ended_at = NULL WHERE id = 1"
        )
    job = cli("attach", 1, "--json").json
    assert runpod.history == []
    assert (job["status"], job["exit_code"], job["artifacts"]) == ("completed", 0, then["artifacts"])


def test_both_engines_resume_from_their_checkpoints(cli, runpod):
    cli("fetch", 2, "--out", "then")
    more = ("--set", "simulate.rounds=3", "--out", "now", "--json")
    simulation = cli("run", "simulate.yaml", "--resume", 2, *more).json
    batch = cli("run", "batch.yaml", "--resume", 3, "--out", "rows", "--json").json
    then, now = (lines(cli.folder / each / "posts.jsonl") for each in ("then", "now"))
    assert (now[:4], [post["round"] for post in now[4:]]) == (then, [3, 3])
    assert "round=2" not in cli("logs", simulation["id"], "--source", "engine").out.split()
    rows = lines(cli.folder / "rows" / "results.jsonl")
    assert [row["output"] for row in rows] == [f"echo: row {n}" for n in range(ROWS)]
    assert batch["usage"]["calls"] == ROWS - 50


def test_a_server_runs_its_waiting_job_with_its_secret_and_knows_its_users(cli, release, runpod, tmp_path):
    with Server(tmp_path / "server", cli.env | {"PODLEASE_SECRET_KEY": SECRET_KEY}) as server:
        assert server.ended(4)["status"] == "completed"
        assert server.http.get("/api/jobs/4/artifacts/said.txt").text == f"{SECRETS['PASSWORD']}\n"
        if release.name == "0.1.0":  # It had no users.
            return
        user = json.loads((cli.folder / "user.json").read_text())
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key=user["token"]) as client:
            answer = client.files.content(client.batches.retrieve(user["batch"]).output_file_id).json()
        assert answer["response"]["body"]["choices"][0]["message"]["content"] == "echo: hello"


def test_the_recordings_name_no_machine():
    assert RELEASES
    for path in (path for release in RELEASES for path in release.rglob("*") if path.is_file()):
        assert not re.search(rb"/(root|home|tmp|work|Users)/", path.read_bytes()), path
