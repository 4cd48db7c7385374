"""`podlease doctor`, against real services on loopback."""

import asyncio
import contextlib
import socket
import sqlite3
import time

import httpx
import pytest
from support.hub import QWEN, QWEN_CONFIG, QWEN_FILES
from support.minio import running_minio
from support.server import TOKEN, idle_server
from support.stored_jobs import set_columns
from support.temporal import shared_temporal

from podlease.concurrency import in_background
from podlease.context import open_context
from podlease.db import schema
from podlease.db.database import Database
from podlease.doctor.checks import run_checks
from podlease.doctor.trial import plan_trial, submit_trial
from podlease.leasing.lease import Lease
from podlease.lifecycle.driver import this_driver
from podlease.runners.temporal.worker import run_worker
from podlease.settings import Settings
from podlease.world import World

DOCTOR = ("doctor", "--json")


@pytest.fixture
def silent():
    """The address of a port that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def closed():
    """The address of a port of ours that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def db(cli):
    opened = Database.open(f"sqlite:///{cli.home / 'podlease.db'}", time.time)
    yield opened
    opened.close()


def job_with_pod(cli, runpod, db, *, driver, seconds=600):
    """A job whose open lease has a pod at the emulator that runs nothing."""

    async def submit():
        settings = Settings(home=cli.home, **{name.lower(): value for name, value in runpod.env.items()})
        async with open_context(settings) as context:
            return await submit_trial(context, await plan_trial(context, "runpod")), context.provider(
                "runpod"
            ).account

    (job_id, account), now = asyncio.run(submit()), time.time()
    pod = runpod.add_foreign_pod(f"fishcloud-sim-j{job_id}", {"PODLEASE_LEASE_ID": f"lease{job_id}"})
    lease = Lease(
        f"lease{job_id}",
        "t",
        "runpod",
        account,
        "L4",
        "SECURE",
        0.5,
        {},
        now,
        now + seconds,
        "timeout",
        pod_id=pod.id,
    )
    db.leases.add(job_id, db.jobs.take(job_id, driver), lease)
    return pod


def test_parts_that_are_not_configured_are_no_failure_and_nothing_is_made(cli, podlease):
    ran = podlease(*DOCTOR)
    assert ran.json["ok"] and ran.statuses == {
        **dict.fromkeys(("settings", "database", "pods", "hub"), "ok"),
        **dict.fromkeys(("runpod", "ssh", "vast", "bucket", "temporal", "server"), "not_configured"),
    }
    assert not cli.home.exists()
    text = podlease("doctor").out
    assert "runpod         not configured  Jobs run" in text and text.endswith("\nNothing failed.\n")


@pytest.mark.parametrize(
    ("env", "name", "said"),
    [
        ({"MINIO_BUCKET": "b"}, "settings", "also needs MINIO_ENDPOINT"),
        ({"PODLEASE_PROVIDER": "lambda"}, "settings", "Choose `local` or `runpod`"),
        ({"PODLEASE_HOME": "/dev/null/home"}, "settings", "/dev/null is not a folder. Set PODLEASE_HOME"),
        ({"SSL_CERT_FILE": "missing.pem"}, "settings", "Check SSL_CERT_FILE"),
        ({"PODLEASE_PROVIDER": "runpod"}, "runpod", "set RUNPOD_API_KEY"),
        ({"PODLEASE_URL": "http://127.0.0.1:9"}, "server", "Set PODLEASE_TOKEN"),
    ],
)
def test_a_bad_setting_is_named_in_the_report_and_exits_2(podlease, env, name, said):
    ran = podlease(*DOCTOR, env=env, code=2)
    assert not ran.json["ok"] and ran.of(name).startswith("failed") and said in ran.of(name)


def test_the_runpod_key_is_tried_with_reads_alone_and_never_printed(podlease, runpod):
    assert "takes the key" in podlease(*DOCTOR).of("runpod")
    assert {call.request.method for call in runpod.calls} == {"GET"}
    ran = podlease(*DOCTOR, env={"RUNPOD_API_KEY": "rpa_mistyped"}, code=2)
    assert "Check RUNPOD_API_KEY" in ran.of("runpod") and "rpa_mistyped" not in ran.out + ran.err
    assert "strays would go unseen" in ran.of("pods")
    runpod.faults.fail("any", 500)
    assert "RunPod's status" in podlease(*DOCTOR, code=1).of("runpod")


