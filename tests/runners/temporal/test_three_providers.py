"""One sharded batch on a real sshd, the Vast.ai emulator and the RunPod emulator, under Temporal with a bucket."""

import contextlib
import json
from dataclasses import replace

import pytest
from support.cluster import Cluster, until
from support.engines import TINY
from support.hub_files import needed_files
from support.postgres import shared_postgres
from support.standin_model import install_as_vllm
from support.temporal import shared_temporal

from podlease.db.groups import Groups
from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.pack import pack_inputs
from podlease.settings import Settings, variable
from podlease.testing import serve, serve_vast
from podlease.testing.vast import Machine

PROVIDERS = ["ssh", "vast", "runpod"]
WORDS = [f"word-{number}" for number in range(120)]


@pytest.mark.timeout(600)
async def test_a_sharded_batch_spans_three_providers(tmp_path, ssh, hub, bucket_env, monkeypatch):
    hub.models[TINY] = needed_files()
    monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    gate, image, box = tmp_path / "gate", tmp_path / "image", ssh.add_host()
    box.install_gpus(1)
    for folder in (box.bin, image):
        install_as_vllm(folder, gate=str(gate))
    (tmp_path / "in.csv").write_text("\n".join(["word", *WORDS]))
    # One row at a time, or the first pod would take them all and the others would not be needed.
    batch = {"input": "in.csv", "prompt": "{word}", "max_tokens": 20, "concurrency": 1}
    job_file = JobFile.of(
        {"model": TINY, "gpu": "cheapest", "cloud": "ALL", "pods": 3, "batch": batch}, tmp_path
    )

    async with contextlib.AsyncExitStack() as stack:
        runpod = stack.enter_context(serve(folder=tmp_path / "runpod", path=[image], limits={}))
        # The free machine has one card, and this is the only machine that is cheaper than RunPod's.
        only = [Machine(101, "RTX 4090", 0.01, traffic_cost=0)]
        vast = stack.enter_context(serve_vast(folder=tmp_path / "vast", path=[image], machines=only))
        env = ssh.env | vast.env | bucket_env
        cluster = Cluster(
            tmp_path,
            runpod,
            provider="runpod,vast,ssh",
            database_url=shared_postgres().new_database(),
            temporal_address=shared_temporal().address,
            **{name: env[variable(name)] for name in Settings.model_fields if variable(name) in env},
        )
        await stack.enter_async_context(contextlib.aclosing(cluster))
        await cluster.start(workers=0)
        for name in ("first", "second"):  # They share no folder, so all must pass through the bucket.
            cluster.add_worker(home=tmp_path / name)

        packed = tmp_path / "inputs.tar"
        plan = await cluster.service.plan(job_file, pack_inputs(job_file, packed), packed, {})
        assert [offer.provider for offer in plan.ranking.accepted[:3]] == PROVIDERS
        assert plan.estimate.usd == 0 < plan.estimate.usd_high
        assert "which another machine can't reach" in " ".join(
            plan.notes
        )  # Nothing says that `box` is this one.
        parent = await cluster.service.submit(replace(plan, packed=packed), {})

        def all_at_work():
            members = Groups(cluster.db).members(parent)
            assert not any(member.ended for member in members), members
            return all(member.has_run for member in members)

        await until(all_at_work, 300)
        gate.touch()
        job = await cluster.ended(parent)

        assert job.status == "completed", job.message
        assert {(pod.provider, pod.state) for pod in job.pods} == {(name, "gone") for name in PROVIDERS}
        spent = cluster.service.reports.costs("provider", None, None)
        assert {row.key: row.total_usd > 0 for row in spent.rows} == {
            "runpod": True,
            "vast": True,
            "ssh": False,
        }
        assert spent.total.total_usd == pytest.approx(job.cost_usd, abs=1e-5)
        results = next(each for each in job.artifacts if each.path == "results.jsonl")
        lines = b"".join(
            [piece async for piece in cluster.service.read_artifact(parent, results)]
        ).splitlines()
        assert [json.loads(line)["output"] for line in lines] == [f"echo: {word}" for word in WORDS]
        assert (runpod.pods, vast.pods) == ([], [])
        await until(box.is_clean)
