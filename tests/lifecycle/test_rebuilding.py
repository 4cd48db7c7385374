"""Results come from the checkpoint when the pod left none. Here a pod's snapshot is written by hand."""

import hashlib
import json
import os
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support.stored_jobs import add_pod

from podlease.backends.fetching import fetch, fetch_checkpoint
from podlease.backends.in_process import open_in_process
from podlease.engines.batch.program.answers import RECORDED, Outcome
from podlease.engines.batch.program.checkpoint import Checkpoint
from podlease.engines.batch.program.questions import settings_digest
from podlease.engines.batch.program.source import Source
from podlease.engines.batch.reuse import write_request_keys
from podlease.engines.simulate.program import checkpoints
from podlease.engines.simulate.program.records import Panel, Persona, Post, Round, Setup
from podlease.errors import InputError, PodleaseError
from podlease.jobs.file.load import JobFile
from podlease.lifecycle import rebuilding
from podlease.lifecycle.results import Results
from podlease.lifecycle.sql_ledger import SqlLedger
from podlease.settings import Settings
from podlease.shared.messages import FileEntry, Manifest, Result, Snapshot
from podlease.storage.job_files import blob_key, lease_prefix

LOST = Result("stuck", "The pod was lost.")


@pytest.fixture
async def backend(tmp_path, monkeypatch):
    async def unsized(*_):
        return None, None

    monkeypatch.setattr("podlease.lifecycle.planning.planner.model_needs", unsized)
    for name in ("output", "checkpoint"):
        (tmp_path / "pod" / name).mkdir(parents=True)
    async with open_in_process(Settings(home=tmp_path / "home", provider="local")) as opened:
        yield opened


async def submit(backend, folder, **fields):
    job_file = JobFile.of({"model": "acme/tiny", **fields}, folder)
    plan = await backend.plan(job_file)
    with tarfile.open(plan.packed) as archive:
        archive.extractall(folder / "sent", filter="data")
    await backend.submit(job_file, plan)
    return plan.definition.params.engine_config


async def batch_that_answered(backend, folder, rows):
    (folder / "in.csv").write_text("id,text\n0,zero\n1,one\n2,two\n")
    config = await submit(backend, folder, batch={"input": "in.csv", "prompt": "{text}"})
    digest = json.loads(next((folder / "sent").rglob("input.json")).read_text())["sha256"]
    checkpoint = Checkpoint(folder / "pod/checkpoint", f"{digest}:{settings_digest(config)}", 3)
    for row in rows:
        fields = {"output": f"answer {row}", "finish_reason": "stop", "error": None, "usage": None}
        checkpoint.add(row, Outcome(RECORDED, fields))
        checkpoint.save()


async def lose_the_pod(backend, folder, result=LOST, unsent=()):
    context, entries = backend.context, []
    job = context.db.jobs.get(1)
    prefix = lease_prefix(job.key, add_pod(context.db, 1, 0, 1, work_sent=True))
    for path in filter(Path.is_file, (folder / "pod").glob("*/**/*")):
        data = path.read_bytes()
        entries.append(
            FileEntry(str(path.relative_to(folder / "pod")), len(data), hashlib.sha256(data).hexdigest())
        )
        await context.files.folder.write(blob_key(prefix, entries[-1].sha256), data)
    await context.files.commit(prefix, Snapshot(1, entries), lambda: None)
    if unsent:  # The engine succeeded and listed these outputs too, which never came.
        listed = [
            FileEntry(f"output/{name}", 1, hashlib.sha256(name.encode()).hexdigest()) for name in unsent
        ]
        await context.files.write_manifest(prefix, Manifest(Result(exit_code=0), entries + listed, 0))
    ledger = SqlLedger(context.db, 1, context.db.jobs.take(1, None))
    await Results(context, job, context.db.jobs.definition(1), ledger).close(result)
    return await backend.job(1)


def answers(folder):
    return [json.loads(line)["output"] for line in (folder / "results.jsonl").read_text().splitlines()]


def lines_of(*outputs):
    rows = (
        {"index": index, "input": {}, "output": output, "error": None if output else "refused"}
        for index, output in enumerate(outputs)
    )
    return "".join(json.dumps(row) + "\n" for row in rows)


def kept_inputs(folder):
    return list((folder / "home").glob("**/jobs/*/inputs.tar"))


