"""The remote backend, against the real front. No job runs here: test_serve.py has those that do."""

import asyncio
import json
import os
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import pytest
from support.server import TOKEN, idle_server
from typer.testing import CliRunner

from podlease import Client, InputError, NetworkError, NotFoundError
from podlease.backends.in_process import open_in_process
from podlease.backends.remote import open_remote
from podlease.cli import app
from podlease.errors import MissingRoutingError
from podlease.jobs.file.load import JobFile, load_job_file
from podlease.settings import Settings
from podlease.shared.messages import Result
from podlease.testing.virtual_time import run_virtual
from podlease.world import World


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PODLEASE_HOME", str(tmp_path / "client"))


def remote(api, transport=None):
    return open_remote(Settings(url=api.url, token=TOKEN), World(transport=transport))


class Meddling(httpx.AsyncHTTPTransport):
    """Passes requests on, and calls `meddle` when the server has answered the first POST to `path`."""

    def __init__(self, path, meddle):
        super().__init__(verify=False)
        self._path, self._meddle = path, meddle

    async def handle_async_request(self, request):
        response = await super().handle_async_request(request)
        if (request.method, request.url.path) == ("POST", self._path):
            self._path = None
            await response.aclose()
            await self._meddle()
        return response


async def test_a_plan_is_the_same_through_a_server_and_uploads_nothing(api, settings, tmp_path):
    (tmp_path / "rows.csv").write_text("text\na\nb\n")
    job = {
        "batch": {"input": "rows.csv", "prompt": "{text}", "schema": {"type": "object"}},
        "files": ["rows.csv"],
    }
    job_file = JobFile.of(job | {"gpu": {"cuda": "12.9", "memory": 40}, "budget": 3}, tmp_path)
    async with remote(api) as far, open_in_process(settings) as near:
        plan = await far.plan(job_file, provider="RunPod")
        here = await near.plan(job_file)
        assert "only for `hold`" in here.notes.pop()
        assert plan == here
        assert not (settings.home / "uploads").exists()
        assert api.db.jobs.definition(await far.submit(job_file, plan)) == plan.definition
        assert await far.offers(None, None, 2, ["US"]) == await near.offers(None, None, 2, ["US"])


async def test_a_job_on_a_server_is_held_to_the_most_that_its_plan_showed(api, tmp_path):
    job_file = JobFile.of({"run": "true"}, tmp_path)
    async with remote(api) as backend:
        plan = await backend.plan(job_file)
        job_id = await backend.submit(job_file, plan)
    assert api.db.jobs.definition(job_id).params.budget == pytest.approx(plan.worst_case_usd)


async def test_the_servers_refusal_names_the_line_of_the_users_file(api, tmp_path):
    (tmp_path / "job.yaml").write_text("run: x\ngpu:\n  count: 1\n  type: L41S\n")
    async with remote(api) as backend:
        with pytest.raises(InputError, match=r"^job\.yaml:4: unknown GPU type"):
            await backend.plan(load_job_file("job.yaml"))
        await backend.delete_routing("small")
        with pytest.raises(MissingRoutingError, match="tier small"):
            await backend.plan(load_job_file("job.yaml"))


def test_the_commands_read_and_change_the_servers_state(api, tmp_path, monkeypatch):
    monkeypatch.setenv("PODLEASE_URL", api.url)
    monkeypatch.setenv("PODLEASE_TOKEN", TOKEN)

    def command(line):
        ran = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert ran.exit_code == 0, ran.output
        return json.loads(ran.stdout) if "--json" in line else ran.stdout

    (tmp_path / "job.yaml").write_text("run: x\nname: far\n")
    assert "L40S" in command("plan job.yaml") and "H200" in command("offers")
    assert [command("run job.yaml --detach --yes --json")["id"] for _ in range(2)] == [1, 2]
    api.db.events.add(1, "log", source="engine", text="hello\n")
    api.complete(1, {"a.txt": b"made there"})
    assert command("cancel 2 --json")["status"] == "cancelled"
    assert [(job["id"], job["name"]) for job in command("jobs --json")] == [(2, "far"), (1, "far")]
    assert [len(command(f"jobs --json --name {text}")) for text in ("AR", "near")] == [2, 0]
    assert command("status 1 --json")["artifacts"] == api.http.get("/api/jobs/1/artifacts").json()
    assert command("logs 1") == "hello\n"
    for name in ("fetch", "attach"):
        command(f"{name} 1 --out {name}")
        assert (tmp_path / name / "a.txt").read_text() == "made there"
    command("tiers set small max_rounds=3")
    command("tiers delete large")
    assert [(row.tier, row.max_rounds) for row in api.db.tiers.all()] == [("small", 3), ("medium", 100)]
    assert not (tmp_path / "client" / "podlease.db").exists()


