import json
import re
import socket
import tracemalloc
from urllib.parse import quote, urlsplit

import httpx
import pytest
from support.server import TOKEN, idle_server, tar_of

from podlease.server.http.middleware import MAX_BODY_BYTES

CONTENT = bytes(range(256)) * 10_000


def is_problem(answer, status):
    return (answer.status_code, answer.headers["Content-Type"], answer.json().get("status")) == (
        status,
        "application/problem+json",
        status,
    )


def status_before_any_body(api, path, size, token):
    """Announces a body, and sends none of it."""
    with socket.create_connection(("127.0.0.1", urlsplit(api.url).port), timeout=60) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\nContent-Length: {size}"
        connection.sendall(f"{head}\r\n\r\n".encode())
        return int(connection.recv(4096).split()[1])


def frames(lines):
    fields = {}
    for line in lines:
        if line:
            fields |= [line.split(": ", 1)]
        else:
            yield fields
            fields = {}


def is_refusal(answer):
    if answer.url.path.startswith("/v1/"):  # These errors have OpenAI's shape.
        return (answer.status_code, answer.json()["error"]["code"]) == (401, "invalid_api_key")
    return is_problem(answer, 401)


def test_every_route_of_the_api_needs_the_bearer_token(api):
    paths = api.http.get("/openapi.json").json()["paths"]
    routes = [(method, re.sub(r"{\w+}", "1", path)) for path in paths for method in paths[path]]
    wrong = ["Bearer", "Bearer no", f"Basic {TOKEN}", f"Bearer {TOKEN}x", "Bearer é".encode()]
    with httpx.Client(base_url=api.url, trust_env=False, verify=False) as stranger:
        answered = [path for method, path in routes if not is_refusal(stranger.request(method, path))]
        assert answered == ["/healthz"]
        for headers in [*({"Authorization": each} for each in wrong), {"Cookie": f"token={TOKEN}"}]:
            answer = stranger.get("/api/jobs", params={"token": TOKEN}, headers=headers)
            assert (answer.status_code, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert [stranger.get(path).status_code for path in ("/docs", "/openapi.json")] == [200, 200]


def test_token_and_size_are_checked_before_the_body_is_read(api):
    assert status_before_any_body(api, "/api/jobs", 100, "wrong") == 401
    assert status_before_any_body(api, "/api/uploads", 10**12, "wrong") == 401
    assert status_before_any_body(api, "/api/uploads", api.state.max_upload_bytes + 1, TOKEN) == 413
    assert status_before_any_body(api, "/api/jobs", MAX_BODY_BYTES + 1, TOKEN) == 413


def test_a_body_of_unstated_size_is_cut_off_at_the_limit(settings):
    with idle_server(settings, max_upload_bytes=2**20) as api:
        for method, path in (("POST", "/api/uploads"), ("POST", "/api/jobs"), ("PUT", "/api/tiers/small")):
            assert is_problem(api.http.request(method, path, content=iter([bytes(2**20)] * 9)), 413)
        assert list((settings.home / "receiving").iterdir()) == []


def test_an_upload_is_not_held_in_memory(api, tmp_path):
    (path := tmp_path / "large.tar").write_bytes(tar_of({"large": bytes(48 * 2**20)}))
    api.submit(run="x", upload=api.http.post("/api/uploads", content=tar_of({"a": b""})).json()["id"])
    tracemalloc.start()
    try:
        with path.open("rb") as file:
            job_id = api.submit(run="x", upload=api.http.post("/api/uploads", content=file).json()["id"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * 2**20 < api.db.jobs.definition(job_id).inputs_size


def test_errors_of_every_kind_are_problems(api):
    api.submit(run="x")
    for method, path, status in (
        ("GET", "/api/nothing", 404),
        ("GET", "/api/jobs/2", 404),
        ("GET", f"/api/jobs/{10**30}/events", 404),
        ("GET", "/api/jobs/2/logs", 404),
        ("POST", "/api/jobs/2/cancel", 404),
        ("GET", "/api/jobs/one", 422),
        ("GET", "/api/jobs?status=done", 422),
        ("GET", "/api/offers?where=(((", 422),
        ("GET", "/api/offers?country=Atlantis", 422),
        ("GET", "/api/tiers/huge", 404),
        ("PUT", "/api/tiers/small", 422),
        ("DELETE", "/api/jobs", 405),
    ):
        assert is_problem(api.http.request(method, path), status), (method, path)
    assert api.http.delete("/api/jobs").headers["Allow"] == "GET, POST"
    assert is_problem(api.http.post("/api/jobs/1/exec", json={"command": "true"}), 409)


def test_health_fails_with_temporal_or_the_database_and_tells_no_address(api):
    assert api.http.get("/healthz").json() == {"status": "ok"}
    api.state.runner.down = True
    assert api.http.get("/healthz").json()["detail"] == "Temporal does not answer."
    with api.db.connections.write() as connection:
        connection.exec_driver_sql("DROP TABLE model_routing")
    assert api.http.get("/healthz").json()["detail"] == "The database does not answer."
    assert is_problem(api.http.get("/healthz"), 503)
    assert is_problem(api.http.get("/api/tiers"), 503)


def test_the_reference_lists_every_route_and_loads_nothing(api):
    page, document = api.http.get("/docs"), api.http.get("/openapi.json")
    assert all(path in page.text for path in document.json()["paths"])
    assert "<script" not in page.text
    links = set(re.findall(r'(?:href|src)="([^"]*)"', page.text))
    assert links - {f"#{name}" for name in re.findall(r'id="([^"]*)"', page.text)} == {"openapi.json"}
    assert set(re.findall(r'schemas/([^"]+)"', document.text)) == set(
        document.json()["components"]["schemas"]
    )


def test_jobs_are_paged_and_filtered(api):
    for tier in ("small", "large", "small", "small"):
        api.submit(run="x", tier=tier, model="none")
    assert api.http.post("/api/jobs/3/cancel").status_code == 202
    assert api.http.post("/api/jobs/3/cancel").status_code == 200

    def page(**query):
        found = api.http.get("/api/jobs", params=query).json()
        return [job["id"] for job in found["jobs"]], found["next_before"]

    assert page(limit=2) == ([4, 3], 3)
    assert page(limit=2, before=3) == ([2, 1], None)
    assert page(tier="large") == ([2], None)
    assert page(status=["cancelled", "failed"]) == ([3], None)


def test_a_tier_is_replaced_whole(api):
    row = {"model_id": "acme/small", "gpu_type": "A40", "max_rounds": 3, "target_agents": 2}
    as_curl_sends_it = {"Content-Type": "application/x-www-form-urlencoded"}
    assert api.http.put("/api/tiers/small", content=json.dumps(row), headers=as_curl_sends_it).is_success
    assert api.http.get("/api/tiers").json()[0] == {**row, "tier": "small", "vllm_args": None}
    for change in ({"tier": "large"}, {"max_rounds": 0}, {"vllm_args": "--x \0"}, {"gpu": "A40"}):
        assert is_problem(api.http.put("/api/tiers/small", json=row | change), 422)


def test_offers_are_the_providers_by_price(api):
    found = api.http.get("/api/offers", params={"count": 2}).json()["offers"]
    prices = [offer["price_per_hour"] for offer in found]
    assert prices == sorted(prices)
    assert {(offer["provider"], offer["count"]) for offer in found} == {("runpod", 2)}


def test_events_arrive_live_resume_by_their_id_and_end_with_the_job(api):
    job_id, forged = api.submit(run="x"), "a\n\nid: 99\ndata: {}\u2028\n"
    with api.http.stream("GET", "/api/jobs/1/events") as response:
        assert response.headers["Content-Type"].startswith("text/event-stream")
        coming = frames(response.iter_lines())
        assert json.loads(next(coming)["data"])["data"] == {"status": "queued"}
        api.db.events.add(job_id, "log", source="engine", text=forged)
        assert json.loads(next(coming)["data"])["data"]["text"] == forged
        api.complete(job_id, {})
        assert [(frame["id"], frame["event"]) for frame in coming] == [("3", "status")]
    resumed = api.http.get("/api/jobs/1/events", headers={"Last-Event-ID": "1"})
    assert [frame["id"] for frame in frames(resumed.text.splitlines())] == ["2", "3"]
    assert api.http.get("/api/jobs/1/events", headers={"Last-Event-ID": "3"}).status_code == 204


def test_a_long_log_comes_whole_and_by_source(api):
    job_id = api.submit(run="x")
    api.db.events.add(job_id, "log", source="setup", text="<b>ready</b>\n")
    for number in range(250):
        api.db.events.add(job_id, "log", source="engine", text=f"{number}\n")
    lines = [str(number) for number in range(250)]
    assert api.http.get("/api/jobs/1/logs").text.splitlines() == ["[setup] <b>ready</b>", *lines]
    assert api.http.get("/api/jobs/1/logs?source=engine").text.splitlines() == lines


def test_an_artifact_is_an_inert_attachment_whatever_its_name(api):
    names = ["report.html", 'a "b"\r\nSet-Cookie: c', "dir/é ?#%2F.txt", "empty"]
    api.complete(api.submit(run="x"), {name: name.removeprefix("empty").encode() for name in names})
    assert [each["path"] for each in api.http.get("/api/jobs/1/artifacts").json()] == names
    for name in names:
        answer = api.http.get(f"/api/jobs/1/artifacts/{quote(name)}")
        assert answer.content == name.removeprefix("empty").encode()
        assert answer.headers["Content-Disposition"].startswith("attachment;")
        assert answer.headers["Content-Security-Policy"].startswith("sandbox")
        assert answer.headers["X-Content-Type-Options"] == "nosniff"
        assert answer.headers["Content-Type"] == "application/octet-stream"
    assert is_problem(api.http.get("/api/jobs/1/artifacts/..%2F..%2F..%2Fpodlease.db"), 404)


def test_ranges_of_an_artifact(api):
    api.complete(api.submit(run="x"), {"f": CONTENT})

    def get(wanted, **headers):
        answer = api.http.get("/api/jobs/1/artifacts/f", headers={"Range": f"bytes={wanted}", **headers})
        return answer.status_code, answer.content

    assert get("5-1100000") == (206, CONTENT[5:1_100_001])
    assert get("2000000-") == get("2000000-9999999") == (206, CONTENT[2_000_000:])
    assert get("-7") == (206, CONTENT[-7:])
    assert get("0-0") == (206, CONTENT[:1])
    assert get("9-2") == get("0-1,5-6") == get("1-", **{"If-Range": '"other"'}) == (200, CONTENT)
    assert get(f"{len(CONTENT)}-")[0] == get("-0")[0] == 416


@pytest.mark.parametrize("path", ["events", "logs?follow=true"])
def test_a_stream_lets_go_when_the_server_stops(settings, path):
    with httpx.Client(headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False, verify=False) as http:
        with idle_server(settings) as api:
            api.db.events.add(api.submit(run="x"), "notice", text="hello")
            response = http.send(http.build_request("GET", f"{api.url}/api/jobs/1/{path}"), stream=True)
        assert b"hello" in response.read()
