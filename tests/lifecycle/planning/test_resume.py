"""What --resume takes for a change, in this process and through a server. No job here is run."""

import contextlib
import dataclasses
import hashlib
import json
import time
from pathlib import Path

import pytest
from support.hub import QWEN, StandInHub
from support.market import catalog
from support.server import TOKEN, idle_server
from support.stored_jobs import set_columns

from podlease.backends import fetching, open_backend
from podlease.db import schema
from podlease.db.database import Database
from podlease.errors import InputError
from podlease.jobs.file.load import load_job_file
from podlease.jobs.views import Artifact
from podlease.providers import RunPodProvider
from podlease.settings import Settings
from podlease.shared.messages import FileEntry, Result, Snapshot
from podlease.storage.job_files import blob_key

JOB = "run: python train.py\nfiles: [.]\n"


@pytest.fixture
def hub():
    with StandInHub() as standing_in:
        yield standing_in


@pytest.fixture
def settings(tmp_path, monkeypatch, hub):
    async def offers(self, *, count=1, countries=()):
        return catalog("SECURE", "COMMUNITY", count=count)

    monkeypatch.setattr(RunPodProvider, "offers", offers)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("PODLEASE_HOME", str(tmp_path / "client"))
    write({"job.yaml": JOB, "train.py": "crash()", "old.txt": "x"})
    return Settings(home=tmp_path / "home", provider="runpod", runpod_api_key="key", hf_endpoint=hub.url)


@pytest.fixture(params=["in process", "through a server"])
async def backend(request, settings):
    with contextlib.ExitStack() as stack:
        if request.param == "through a server":
            url = stack.enter_context(idle_server(settings, ending=True)).url
            settings = settings.model_copy(update={"url": url, "token": TOKEN})
        async with open_backend(settings) as opened:
            yield opened


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


async def submit(backend, *overrides, **options):
    job_file = load_job_file("job.yaml", overrides)
    plan = await backend.plan(job_file, **options)
    job_id = await backend.submit(job_file, plan)
    if hasattr(backend, "context"):
        backend.context.db.jobs.end(job_id, 0, Result("cancelled"))
    return plan


async def test_the_files_that_differ_are_named_and_changed_goes_ahead(backend):
    await submit(backend)
    write({"train.py": "work()", "new.txt": "y"})
    Path("old.txt").unlink()
    with pytest.raises(InputError, match=r"new.txt is new, old.txt is gone, train.py differs.*add --changed"):
        await backend.plan(load_job_file("job.yaml"), resume=1)
    plan = await submit(backend, resume=1, changed=True)
    assert any("although its input (new.txt" in note for note in plan.notes)
    assert (await backend.job(2)).resumed_from == 1


async def test_neither_the_out_folder_nor_an_edited_job_file_is_a_change(backend):
    await submit(backend, out=Path("out"))
    write({"out/result.csv": "1", "job.yaml": JOB.replace("train.py", "train.py --slowly") + "timeout: 9m\n"})
    plan = await submit(backend, resume=1, out=Path("out"))
    assert (plan.inputs.paths, plan.inputs.skipped) == (["job.yaml", "old.txt", "train.py"], ["out/"])
    assert "This job differs from job 1 in `run`." in plan.notes


async def test_a_branch_that_has_moved_is_a_change_and_its_old_name_is_not(backend, hub):
    first = hub.models[QWEN]
    await submit(backend, f"model={QWEN}")
    await submit(backend, f"model={QWEN}@{first.commit}", resume=1)
    hub.models[QWEN] = dataclasses.replace(first, commit="f" * 40)
    with pytest.raises(InputError, match=f"revision \\(commit {first.commit} to f+\\) has changed"):
        await submit(backend, f"model={QWEN}", resume=1)


async def test_a_batch_can_not_be_resumed_with_other_rows_even_with_changed(backend):
    write({"job.yaml": "batch: {input: in.jsonl}\n", "in.jsonl": '{"prompt": "a"}\n'})
    await submit(backend)
    write({"in.jsonl": '{"prompt": "b"}\n'})
    with pytest.raises(InputError, match=r"what `batch` reads.*even with --changed"):
        await submit(backend, resume=1, changed=True)


async def test_a_job_with_only_its_archives_digest_resumes_if_that_is_the_same(settings):
    async with open_backend(settings) as backend:
        await submit(backend)
        next(settings.home.rglob("input-digests.json")).unlink()
        await submit(backend, resume=1)
        write({"train.py": "work()"})
        with pytest.raises(InputError, match="its input has changed"):
            await submit(backend, resume=1)
        assert (await submit(backend, resume=1, changed=True)).resumed_from == 1