async def test_stale_results_are_replaced_as_the_job_ends_and_its_checkpoint_stays_whole(backend, tmp_path):
    await batch_that_answered(backend, tmp_path, [2, 0])
    (tmp_path / "pod/output/results.jsonl").write_text('{"output": "stale"}\n')
    (tmp_path / "pod/output/summary.json").write_text('{"remaining": 2}')
    job = await lose_the_pod(backend, tmp_path)
    assert (job.reason, kept_inputs(tmp_path)) == ("stuck", [])
    assert {"results.csv", "results.jsonl", "results.parquet"} <= {each.path for each in job.artifacts}
    assert answers((await fetch(backend, job, None, replace=False))[1]) == ["answer 0", "answer 2"]
    _, folder = await fetch_checkpoint(backend, job, None, replace=False)
    assert sorted(path.name for path in folder.iterdir()) == ["part-000001.jsonl", "part-000002.jsonl"]


async def test_results_that_hold_more_than_the_checkpoint_are_kept(backend, tmp_path):
    await batch_that_answered(backend, tmp_path, [0])
    (tmp_path / "pod/output/results.jsonl").write_text(lines_of("a", "b"))
    (tmp_path / "pod/output/summary.json").write_text('{"remaining": 1}')
    _, folder = await fetch(backend, await lose_the_pod(backend, tmp_path), None, replace=False)
    assert answers(folder) == pq.read_table(folder / "results.parquet")["output"].to_pylist() == ["a", "b"]


async def test_a_completed_job_whose_table_is_late_says_so_and_fetch_builds_it(
    backend, tmp_path, monkeypatch
):
    monkeypatch.setattr(rebuilding, "_CLOSING_SECONDS", 0)
    await batch_that_answered(backend, tmp_path, [0, 1, 2])
    (tmp_path / "pod/output/results.jsonl").write_text(lines_of("a", None, "c"))
    job = await lose_the_pod(backend, tmp_path, Result(None, ""))
    assert (job.status, [each.path for each in job.missing]) == ("completed", ["results.parquet"])
    job, folder = await fetch(backend, job, None, replace=False)
    assert (job.missing, kept_inputs(tmp_path)) == ([], [])
    assert pq.read_table(folder / "results.parquet")["output"].to_pylist() == ["a", None, "c"]
    assert json.loads((folder / "errors.jsonl").read_text())["index"] == 1


@pytest.mark.parametrize("closing_seconds", [600, 0])
async def test_results_that_came_home_without_their_checkpoint_get_their_table(
    backend, tmp_path, monkeypatch, closing_seconds
):
    async def commit_all_but_the_checkpoint(prefix, snapshot, check_driver):
        await files.write_manifest(prefix, Manifest(Result(exit_code=0), snapshot.files, 0))
        parts = [file for file in snapshot.files if file.path.startswith("checkpoint/")]
        await files.folder.delete([blob_key(prefix, file.sha256) for file in parts])

    files = backend.context.files
    monkeypatch.setattr(files, "commit", commit_all_but_the_checkpoint)
    monkeypatch.setattr(rebuilding, "_CLOSING_SECONDS", closing_seconds)
    await batch_that_answered(backend, tmp_path, [0, 1, 2])
    (tmp_path / "pod/output/results.jsonl").write_text(lines_of("a", "b", "c"))
    job, folder = await fetch(backend, await lose_the_pod(backend, tmp_path), None, replace=False)
    assert (job.status, job.missing) == ("completed", [])
    assert pq.read_table(folder / "results.parquet")["output"].to_pylist() == ["a", "b", "c"]


def test_requests_that_only_the_first_release_took_do_not_stop_a_rebuild(tmp_path):
    line = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Once"}}
    (tmp_path / "input.jsonl").write_text(json.dumps(line) + "\n")
    source = Source(tmp_path / "input.jsonl", "openai", [], 1, "", [])
    write_request_keys(source, {}, tmp_path / "keys")
    assert (tmp_path / "keys").exists()
    write_request_keys(source, {"system": "Be brief."}, tmp_path / "keys")
    assert not (tmp_path / "keys").exists()