def test_pods_are_told_apart_and_none_is_touched(cli, podlease, runpod, db):
    runpod.add_foreign_pod("a colleague's notebook")
    job_with_pod(cli, runpod, db, driver=this_driver())
    assert podlease(*DOCTOR).of("pods").endswith("deletion. Pods at work: 1, for $0.50 an hour.")

    namesake, left = runpod.add_foreign_pod("fishcloud-sim-j9"), job_with_pod(cli, runpod, db, driver=None)
    said = podlease(*DOCTOR).of("pods")
    assert said.startswith("warning") and namesake.id in said and "--any-owner" in said
    assert f"Pod {left.id} of job 2 ($0.50 an hour) has no controller" in said

    overdue = job_with_pod(cli, runpod, db, driver=None, seconds=-1)
    set_columns(db, schema.leases, "lease2", state="releasing")
    before = cli.query("SELECT * FROM leases"), cli.query("SELECT * FROM jobs")
    said = podlease(*DOCTOR, code=3).of("pods")
    assert f"Pod {overdue.id} of job 3 ($0.50 an hour) is still there, though its deadline" in said
    assert said.count(left.id) == 1 and "podlease reap" in said
    assert before == (cli.query("SELECT * FROM leases"), cli.query("SELECT * FROM jobs"))
    assert {call.request.method for call in runpod.calls} == {"GET"}

    # The database alone knows of an unconfirmed deletion, and that outranks a bad key.
    said = podlease(*DOCTOR, env={"RUNPOD_API_KEY": "revoked"}, code=3).of("pods")
    assert f"Pod {left.id} of job 2 ($0.50 an hour) is not confirmed gone" in said