def test_reap_asks_the_server(api, catalog, monkeypatch, tmp_path):
    monkeypatch.setenv("PODLEASE_URL", api.url)
    monkeypatch.setenv("PODLEASE_TOKEN", TOKEN)
    namesake, other = catalog.add_foreign_pod("fishcloud-sim-j7"), catalog.add_foreign_pod("a notebook")
    assert "no lease for them: 1" in CliRunner().invoke(app, ["reap"]).stdout
    refused = api.http.post("/api/reap/strangers", params={"provider": "runpod", "pod_id": other.id})
    ran = CliRunner().invoke(app, ["reap", "--any-owner", "--yes", "--json"])
    assert [(pod["pod_id"], pod["outcome"]) for pod in json.loads(ran.stdout)["by_name"]] == [
        (namesake.id, "deleted")
    ]
    assert (refused.status_code, other.deleted_at) == (404, None) and namesake.deleted_at is not None
    assert not (tmp_path / "client" / "podlease.db").exists()
    catalog.delete(other.id)


def test_mistakes_in_the_settings_are_told_plainly(api, hub):
    for client, said in (
        (Client(api.url), "needs its token"),
        (Client(api.url, "wrong"), "refused the token"),
        (Client(hub.url, TOKEN), "Check PODLEASE_URL"),
        (Client("localhost:8000", TOKEN), "not an address"),
    ):
        with pytest.raises(InputError, match=said):
            client.jobs()
    with pytest.raises(InputError, match="offers only runpod, not local"):
        Client(api.url, TOKEN).submit({"run": "x"}, provider="local")
    with pytest.raises(NotFoundError, match="no job 1"):
        Client(f"{api.url}/", TOKEN).status(1)


def test_files_over_the_servers_limit_are_refused_before_they_are_sent(settings, tmp_path):
    (tmp_path / "large").write_bytes(bytes(2**20))
    with (
        idle_server(settings, max_upload_bytes=2**19) as api,
        pytest.raises(InputError, match="server's limit"),
    ):
        Client(api.url, TOKEN).submit({"run": "x", "files": ["large"]})


@pytest.mark.parametrize("path", ["/api/uploads", "/api/jobs"])
async def test_a_lost_answer_makes_no_second_job(api, tmp_path, path):
    async def lose():
        raise httpx.ReadError("cut off")

    (tmp_path / "a.txt").write_text("a")
    job_file = JobFile.of({"run": "x", "files": ["a.txt"]}, tmp_path)
    async with remote(api, Meddling(path, lose)) as backend:
        assert await backend.submit(job_file, await backend.plan(job_file)) == 1
        assert len(await backend.jobs()) == 1


async def test_an_interrupt_in_the_midst_of_submitting_leaves_no_job_running(api, tmp_path):
    async def interrupt():
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    job_file = JobFile.of({"run": "x"}, tmp_path)
    async with remote(api, Meddling("/api/jobs", interrupt)) as backend:
        with pytest.raises(asyncio.CancelledError):
            await asyncio.create_task(backend.submit(job_file, await backend.plan(job_file)))
        assert [job.status for job in await backend.jobs()] == ["cancelled"]


def test_a_download_goes_on_from_where_it_stopped(api, tmp_path):
    files = {"a/b c?.bin": bytes(range(256)) * 100, "empty": b""}
    api.complete(api.submit(run="x"), files)
    client, out = Client(api.url, TOKEN), tmp_path / "out"
    (out / "a").mkdir(parents=True)
    (out / "a" / f".{client.status(1).artifacts[0].sha256[:32]}.part").write_bytes(files["a/b c?.bin"][:999])
    assert {name: (client.fetch(1, out=out) / name).read_bytes() for name in files} == files
    assert (
        client.fetch(1) == tmp_path / "client" / "artifacts" / f"at-127.0.0.1-{urlsplit(api.url).port}" / "1"
    )


