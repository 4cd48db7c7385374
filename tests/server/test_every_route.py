"""Walks the server's route table. Each route must say who may use it, and is then tried as each kind of caller."""

import re

import pytest
from fastapi.routing import iter_route_contexts
from support.server import TOKEN, api_client, idle_server
from support.stored_jobs import add_events, add_pod, log
from support.team import add_user

from podlease.server.app import create_app
from podlease.server.dashboard.rendering import STATIC

# These need no token, and show nothing of any job.
OPEN = {"GET /healthz", "GET /docs", "GET /openapi.json", "GET /login", "POST /login", f"GET {STATIC}"}
ADMINISTRATORS = {
    "GET /metrics",
    "GET /api/tiers",
    "GET /api/tiers/{tier}",
    "PUT /api/tiers/{tier}",
    "DELETE /api/tiers/{tier}",
    "POST /api/reap",
    "POST /api/reap/strangers",
    "GET /api/users",
    "POST /api/users",
    "PATCH /api/users/{name}",
    "POST /api/users/{name}/rotate",
    "DELETE /api/users/{name}",
}
# These name a thing that has an owner. To any other user they answer as if it did not exist.
ITS_OWNER = {
    "GET /api/jobs/{job_id}",
    "DELETE /api/jobs/{job_id}",
    "POST /api/jobs/{job_id}/cancel",
    "POST /api/jobs/{job_id}/exec",
    "POST /api/jobs/{job_id}/rebuild",
    "POST /api/jobs/{job_id}/publish",
    "POST /api/jobs/{job_id}/streams/{name}/{action}",
    "GET /api/jobs/{job_id}/events",
    "GET /api/jobs/{job_id}/history",
    "GET /api/jobs/{job_id}/logs",
    "GET /api/jobs/{job_id}/logs/error",
    "GET /api/jobs/{job_id}/artifacts",
    "GET /api/jobs/{job_id}/artifacts.zip",
    "GET /api/jobs/{job_id}/artifacts/{path}",
    "GET /api/jobs/{job_id}/inputs",
    "GET /api/jobs/{job_id}/checkpoint",
    "GET /api/jobs/{job_id}/checkpoint/{path}",
    "GET /jobs/{job_id}",
    "POST /jobs/{job_id}/cancel",
    "GET /jobs/{job_id}/log",
    "GET /jobs/{job_id}/artifacts.zip",
    "GET /jobs/{job_id}/artifacts/{number}",
    "GET /v1/files/{file_id}",
    "GET /v1/files/{file_id}/content",
    "DELETE /v1/files/{file_id}",
    "GET /v1/batches/{batch_id}",
    "POST /v1/batches/{batch_id}/cancel",
}
# These list or sum what the caller owns.
OWN_LISTS = {
    "GET /",
    "GET /jobs",
    "GET /api/jobs",
    "GET /api/costs",
    "POST /api/prune",
    "GET /v1/files",
    "GET /v1/batches",
}
# Any user may call these. test_ownership.py tries those whose body can name what somebody owns.
ANY_USER = {
    "GET /api/server",
    "GET /api/offers",
    "POST /api/uploads",
    "POST /api/plans",
    "POST /api/jobs",
    "POST /api/destinations/check",
    "GET /logout",
    "POST /logout",
    "POST /v1/files",
    "POST /v1/batches",
    "GET /v1/models",
    "GET /v1/models/{name}",
}
KINDS = (OPEN, ADMINISTRATORS, ITS_OWNER, OWN_LISTS, ANY_USER)

# Each request must be valid, or it would be refused before anybody asks who sent it.
TIER = {"model_id": "a/b", "gpu_type": "NVIDIA L40S", "max_rounds": 1, "target_agents": 1}
REQUESTS = {
    "PUT /api/tiers/{tier}": {"json": TIER},
    "POST /api/reap/strangers": {"params": {"provider": "runpod", "pod_id": "none"}},
    "POST /api/reap": {"params": {"dry_run": True}},
    "POST /api/users": {"json": {"name": "newcomer"}},
    "PATCH /api/users/{name}": {"json": {"admin": True}},
    "DELETE /api/jobs/{job_id}": {"params": {"dry_run": True}},
    "POST /api/jobs/{job_id}/exec": {"json": {"command": "true"}},
    "POST /api/jobs/{job_id}/publish": {"json": {"to": "s3://bucket/folder"}},
    "GET /api/costs": {"params": {"by": "job"}},
    "POST /api/prune": {"params": {"older_than": 0, "dry_run": True}},
}
# This is also the name of a user, and has the form of a stream's.
NAME = "0" * 32
PRIVATE = "adas-private-work"