async def test_an_engines_code_outlives_a_closed_terminal_and_still_hears_ctrl_c(tmp_path, monkeypatch):
    code = f"os.kill(os.getpid(), signal.SIGHUP); sys.exit(f'same group: {{os.getpgrp() == {os.getpgrp()}}}')"
    (tmp_path / "hung_up.py").write_text(f"import os, signal, sys; {code}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(PodleaseError, match="same group: True"):
        await rebuilding.run_engine_code("hung_up", "batch", tmp_path)


async def test_fetch_builds_what_there_was_no_time_for(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(rebuilding, "_CLOSING_SECONDS", 0)
    await batch_that_answered(backend, tmp_path, [1])
    job = await lose_the_pod(backend, tmp_path)
    assert (job.artifacts, len(kept_inputs(tmp_path))) == ([], 1)
    job, folder = await fetch(backend, job, None, replace=False)
    assert (answers(folder), kept_inputs(tmp_path)) == (["answer 1"], [])
    assert job.artifacts == (await backend.job(1)).artifacts


async def test_a_checkpoint_that_makes_no_sense_costs_no_other_output(backend, tmp_path):
    await batch_that_answered(backend, tmp_path, [1])
    part = tmp_path / "pod/checkpoint/part-000001.jsonl"
    part.write_text(part.read_text().replace('"rows":[[1,', '"rows":[[99,'))
    (tmp_path / "pod/output/note.txt").write_text("from setup")
    job = await lose_the_pod(backend, tmp_path)
    with pytest.raises(InputError, match=r"not built from its checkpoint.*`podlease fetch 1` tries again"):
        await fetch(backend, job, tmp_path / "out", replace=False)
    assert (job.reason, len(kept_inputs(tmp_path))) == ("stuck", 1)
    assert (tmp_path / "out/note.txt").read_text() == "from setup"


async def test_a_simulation_reports_every_round_that_it_checkpointed(backend, tmp_path):
    await submit(backend, tmp_path, simulate={"goal": "Fares?", "document_text": "A plan.", "rounds": 5})
    folder, panel = (
        tmp_path / "pod/checkpoint",
        Panel([Persona(1, "Ann", 40, "driver", "pay", "wary")], [], {}),
    )
    checkpoints.save_panel(folder, Setup("Fares?", 1, 7, "acme/tiny", "0" * 64), panel)
    for number in (1, 2, 3):
        post = Post(f"p{number}", number, 1, None, f"Words {number}", "oppose", [])
        checkpoints.save_round(folder, Round(number, [post], [], {}))
    (tmp_path / "pod/output/summary.json").write_text('{"status": "running", "rounds": 2}')
    _, out = await fetch(backend, await lose_the_pod(backend, tmp_path), None, replace=False)
    summary = json.loads((out / "summary.json").read_text())
    assert (summary["status"], summary["rounds"], summary["rounds_planned"]) == ("stopped", 3, 5)
    assert "Words 3" in (out / "report.html").read_text()


async def test_a_study_reports_each_replicate_as_far_as_it_was_checkpointed(backend, tmp_path):
    simulate = {"goal": "Fares?", "document_text": "A plan.", "rounds": 2, "replicates": 2}
    await submit(backend, tmp_path, simulate=simulate)
    folder, panel = tmp_path / "pod/checkpoint", Panel([Persona(1, "Ann", 40, "driver", "", "")], [], {})
    checkpoints.save_panel(folder, Setup("Fares?", 1, 7, "acme/tiny", "0" * 64), panel)
    for replicate, number in ((1, 1), (1, 2), (2, 1)):
        post = Post(f"p{number}", number, 1, None, f"Words of run {replicate}", "oppose", [])
        checkpoints.save_round(folder, Round(number, [post], [], {}), replicate)
    _, out = await fetch(backend, await lose_the_pod(backend, tmp_path), None, replace=False)
    summary = json.loads((out / "summary.json").read_text())
    assert (summary["status"], [entry["runs"] for entry in summary["stance_by_round"]]) == ("stopped", [2, 1])
    assert "Words of run 2" in (out / "2/report.html").read_text()


async def test_results_that_were_lost_and_then_rebuilt_are_not_listed_as_missing(backend, tmp_path):
    await batch_that_answered(backend, tmp_path, [0, 1, 2])
    job = await lose_the_pod(backend, tmp_path, unsent=["results.jsonl", "summary.json"])
    assert (job.reason, job.missing) == ("results_incomplete", [])
    assert "built from its checkpoint" in job.message
    assert len(answers((await fetch(backend, job, None, replace=False))[1])) == 3