@pytest.mark.parametrize(
    ("revision", "code", "said"), [("9999", 2, "Upgrade podlease"), ("0000", 0, "earlier")]
)
def test_another_versions_database_is_left_as_it_is(cli, podlease, db, revision, code, said):
    with contextlib.closing(sqlite3.connect(cli.home / "podlease.db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = ?", (revision,))
    ran = podlease(*DOCTOR, code=code)
    assert said in ran.of("database") and ran.statuses["pods"] == "not_checked"
    assert cli.query("SELECT * FROM alembic_version") == [(revision,)]


def test_a_database_that_is_damaged_or_down_fails_without_its_password(cli, podlease, closed):
    cli.home.mkdir()
    (cli.home / "podlease.db").write_text("not a database" * 100)
    ran = podlease(*DOCTOR, code=1)
    assert "not a database" in ran.of("database") and ran.statuses["hub"] == "ok"
    ran = podlease(*DOCTOR, env={"PODLEASE_DATABASE_URL": f"postgres://me:hunter2@{closed}/jobs"}, code=1)
    assert "Check PODLEASE_DATABASE_URL" in ran.of("database") and "hunter2" not in ran.out + ran.err


def test_a_bucket_is_tried_and_left_empty(podlease):
    with running_minio() as minio:
        env = minio.new_bucket()
        assert podlease(*DOCTOR, env=env).statuses["bucket"] == "ok"
        assert minio.client.list_objects_v2(Bucket=env["MINIO_BUCKET"])["KeyCount"] == 0
        ran = podlease(*DOCTOR, env=env | {"MINIO_SECRET_KEY": "mistyped-secret"}, code=2)
        assert "Check MINIO_SECRET_KEY" in ran.of("bucket") and "mistyped-secret" not in ran.out + ran.err
        assert "Create the bucket" in podlease(*DOCTOR, env=env | {"MINIO_BUCKET": "nope"}, code=2).of(
            "bucket"
        )


def test_temporal_its_namespace_and_its_workers_are_looked_for(cli, podlease, hub, db, closed):
    env = {"TEMPORAL_ADDRESS": shared_temporal().address}
    assert "Start `podlease worker`" in podlease(*DOCTOR, env=env).of("temporal")
    assert "Namespace nope" in podlease(*DOCTOR, env=env | {"TEMPORAL_NAMESPACE": "nope"}, code=1).of(
        "temporal"
    )
    assert "can't be reached" in podlease(*DOCTOR, env={"TEMPORAL_ADDRESS": closed}, code=1).of("temporal")

    async def beside_a_worker():
        settings = Settings(
            home=cli.home, temporal_address=env["TEMPORAL_ADDRESS"], hf_endpoint=hub.url, secret_key="k" * 40
        )
        async with open_context(settings) as context, in_background(run_worker(context)):
            while (found := (await run_checks(settings))["temporal"]).status == "warning":
                await asyncio.sleep(0.5)
        return found

    assert "Workers seen lately: 1" in asyncio.run(beside_a_worker()).message


def test_a_server_is_asked_for_its_health_and_its_overdue_pods(cli, podlease, runpod, db):
    with idle_server(Settings(home=cli.home)) as server:
        env = {"PODLEASE_URL": server.url, "PODLEASE_TOKEN": TOKEN, "PODLEASE_HOME": str(cli.folder)}
        assert podlease(*DOCTOR, env=env).of("server").startswith(f"ok: {server.url} takes the token")
        ran = podlease(*DOCTOR, env=env | {"PODLEASE_TOKEN": "mistyped-token"}, code=2)
        assert "Check PODLEASE_TOKEN" in ran.of("server") and "mistyped-token" not in ran.out + ran.err
        server.state.runner.down = True
        assert "its Temporal does not answer" in podlease(*DOCTOR, env=env, code=1).of("server")
        job_with_pod(cli, runpod, db, driver=None, seconds=-1)
        assert "may still be billing: 1" in podlease(*DOCTOR, env=env, code=3).of("server")


def test_the_hub_must_open_the_tiers_models(podlease, hub):
    hub.add(QWEN, QWEN_CONFIG, QWEN_FILES, gated=True)
    assert "is gated. Accept its terms" in podlease(*DOCTOR, code=2).of("hub")
    ran = podlease(*DOCTOR, env={"HF_TOKEN": hub.token})
    assert ran.of("hub").endswith("with the token.") and hub.token not in ran.out
    hub.outage = 401
    assert f"{hub.url} refuses the token" in podlease(*DOCTOR, env={"HF_TOKEN": "hf_revoked"}, code=2).of(
        "hub"
    )
    hub.outage = 503
    ran = podlease(*DOCTOR, env={"HF_ENDPOINT": hub.url.replace("//", "//me:hunter2@")}, code=1)
    assert "Check HF_ENDPOINT" in ran.of("hub") and "hunter2" not in ran.out + ran.err


async def test_offline_the_default_hub_is_only_a_warning_and_a_private_bucket_is_no_use_to_runpod(tmp_path):
    def offline(request):
        raise httpx.ConnectError("no network")

    bucket = {"minio_access_key": "a", "minio_secret_key": "s", "minio_bucket": "b"}
    settings = Settings(
        home=tmp_path,
        provider="runpod",
        runpod_api_url="https://api.runpod.io/v2",
        hf_endpoint="https://huggingface.co",
        minio_endpoint="http://localhost:9000",
        **bucket,
    )
    found = await run_checks(settings, World(transport=httpx.MockTransport(offline)))
    assert found["hub"].status == "warning" and "a rented pod could never reach" in found["bucket"].message


def test_services_that_never_answer_are_given_up_on(podlease, silent, monkeypatch):
    monkeypatch.setattr("podlease.doctor.checks.CHECK_SECONDS", 1)
    url = f"http://{silent}"
    env = {"RUNPOD_API_KEY": "k", "RUNPOD_API_URL": url, "PODLEASE_URL": url, "PODLEASE_TOKEN": "t"}
    env |= {"HF_ENDPOINT": url, "TEMPORAL_ADDRESS": silent, "MINIO_ENDPOINT": url, "MINIO_BUCKET": "b"}
    env |= {"VAST_API_KEY": "k", "VAST_URL": url}
    env |= {"PODLEASE_SSH_HOSTS": silent, "PODLEASE_SSH_COMMAND": "sh -c 'exec cat'"}
    ran = podlease(*DOCTOR, env=env | {"MINIO_ACCESS_KEY": "a", "MINIO_SECRET_KEY": "s"}, code=1)
    for name in ("runpod", "vast", "ssh", "bucket", "temporal", "server", "hub"):
        assert ran.of(name).startswith("failed: No answer in 1 s"), name


def test_a_database_that_never_answers_is_given_up_on(podlease, silent, monkeypatch):
    monkeypatch.setattr("podlease.doctor.database.DATABASE_SECONDS", 0.2)
    env = {"PODLEASE_DATABASE_URL": f"postgres://me@{silent}/jobs?connect_timeout=600"}
    assert podlease(*DOCTOR, env=env, code=1).of("database").startswith("failed: No answer in 0.2 s")
