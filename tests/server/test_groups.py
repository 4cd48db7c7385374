"""A sweep through a server's API, its client and its dashboard. The server stores jobs and starts none."""

import re
from pathlib import Path

import pytest
from support.server import TOKEN, tar_of
from support.stored_jobs import add_pod

from podlease import Client, InputError
from podlease.backends.remote import open_remote
from podlease.cli.output.estimates import answer_lines
from podlease.jobs.file.load import load_job_file
from podlease.settings import Settings
from podlease.shared.formatting import dollars

BATCH = {"input": "in.csv", "prompt": "{text}"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PODLEASE_HOME", str(tmp_path / "client"))
    (tmp_path / "in.csv").write_text("text,other\n" + "one,two\n" * 50)


def test_a_list_shows_the_parent_and_its_page_shows_the_members(api):
    parent = api.submit(run="true", sweep={"env.A": [0.5, "<b>x</b>"]}, parameters={"note": "n"})
    [listed] = api.http.get("/api/jobs").json()["jobs"]
    assert (listed["id"], listed["members"], listed["parameters"]) == (parent, [2, 3], {"note": "n"})
    member = api.http.get("/api/jobs/2").json()
    assert (member["parent"], member["parameters"]) == (parent, {"note": "n", "env.A": 0.5})
    api.http.post("/login", data={"token": TOKEN})
    assert "2 members" in api.http.get("/").text
    page = api.http.get(f"/jobs/{parent}").text
    assert 'href="/jobs/3"' in page and "env.A=&lt;b&gt;x&lt;/b&gt;" in page
    assert f'href="/jobs/{parent}"' in api.http.get("/jobs/3").text


def test_the_pages_of_a_group_and_of_a_batch_show_what_was_estimated(api):
    client, sweep = Client(api.url, TOKEN), {"sweep": {"batch.temperature": [0, 1]}}
    upload = api.http.post("/api/uploads", content=tar_of({"in.csv": Path("in.csv").read_bytes()})).json()[
        "id"
    ]
    one, group = (api.submit(batch=BATCH, upload=upload, **more) for more in ({}, sweep))
    plan = client.plan({"batch": BATCH})
    offer = plan.ranking.first_choice
    add_pod(api.db, one, api.db.now(), gpu_type=offer.gpu_type, price=offer.price_per_hour)
    for job, usd in ((one, plan.estimate.usd), (group, 2 * plan.estimate.usd)):
        assert dollars(usd) in re.search(r'id="estimate">([^<]*)', api.http.get(f"/jobs/{job}").text)[1]


def test_one_bad_combination_stores_nothing(api):
    answer = api.http.post("/api/jobs", json={"run": "true", "sweep": {"max_price": [5, 0.001]}})
    [fault] = answer.json()["errors"]
    assert (answer.status_code, fault["pointer"]) == (422, "#/sweep")
    assert "member 2 (max_price=0.001): No offer" in fault["detail"]
    assert api.http.get("/api/jobs").json()["jobs"] == []


def test_the_plan_is_the_sum_of_the_members_and_asks_the_hub_no_more_than_for_one(api, hub, monkeypatch):
    asked, answer, client = [], hub.answer, Client(api.url, TOKEN)
    monkeypatch.setattr(hub, "answer", lambda target, token: asked.append(target) or answer(target, token))
    one = client.plan({"batch": BATCH})
    asked_for_one = sum("/api/models/" in target for target in asked)
    sweep = {"batch": BATCH, "sweep": {"batch.temperature": [0, 0.5, 1]}}
    three = client.plan(sweep | {"pods": 3})
    assert sum("/api/models/" in target for target in asked) == 2 * asked_for_one > 0
    assert three.worst_case_usd == pytest.approx(3 * one.worst_case_usd)
    assert (three.estimate.usd, three.estimate.pods) == (pytest.approx(3 * one.estimate.usd, abs=1e-3), 3)
    assert f"for {dollars(three.estimate.usd)}" in list(answer_lines(three))[1]
    assert client.plan(sweep | {"budget": 0.5}).worst_case_usd == 0.5
    room_for_two = 2.5 * (one.estimate.startup_seconds + one.estimate.run_seconds)
    assert client.plan(sweep | {"pods": "auto", "timeout": room_for_two}).estimate.pods == 2


def test_pods_with_nothing_to_spread_is_refused(api):
    with pytest.raises(InputError, match="nothing to spread"):
        Client(api.url, TOKEN).plan({"run": "true", "pods": 2})


async def test_members_get_their_own_inputs_and_one_commit_of_the_model(api, tmp_path):
    (tmp_path / "other.csv").write_text("text\nthree\n")
    (tmp_path / "job.yaml").write_text(
        "batch: {prompt: '{text}'}\nsweep: {env.A: [1, 2], batch.input: [in.csv, other.csv]}"
    )
    job_file = load_job_file("job.yaml", ["name=trial"])
    async with open_remote(Settings(url=api.url, token=TOKEN, home=tmp_path / "client")) as backend:
        job = await backend.job(await backend.submit(job_file, await backend.plan(job_file)))
    members = [api.db.jobs.definition(member) for member in job.members]
    digests = [each.inputs_sha256 for each in members]
    assert (job.parameters, digests[:2], len(set(digests))) == ({"name": "trial"}, digests[2:], 2)
    assert len(list(api.state.context.settings.home.glob("jobs/**/inputs.tar"))) == 2
    assert {each.params.revision for each in members} == {members[0].model_commit} != {None}
