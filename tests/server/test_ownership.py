"""What a request's body can name, and what a user can make the server do with its own keys."""

import re

import pytest
from support.server import idle_server, tar_of
from support.stored_jobs import add_pod
from support.team import add_user

from podlease.errors import InputError
from podlease.locations.access import check_access
from podlease.parsing.locations import parse_location

RUN = {"run": "true"}


@pytest.fixture
def ada(api):
    with add_user(api, "ada") as client:
        yield client


@pytest.fixture
def bob(api):
    with add_user(api, "bob") as client:
        yield client


def submit(client, headers=None, **job):
    answer = client.post("/api/jobs", json=RUN | job, headers=headers)
    assert answer.status_code == 201, answer.text
    return answer.json()


def refusal(client, status=422, **job):
    """What the server says to a job, which it must refuse as a plan and as a submission alike."""
    planned, submitted = (client.post(path, json=job) for path in ("/api/plans", "/api/jobs"))
    assert (planned.status_code, submitted.status_code) == (status, status), submitted.text
    return submitted.json()["detail"]


def test_no_job_can_build_on_another_users(api, ada, bob):
    api.complete(submit(ada)["id"], {"rows.csv": b"text\nprivate\n"})

    def ways(job):
        yield RUN | {"resume": job}
        yield RUN | {"reuse": job}
        yield RUN | {"resume": job, "sweep": {"env.A": [1, 2]}}
        yield RUN | {"files": [f"job:{job}/rows.csv"]}
        yield RUN | {"sweep": {"files": [[f"job:{job}/rows.csv"]]}}
        yield RUN | {"model": f"job:{job}/weights"}
        yield {"batch": {"input": f"job:{job}/rows.csv", "prompt": "{text}"}}

    for hidden, absent in zip(ways(1), ways(77), strict=True):
        said = refusal(bob, **hidden)
        assert "There is no job 1." in said and said == refusal(bob, **absent).replace("77", "1"), hidden
    assert "no job yet" in refusal(bob, **RUN, files=["job:last/rows.csv"])
    assert submit(ada, files=["job:1/rows.csv"])["owner"] == "ada"


def test_last_is_a_users_own_newest_job(api, ada, bob):
    for client in (ada, bob):
        api.complete(submit(client)["id"], {"a.txt": b"a"})
    (pinned,) = api.db.jobs.definition(submit(ada, files=["job:last/a.txt"])["id"]).pinned
    assert pinned.location.root == "1"


def test_a_groups_members_belong_to_its_owner(api, ada, bob):
    members = submit(ada, sweep={"env.A": [1, 2]})["members"]
    assert [ada.get(f"/api/jobs/{each}").json()["owner"] for each in members] == ["ada", "ada"]
    assert [bob.get(f"/api/jobs/{each}").status_code for each in members] == [404, 404]


def test_an_idempotency_key_is_each_users_own(api, ada, bob):
    key, callers = {"Idempotency-Key": "nightly"}, (ada, bob, api.http)
    assert [submit(client, key)["id"] for client in (*callers, *callers)] == [1, 2, 3, 1, 2, 3]
    with add_user(api, "eve") as eve:
        assert submit(eve, key, name="another")["id"] == 4


def test_an_upload_is_its_senders_alone(ada, bob):
    upload = ada.post("/api/uploads", content=tar_of({"a.txt": b"a"})).json()["id"]
    assert "there is none by this id" in refusal(bob, **RUN, upload=upload)
    assert "there is none by this id" in refusal(bob, **RUN, sweep={"env.A": [1]}, member_uploads=[upload])
    submit(ada, upload=upload)


def test_a_batch_takes_only_its_users_own_file(ada, bob):
    file = ada.post("/v1/files", files={"file": ("a.jsonl", b"{}")}, data={"purpose": "batch"}).json()
    batch = {"input_file_id": file["id"], "endpoint": "/v1/chat/completions", "completion_window": "24h"}
    answers = [each.post("/v1/batches", json=batch, headers={"Idempotency-Key": "k"}) for each in (ada, bob)]
    assert [answer.status_code for answer in answers] == [200, 404]


def test_no_prefix_opens_what_the_server_keeps_in_its_own_bucket(settings):
    bucket = {"minio_bucket": "own", "allowed_prefixes": "s3://own"}
    for folder in ("", "jobs/key", "uploads", "files", "files/file-1", "models"):
        for writing in (False, True):
            location = parse_location(f"s3://own/{folder}")
            with pytest.raises(InputError, match="where podlease keeps its own files"):
                check_access(location, settings.model_copy(update=bucket), on_server=True, writing=writing)


def test_prune_takes_only_the_users_own_jobs(api, ada, bob):
    for client in (ada, bob):
        api.complete(submit(client)["id"], {"a.txt": b"a"})
    assert [each["id"] for each in bob.post("/api/prune?older_than=0").json()["jobs"]] == [2]
    assert ada.get("/api/jobs/1/artifacts/a.txt").content == b"a"


