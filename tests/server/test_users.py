"""Tokens and their end, a budget as its user meets it, and the `users` command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from support.server import TOKEN, api_client, idle_server, tar_of
from support.team import add_user, token_of
from typer.testing import CliRunner

from podlease.cli import app
from podlease.errors import ForbiddenError, InputError, NotFoundError

EXAMPLE = Path(__file__).parents[2] / "examples" / "team.sh"


@pytest.mark.parametrize("ending", ["POST /api/users/ada/rotate", "DELETE /api/users/ada"])
def test_an_ended_token_takes_its_logins_and_streams_with_it_on_every_server(api, settings, ending):
    with (
        idle_server(settings) as other,
        add_user(api, "ada") as first,
        httpx.Client(trust_env=False) as browser,
    ):
        token = token_of(first)
        first.post("/api/jobs", json={"run": "true"}).raise_for_status()
        browser.post(f"{other.url}/login", data={"token": token})
        assert browser.get(f"{other.url}/jobs/1").status_code == 200
        with api_client(other.url, token) as ada, ada.stream("GET", "/api/jobs/1/events") as stream:
            lines = stream.iter_lines()
            assert next(lines) == "id: 1"

            answer = api.http.request(*ending.split()).raise_for_status().json()

            assert ada.get("/api/jobs").status_code == 401
            assert browser.get(f"{other.url}/jobs/1").status_code == 401
            assert browser.post(f"{other.url}/login", data={"token": token}).status_code == 401
            with pytest.raises(httpx.RemoteProtocolError):
                list(lines)
        if "token" in answer:
            with api_client(other.url, answer["token"]) as ada:
                assert ada.get("/api/jobs/1").json()["owner"] == "ada"


def test_an_administrator_who_is_one_no_more_loses_the_stream_of_anothers_job(api):
    api.submit(run="true")
    with add_user(api, "grace", admin=True) as grace, grace.stream("GET", "/api/jobs/1/events") as stream:
        api.http.patch("/api/users/grace", json={"admin": False}).raise_for_status()
        with pytest.raises(httpx.RemoteProtocolError):
            stream.read()


def test_the_database_holds_no_token_and_no_cookie(api, settings):
    with add_user(api, "ada") as ada:
        ada.post("/login", data={"token": token_of(ada)})
        secrets = token_of(ada), ada.cookies["podlease_session"].partition(".")[2]
    stored = b"".join(path.read_bytes() for path in settings.home.glob("podlease.db*"))
    assert b"ada" in stored and not any(secret.encode() in stored for secret in secrets)


@pytest.mark.parametrize(
    ("ending", "said"), [("POST /api/users/ada/rotate", {}), ("DELETE /api/users/ada", {"under_way": [3]})]
)
def test_ending_a_users_token_cancels_their_endpoints_and_leaves_their_work(api, ending, said):
    api.submit(endpoint={"idle": "5m"})
    with add_user(api, "ada") as ada:
        for job in ({"endpoint": {"idle": "5m"}}, {"run": "true"}):
            ada.post("/api/jobs", json=job).raise_for_status()
    answer = api.http.request(*ending.split()).json()
    answer.pop("token", None)
    assert answer == {"name": "ada", "cancelled": [2], **said}
    assert [api.db.jobs.get(each).cancel_asked_at is not None for each in (1, 2, 3)] == [False, True, False]


def test_a_job_is_admitted_only_with_a_cap_that_fits(api, settings):
    with add_user(api, "ada", monthly_budget=1, max_pods=1) as ada:
        upload = ada.post("/api/uploads", content=tar_of({"a.txt": b"a"})).json()["id"]
        sweep = {"run": "true", "sweep": {"env.A": [1, 2, 3]}, "pods": 3, "upload": upload}
        over, limited = ada.post("/api/plans", json=sweep).json()["notes"][-2:]
        assert "`budget: 1.00`" in over and "your limit is 1" in limited
        refused = ada.post("/api/jobs", json=sweep)
        assert refused.status_code == 422 and refused.json()["detail"].startswith(over)
        assert not [path for path in settings.home.glob("jobs/**/*") if path.is_file()]

        assert ada.post("/api/jobs", json=sweep | {"budget": 0.75}).status_code == 201
        assert "$0.25 is left" in ada.post("/api/jobs", json={"run": "true", "budget": 0.26}).json()["detail"]
        assert ada.post("/api/jobs", json={"run": "true", "budget": 0.25}).status_code == 201
    (user,) = api.http.get("/api/users").json()
    assert (user["spent_usd"], user["held_usd"], user["left_usd"]) == (0, 1, 0)


@pytest.fixture(params=["with a server", "without"])
def users(request, api, settings, monkeypatch, tmp_path):
    """Runs `podlease users` in this process, on the server's database."""
    monkeypatch.chdir(tmp_path)
    remote = {"PODLEASE_URL": api.url, "PODLEASE_TOKEN": TOKEN, "PODLEASE_HOME": str(tmp_path / "client")}
    env = remote if request.param == "with a server" else {"PODLEASE_HOME": str(settings.home)}
    return lambda line: (
        CliRunner().invoke(app, ["users", *line.split()], env=env, catch_exceptions=False).stdout
    )


def test_the_command_takes_a_user_from_added_to_removed(users, api):
    def works(token):
        with api_client(api.url, token) as client:
            return client.get("/api/jobs").is_success

    def limits():
        return [
            (each["monthly_budget"], each["max_pods"], each["admin"])
            for each in json.loads(users("list --json"))
        ]

    added = json.loads(users("add ada@example.com --monthly-budget $1,200.50 --max-pods 2 --json"))
    assert list(added) == ["name", "token"] and works(added["token"])
    assert limits() == [(1200.5, 2, False)] and "$1,200.50" in users("list")
    users("set ada@example.com --max-pods none --admin")
    assert limits() == [(1200.5, None, True)]
    token = users("rotate Ada@example.com").strip().removeprefix("PODLEASE_TOKEN=")
    assert (works(added["token"]), works(token)) == (False, True)

    for line, said in {
        "add ADA@example.com": "already",
        "add administrator": "the server's own token",
        "add ../tiers": "NAME: expected",
        "add bob --monthly-budget nan": "--monthly-budget: ",
        "add bob --monthly-budget -1": "must be from 0",
        "add bob --max-pods 0": "--max-pods: must be from 1",
        "set ada@example.com": "Nothing was changed",
    }.items():
        with pytest.raises(InputError, match=said):
            users(line)

    assert "Removed ada@example.com." in users("remove ada@example.com")
    assert not works(token) and "no users yet" in users("list")
    with pytest.raises(NotFoundError, match="no user named"):
        users("rotate ada@example.com")


def test_the_guides_script_sets_a_team_up(api, tmp_path):
    env = {"PODLEASE_URL": api.url, "PODLEASE_TOKEN": TOKEN, "PODLEASE_HOME": str(tmp_path / "client")}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    ran = subprocess.run(["sh", EXAMPLE], cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
    assert ran.returncode == 0 and "$200.00" in ran.stdout, ran.stderr
    assert (tmp_path / "ada.env").stat().st_mode & 0o777 == 0o600

    def list_as(name):
        token = (tmp_path / f"{name}.env").read_text().strip().removeprefix("PODLEASE_TOKEN=")
        own = env | {"PODLEASE_TOKEN": token}
        return CliRunner().invoke(app, ["users", "list"], env=own, catch_exceptions=False).stdout

    assert "ada" in list_as("grace")
    with pytest.raises(ForbiddenError, match="Only an administrator may manage users, and ada is not one"):
        list_as("ada")