def test_an_outage_is_waited_out_for_minutes_and_a_lost_cancel_is_told(api):
    job = api.http.get(f"/api/jobs/{api.submit(run='x')}").json()

    async def story():
        loop = asyncio.get_running_loop()
        began = loop.time()

        def answer(request):
            now = loop.time() - began
            if 1 < now < 100:
                raise httpx.ConnectError("refused")
            return httpx.Response(502) if 100 <= now < 200 or now > 205 else httpx.Response(200, json=job)

        async with remote(api, httpx.MockTransport(answer)) as backend:
            driving = asyncio.create_task(backend.drive(1))
            await asyncio.sleep(210)
            assert not driving.done()
            for _ in range(3):
                driving.cancel()
                await asyncio.sleep(1)
            with pytest.raises(NetworkError, match="Job 1 was NOT cancelled"):
                await driving
        async with remote(api, httpx.MockTransport(answer)) as backend:
            with pytest.raises(NetworkError, match="502"):
                async with asyncio.timeout(30):
                    await backend.jobs()  # it has never answered this one

    run_virtual(story)


def test_a_client_needs_no_server_extra_and_reads_without_sqlalchemy(api):
    script = """
import json, sys
sys.modules.update(dict.fromkeys("boto3 cryptography fastapi jinja2 psycopg temporalio".split()))
import podlease, podlease.cli
client = podlease.Client(*sys.argv[1:])
client.jobs()
light = "sqlalchemy" not in sys.modules
print(json.dumps([light, client.submit({"run": "x"}).status]))
sys.argv[1:] = ["serve"]
podlease.cli.main()
"""
    ran = subprocess.run([sys.executable, "-c", script, api.url, TOKEN], capture_output=True, text=True)
    assert json.loads(ran.stdout) == [True, "queued"], ran.stderr
    assert ran.returncode == 2
    assert "needs podlease's `server` extra" in ran.stderr


async def test_a_request_may_choose_among_the_servers_providers(settings, tmp_path):
    with idle_server(settings.model_copy(update={"provider": "runpod,local"})) as api:
        client = settings.model_copy(update={"url": api.url, "token": TOKEN})
        job_file = JobFile.of({"run": "true"}, tmp_path)
        async with open_remote(client) as backend:
            for asked, names in (
                ("local, RunPod", {"local", "runpod"}),
                (None, {"local", "runpod"}),
                ("local", {"local"}),
            ):
                assert {
                    each.provider for each in (await backend.offers(asked, None, 1, ())).accepted
                } == names
            with pytest.raises(InputError, match="offers only runpod,local"):
                await backend.offers("runpod,ssh", None, 1, ())
            for asked in ("local", "runpod"):
                job_id = await backend.submit(job_file, await backend.plan(job_file, provider=asked))
                assert api.db.jobs.definition(job_id).providers == asked
        answers = [
            api.http.post("/api/plans", json={"run": "true", "provider": "runpod,ssh"}),
            api.http.get("/api/offers", params={"provider": "ssh"}),
        ]
        assert [(each.status_code, "offers only" in each.text) for each in answers] == [(422, True)] * 2


@pytest.mark.parametrize("through_a_server", [True, False])
def test_the_commands_show_a_traceback_that_many_lines_have_buried(api, settings, through_a_server):
    job_id = api.submit(run="true")
    for text in ("Traceback (most recent call last):\n  load()\nKeyError: 'rate'\n", "harmless\n" * 2000):
        api.db.events.add(job_id, "log", source="engine", text=text)
    api.db.jobs.end(job_id, 0, Result("engine_failed", "It exited with code 3.\n  harmless", 3), [], None)
    env = {"PODLEASE_URL": api.url, "PODLEASE_TOKEN": TOKEN}
    env = env if through_a_server else {"PODLEASE_HOME": str(settings.home)}
    ran = CliRunner().invoke(app, ["status", str(job_id)], env=env, catch_exceptions=False)
    assert "    load()\n  KeyError: 'rate'\n" in ran.stdout
    ran = subprocess.run(
        [sys.executable, "-m", "podlease", "attach", str(job_id)],
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 1 and "    load()\n  KeyError: 'rate'\n" in ran.stderr