def test_rm_names_only_the_users_own_jobs_that_need_the_files(api, ada):
    api.complete(submit(ada)["id"], {"a.txt": b"a"})
    for client in (api.http, ada):
        submit(client, files=["job:1/a.txt"])
    for client, named in ((ada, [3]), (api.http, [2, 3])):
        (removal,) = client.delete("/api/jobs/1?dry_run=true").json()["jobs"]
        assert (removal["needed_by"], removal["left_bytes"]) == (named, 1)


def test_costs_and_billing_pods_are_each_users_own(api, ada, bob):
    now = api.db.now()
    for client, price, provider in ((ada, 3.0, "runpod"), (bob, 1.0, "other"), (api.http, 2.0, "runpod")):
        add_pod(api.db, submit(client)["id"], now - 3600, now, price=price, provider=provider)
    add_pod(api.db, submit(ada, name="adas-live-job")["id"], now + 60, price=0.5)

    def costs(client, by):
        rows = client.get("/api/costs", params={"by": by}).json()["rows"]
        return [(row["key"], round(row["total_usd"], 2)) for row in rows]

    assert costs(api.http, "user") == [("ada", 3), ("administrator", 2), ("bob", 1)]
    assert costs(api.http, "provider") == [("runpod", 5), ("other", 1)]
    assert (costs(bob, "user"), costs(bob, "provider")) == ([("bob", 1)], [("other", 1)])
    for page in ("/", "/jobs/2"):
        assert "adas-live-job" not in bob.get(page).raise_for_status().text
    assert "adas-live-job" in ada.get("/").text


def test_a_new_user_of_a_removed_users_name_inherits_nothing(api, ada):
    submit(ada, {"Idempotency-Key": "first"})
    api.http.delete("/api/users/ada").raise_for_status()
    with add_user(api, "ada") as namesake:
        assert namesake.get("/api/jobs/1").status_code == 404
        assert submit(namesake, {"Idempotency-Key": "first"})["id"] == 2
    assert api.http.get("/api/jobs/1").json()["owner"] == "ada"


def test_a_user_gets_no_file_or_secret_of_the_servers(api, ada, tmp_path, monkeypatch):
    (own := tmp_path / "own.csv").write_text("text\nthe server's own\n")
    monkeypatch.setenv("SERVERS_OWN", "a value that no user may have")
    for job in (
        RUN | {"files": [str(own)]},
        RUN | {"model": str(tmp_path)},
        RUN | {"secrets": ["SERVERS_OWN"]},
        RUN | {"sweep": {"files": [[str(own)]]}},
        {"batch": {"input": str(own), "prompt": "{text}"}},
        {"simulate": {"document": str(own), "goal": "Why?"}},
    ):
        assert re.search("not uploaded|never lends|no path", refusal(ada, **job)), job


def test_a_prefix_with_the_users_name_is_theirs_alone(settings):
    settings = settings.model_copy(update={"allowed_prefixes": "s3://team/home/{user}"})
    with idle_server(settings) as api, add_user(api, "ada") as ada:
        for folder in ("bob", "adam", "{user}"):
            assert "may not read" in refusal(ada, **RUN, files=[f"s3://team/home/{folder}/a"])
            answer = ada.post("/api/destinations/check", json={"to": f"s3://team/home/{folder}"})
            assert "may not write" in answer.json()["detail"]
        # This passes the rule, and meets a server that has no keys.
        assert "needs the keys" in refusal(ada, **RUN, files=["s3://team/home/ada/a"])


def test_a_provider_that_is_no_sandbox_is_for_administrators(settings):
    local = settings.model_copy(update={"provider": "local"})
    with idle_server(local) as api, add_user(api, "ada") as ada:
        assert "PODLEASE_ALLOW_USERS=local" in refusal(ada, 403, **RUN)
        assert "no sandbox" in refusal(ada, 403, **RUN, sweep={"env.A": [1, 2]})
        assert ada.get("/api/offers").status_code == 403
        assert submit(api.http)["provider"] == "local"
    with (
        idle_server(local.model_copy(update={"allow_users": "ssh, Local"})) as api,
        add_user(api, "bob") as bob,
    ):
        assert submit(bob)["provider"] == "local"


def test_a_list_of_providers_is_cut_down_to_those_that_a_user_may_use(settings):
    with (
        idle_server(settings.model_copy(update={"provider": "local,runpod"})) as api,
        add_user(api, "ada") as ada,
    ):
        assert api.db.jobs.definition(submit(ada)["id"]).providers == "runpod"
        assert "no sandbox" in refusal(ada, 403, **RUN, provider="local")
        assert ada.get("/api/offers?provider=local").status_code == 403
        assert {offer["provider"] for offer in ada.get("/api/offers").json()["offers"]} == {"runpod"}


def test_the_accounts_registry_login_is_for_administrators(api, ada):
    assert "PODLEASE_ALLOW_USERS=registry" in refusal(ada, 403, **RUN, registry="saved-login")
    assert "registry" in refusal(ada, 403, **RUN, sweep={"registry": [None, "saved-login"]})
    submit(api.http, registry="saved-login")