async def test_only_a_server_lowers_the_timeout_and_it_says_so(backend):
    plan = await backend.plan(load_job_file("job.yaml", ["timeout=20h"]))
    said = any("This server lowers `timeout`" in note for note in plan.notes)
    assert said == (plan.definition.params.timeout < 20 * 3600) == (not hasattr(backend, "context"))


async def test_a_checkpoint_is_fetched_through_a_server(settings):
    entry = FileEntry("checkpoint/step 9/weights", 4, hashlib.sha256(b"half").hexdigest())
    with idle_server(settings) as api:
        job_id, prefix = api.submit(run="train"), "jobs/key/lease/"
        (settings.home / prefix / "blobs").mkdir(parents=True)
        (settings.home / blob_key(prefix, entry.sha256)).write_bytes(b"half")
        (settings.home / prefix / "snapshot.json").write_text(
            json.dumps(dataclasses.asdict(Snapshot(1, [entry])))
        )
        api.db.jobs.end(job_id, 0, Result("engine_failed"), [], prefix)
        async with open_backend(settings.model_copy(update={"url": api.url, "token": TOKEN})) as backend:
            job = await backend.job(job_id)
            _, checkpoint = await fetching.fetch_checkpoint(backend, job, None, replace=False)
            _, outputs = await fetching.fetch(backend, job, None, replace=False)
        assert ((checkpoint / "step 9/weights").read_text(), list(outputs.iterdir())) == ("half", [])


async def deliver(backend, settings, job_id, out, files, *, checkpoint=False):
    """Store these files as the job's outputs and as its checkpoint, and fetch the one or the other."""
    prefix, artifacts = f"jobs/{job_id}/lease/", []
    (settings.home / prefix / "blobs").mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        digest = hashlib.sha256(text.encode()).hexdigest()
        artifacts.append(Artifact(path=name, size=len(text), sha256=digest))
        (settings.home / blob_key(prefix, digest)).write_text(text)
    entries = [FileEntry(f"checkpoint/{each.path}", each.size, each.sha256) for each in artifacts]
    (settings.home / prefix / "snapshot.json").write_text(
        json.dumps(dataclasses.asdict(Snapshot(1, entries)))
    )
    with contextlib.closing(Database.open(settings.database_url, time.time)) as db:
        db.jobs.set_outputs(job_id, [] if checkpoint else artifacts, [])
        set_columns(db, schema.jobs, job_id, snapshot_prefix=prefix)
    bring = fetching.fetch_checkpoint if checkpoint else fetching.fetch
    await bring(backend, await backend.job(job_id), Path(out), replace=True)


async def test_delivered_files_are_neither_sent_nor_a_change_unless_they_were_edited(backend, settings):
    await submit(backend, out=Path("out"))
    await deliver(backend, settings, 1, "out", {"plots/loss.csv": "1"})
    await deliver(backend, settings, 1, "../elsewhere", {"plots/loss.csv": "1"})
    await deliver(backend, settings, 1, "ck", {"weights": "2"}, checkpoint=True)
    await submit(backend, resume=1, out=Path("out2"))
    await deliver(backend, settings, 2, "out2", {"loss.csv": "3"})
    await deliver(backend, settings, 2, ".", {"loss.csv": "3"})
    for earlier in (1, 2):
        inputs = (await backend.plan(load_job_file("job.yaml"), resume=earlier)).inputs
        assert inputs.paths == ["job.yaml", "old.txt", "train.py"]
        assert inputs.skipped == ["ck/", "loss.csv", "out/", "out2/"]
    write({"ck/weights": "4", "out/mine.csv": "1"})
    with pytest.raises(InputError, match=r"its input \(ck/weights is new, out/mine.csv is new\)"):
        await submit(backend, resume=1)


async def test_a_job_of_the_first_release_is_resumed_without_its_out_folder(settings):
    async with open_backend(settings) as backend:
        await submit(backend, out=Path("out"))
        backend.out_dir(await backend.job(1), Path("out"))
        next(settings.home.glob("jobs/*/input-digests.json")).unlink()
        write({"out/loss.csv": "1"})
        assert "out/loss.csv" not in (await submit(backend, resume=1)).inputs.paths


async def test_delivered_files_are_sent_when_they_are_input(backend, settings):
    await submit(backend)
    await deliver(backend, settings, 1, "data", {"rows.csv": "1"})
    named = await backend.plan(load_job_file("job.yaml", ["files=[., data]"]), resume=1, changed=True)
    assert "data/rows.csv" in named.inputs.paths
    assert "data/rows.csv" in (await submit(backend)).inputs.paths
    await deliver(backend, settings, 2, ".", {"old.txt": "written over"})
    assert {"data/rows.csv", "old.txt"} < set((await submit(backend, resume=2)).inputs.paths)
