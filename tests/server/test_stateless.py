"""A front that keeps nothing, and two `podlease worker`s, on real Temporal, PostgreSQL and MinIO."""

import contextlib
import shutil

from support.cli import Cli, until
from support.minio import running_minio
from support.postgres import shared_postgres
from support.server import Server, tar_of
from support.temporal import shared_temporal

from podlease.testing import serve

RUN = """
echo run >> $PODLEASE_OUTPUT_DIR/runs; echo waiting; until [ -e "$GATE" ]; do sleep 0.2; done
echo $(cat input.txt) ${#KEY} > $PODLEASE_OUTPUT_DIR/result
"""


def test_jobs_outlive_their_front_and_a_worker(tmp_path, hub):
    with contextlib.ExitStack() as stack:
        rentals = stack.enter_context(serve(folder=tmp_path / "pods", limits={}))
        postgres = shared_postgres()
        env = {
            **rentals.env,
            **stack.enter_context(running_minio()).new_bucket(),
            "PODLEASE_PROVIDER": "runpod",
            "PODLEASE_DATABASE_URL": postgres.new_database(),
            "PODLEASE_SECRET_KEY": "shared-by-front-and-workers",
            "TEMPORAL_ADDRESS": shared_temporal().address,
            "HF_ENDPOINT": hub.url,
        }

        def worker(name):
            (tmp_path / name).mkdir()
            machine = stack.enter_context(contextlib.closing(Cli(tmp_path / name)))
            return machine.start("worker", env=env)

        first = worker("first")
        front = stack.enter_context(Server(tmp_path / "front", env))
        upload = front.http.post("/api/uploads", content=tar_of({"input.txt": b"uploaded"})).json()["id"]
        job = {"run": RUN, "upload": upload, "secrets": {"KEY": "twelve-chars"}}
        job["env"] = {"GATE": str(tmp_path / "gate")}

        def submit(key):
            return front.http.post("/api/jobs", json=job, headers={"Idempotency-Key": key})

        front.prints(submit("one").json()["id"], "waiting")
        worker("second")
        front.kill()
        shutil.rmtree(front.home)
        front.start()
        assert [submit(key).json()["id"] for key in ("one", "two")] == [1, 2]
        front.prints(2, "waiting")
        first.kill()

        assert "uploaded" in front.http.post("/api/jobs/1/exec", json={"command": "cat input.txt"}).text
        (tmp_path / "gate").touch()
        for job_id in (1, 2):
            assert front.ended(job_id)["status"] == "completed"
            files = [
                front.http.get(f"/api/jobs/{job_id}/artifacts/{name}").text for name in ("runs", "result")
            ]
            assert files == ["run\n", "uploaded 12\n"]
        assert (len(rentals.history), rentals.pods) == (2, [])
        assert [path for path in front.home.rglob("*") if path.is_file()] == []

        with postgres.outage(env["PODLEASE_DATABASE_URL"]):
            assert front.http.get("/healthz").status_code == 503
            assert submit("three").status_code == 503
        until(lambda: front.http.get("/healthz").status_code == 200)