def routes_of(app):
    for route in iter_route_contexts(app.routes):
        for method in (getattr(route, "methods", None) or {"GET"}) - {"HEAD"}:
            yield f"{method} {re.sub(r':[a-z_]+}', '}', route.path)}"


def ask(client, route, **ids):
    method, path = route.split()
    values = {"job_id": 1, "tier": "large", "name": NAME, "action": "open", "path": "a.txt", "number": 1}
    values |= {"file_id": "file-1", "batch_id": "batch_1"}
    return client.request(method, path.format(**values | ids), **REQUESTS.get(route, {}))


def add_batch(client):
    upload = {"files": {"file": (PRIVATE, b"{}")}, "data": {"purpose": "batch"}}
    file_id = client.post("/v1/files", **upload).raise_for_status().json()["id"]
    batch = {"input_file_id": file_id, "endpoint": "/v1/chat/completions", "completion_window": "24h"}
    answer = client.post("/v1/batches", json=batch | {"metadata": {"label": PRIVATE}}).raise_for_status()
    return {"file_id": file_id, "batch_id": answer.json()["id"]}


@pytest.fixture(scope="module")
def team(tmp_path_factory, settings_in):
    """A server on which Ada has an ended job, with a pod, a log and a file, and a batch. Bob has nothing."""
    settings = settings_in(tmp_path_factory.mktemp("routes"))
    with idle_server(settings) as api, add_user(api, "ada") as ada, add_user(api, "bob") as bob:
        add_user(api, NAME).close()
        job_id = ada.post("/api/jobs", json={"run": "true", "name": PRIVATE}).raise_for_status().json()["id"]
        now = api.db.now()
        add_events(api.db, job_id, add_pod(api.db, job_id, now - 60, now), log(now, PRIVATE))
        api.complete(job_id, {"a.txt": PRIVATE.encode()})
        add_batch(ada)
        yield api, ada, bob


def test_every_route_says_who_may_use_it(team):
    assert sorted(routes_of(create_app(team[0].state))) == sorted(route for kind in KINDS for route in kind)


def test_a_route_that_names_an_id_is_never_for_just_any_user():
    assert [route for route in OPEN | OWN_LISTS | ANY_USER if "_id}" in route] == []


def test_without_a_valid_token_only_the_open_routes_answer(team):
    with api_client(team[0].url, f"{TOKEN}-wrong") as stranger:
        for route in sorted(set().union(*KINDS)):
            answer = ask(stranger, route)
            assert answer.status_code == 401 or route in OPEN, route
            assert PRIVATE not in answer.text


@pytest.mark.parametrize("route", sorted(ITS_OWNER))
def test_what_is_another_users_is_like_what_does_not_exist(team, route):
    api, ada, bob = team
    (name,) = re.findall(r"{(\w+_id)}", route)
    for allowed in (ada, api.http):
        own = str(1 if name == "job_id" else add_batch(ada)[name])
        hidden, absent = ask(bob, route, **{name: own}), ask(bob, route, **{name: 987654})
        assert (hidden.status_code, absent.status_code) == (404, 404)
        assert hidden.text == absent.text.replace("987654", own) and "There is no " in hidden.text
        assert "There is no " not in ask(allowed, route, **{name: own}).text


@pytest.mark.parametrize("route", sorted(OWN_LISTS))
def test_a_list_has_only_what_its_reader_owns(team, route):
    api, ada, bob = team

    def shows_it(client):
        return bool(re.search(rf'{PRIVATE}|"id":1\b', ask(client, route).raise_for_status().text))

    assert [shows_it(client) for client in (ada, api.http, bob)] == [True, True, False]


def test_a_user_is_refused_what_is_for_administrators(team):
    api, _, bob = team
    before = [api.http.get(path).json() for path in ("/api/tiers", "/api/users")]
    assert {route: ask(bob, route).status_code for route in ADMINISTRATORS} == dict.fromkeys(
        ADMINISTRATORS, 403
    )
    assert [api.http.get(path).json() for path in ("/api/tiers", "/api/users")] == before
    with add_user(api, "grace", admin=True) as grace:
        for route in sorted(ADMINISTRATORS, reverse=True):  # The deletions come last.
            assert ask(grace, route).is_success, route


@pytest.mark.parametrize("route", sorted(ANY_USER))
def test_the_other_routes_let_any_user_in(team, route):
    answer = ask(team[2], route)
    assert answer.status_code not in (401, 403) and answer.status_code < 500
    assert PRIVATE not in answer.text
