import hashlib
import io
import json
import subprocess
import tarfile
import time

import pytest
from support.hub import QWEN, QWEN_CONFIG, QWEN_FILES
from support.server import idle_server, tar_of

from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.pack import pack_inputs
from podlease.server.api.uploads import UPLOAD_SECONDS, UploadStore
from podlease.world import World

SECRET = "s3cret-Value-0123456789"


def refusal(answer, status=422):
    assert answer.status_code == status, answer.text
    assert answer.headers["Content-Type"] == "application/problem+json"
    assert answer.json()["status"] == status
    return answer.json()["detail"]


def upload(api, files):
    answer = api.http.post("/api/uploads", content=tar_of(files))
    assert answer.status_code == 201, answer.text
    return answer.json()["id"]


def stored_inputs(api, job_id):
    path = api.state.context.settings.home / "jobs" / api.db.jobs.get(job_id).key / "inputs.tar"
    with tarfile.open(path) as tar:
        return {info.name: tar.extractfile(info).read() for info in tar if info.isreg()}


def test_the_plainest_job_is_taken_whatever_the_content_type(api):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    answer = api.http.post("/api/jobs", content=b'{"run": "echo hi"}', headers=form)
    assert (answer.status_code, answer.headers["Location"]) == (201, "/api/jobs/1")
    assert answer.json() == api.http.get("/api/jobs/1").json()
    assert (answer.json()["status"], answer.json()["provider"]) == ("queued", "runpod")


def test_a_simulation_takes_its_text_inline_and_the_rest_from_its_tier(api):
    job_id = api.submit(tier="medium", simulate={"document_text": "Free buses.", "goal": "Yes or no?"})
    params = api.db.jobs.definition(job_id).params
    assert (params.model, params.engine_config["agents"], params.timeout) == (QWEN, 20, 18000)
    assert stored_inputs(api, job_id) == {".podlease/document.txt": b"Free buses."}


def test_numbers_keep_their_spelling(api):
    body = b'\xef\xbb\xbf{"run": "x", "env": {"V": 1.10}, "gpu": {"cuda": 12.10}, "secrets": {"PIN": 1.50}}'
    params = api.http.post("/api/plans", content=body).json()["brief"]["params"]
    assert (params["env"], params["gpu"]["cuda"]) == ({"V": "1.10"}, "12.10")
    assert api.http.post("/api/jobs", content=body.replace(b"12.10", b"12.9")).status_code == 201
    assert api.state.runner.secrets[1] == {"PIN": "1.50"}


def test_every_fault_of_a_job_is_named_with_its_place(api):
    answer = api.http.post("/api/jobs", json={"run": "x", "gpu": {"count": 0}, "timout": 5, "resume": "last"})
    assert "Did you mean `timeout`?" in refusal(answer)
    assert {fault["pointer"] for fault in answer.json()["errors"]} == {"#/gpu/count", "#/timout", "#/resume"}


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (b"", "JSON object"),
        (b"[]", "JSON object"),
        (b"run: echo", "JSON object"),
        (b'{"run": "x",}', "not valid JSON"),
        (b'{"run": "\xff"}', "not UTF-8"),
        (b'{"run": "a", "run": "b"}', "repeated"),
        (b'{"run": "x", "\\ud800": 1}', "unicode"),
        (b'{"env": ' + b"[" * 100_000, "levels deep"),
        (b'{"run": "x", "provider": "local"}', "this server offers only runpod"),
        (b'{"run": "x", "resume": 9}', "no job 9"),
        (b'{"run": "x", "upload": "../../podlease.db"}', "upload"),
        (b'{"run": "x", "gpu": "L41S"}', "unknown GPU type"),
        (b'{"run": "x", "max_price": 0.001}', "No offer of runpod fits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused_and_nothing_is_stored(api, body, said):
    assert said in refusal(api.http.post("/api/jobs", content=body))
    assert api.http.get("/api/jobs").json()["jobs"] == []


def test_a_tier_without_a_row_is_a_500_that_names_it(api):
    row = api.http.get("/api/tiers/large").json()
    assert api.http.delete("/api/tiers/large").status_code == 204
    answer = api.http.post("/api/jobs", json={"run": "x", "tier": "large"})
    assert refusal(answer, 500).startswith("No model routing is configured for the tier large")
    refusal(api.http.get("/api/tiers/large"), 404)
    assert api.http.put("/api/tiers/large", json=row).json() == row
    api.submit(run="x", tier="large")


def test_a_key_makes_a_retry_safe_even_with_the_files_sent_again(settings):
    now = [time.time()]
    with idle_server(settings, world=World(now=lambda: now[0])) as api:

        def send(**job):
            return api.http.post("/api/jobs", json=job, headers={"Idempotency-Key": "k"})

        first = upload(api, {"a": b"1"})
        assert send(run="x", name="n", upload=first).json()["id"] == 1
        now[0] += UPLOAD_SECONDS + 1
        for again in (first, upload(api, {"a": b"1"})):
            assert send(upload=again, name="n", run="x").json()["id"] == 1
        refusal(send(run="y", name="n", upload=first))
        refusal(send(run="x", name="n", upload=upload(api, {"a": b"2"})))
        assert len(api.http.get("/api/jobs").json()["jobs"]) == 1


@pytest.mark.parametrize(
    "sent",
    [{"secrets": {"KEY": SECRET}}, {"secrets": ["KEY"], "secret_values": {"KEY": SECRET}}],
    ids=["object", "list"],
)
def test_secrets_reach_the_service_and_no_answer(api, sent):
    answers = [api.http.post(path, json={"run": "x", **sent}) for path in ("/api/plans", "/api/jobs")]
    assert [answer.status_code for answer in answers] == [200, 201]
    assert api.state.runner.secrets == {1: {"KEY": SECRET}}
    assert not any(SECRET in answer.text for answer in answers)


@pytest.mark.parametrize(
    "sent",
    [
        {"secrets": [SECRET]},
        {"secrets": [SECRET.replace("-", "_")]},
        {"secrets": [f"KEY=\n{SECRET}"]},
        {"secrets": {SECRET: "KEY"}},
        {"secrets": {"KEY": [SECRET]}},
        {"secrets": {"KEY": f"{SECRET}\0"}},
        {"secrets": {"RUNPOD_API_KEY": SECRET}},
        {"secret_values": SECRET},
        {"secret_value": {"KEY": SECRET}},
        {"secrets": {"KEY": SECRET}, "timeout": "soon"},
    ],
)
def test_a_refusal_never_repeats_a_secret(api, sent):
    answer = api.http.post("/api/jobs", json={"run": "x", **sent})
    refusal(answer)
    assert "0123456789" not in answer.text


def test_the_server_lends_nothing_of_its_own(api, hub, catalog, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", hub.token)
    hub.add("acme/gated", QWEN_CONFIG, QWEN_FILES, gated=True)
    gated = {"run": "x", "model": "acme/gated"}
    assert "HF_TOKEN came with no value" in refusal(
        api.http.post("/api/jobs", json={**gated, "secrets": ["HF_TOKEN"]})
    )
    assert api.http.post("/api/jobs", json=gated).json()["errors"][0]["pointer"] == "#/model"
    own = api.http.post("/api/jobs", json={"run": "x", "env": {"K": catalog.api_key}})
    assert "RUNPOD_API_KEY" in refusal(own)
    api.submit(**gated, secrets={"HF_TOKEN": hub.token})


@pytest.mark.parametrize("with_upload", [False, True])
def test_no_path_is_read_from_the_servers_disk(api, tmp_path, monkeypatch, with_upload):
    (tmp_path / "private.csv").write_text("text\nthe server's own\n")
    monkeypatch.chdir(tmp_path)
    more = {"upload": upload(api, {"other.txt": b"x"})} if with_upload else {}
    for path in ("private.csv", str(tmp_path / "private.csv"), "../../../../private.csv"):
        for job in (
            {"run": "x", "files": [path]},
            {"simulate": {"document": path, "goal": "g"}},
            {"batch": {"input": path, "prompt": "{text}"}},
        ):
            assert "no path from its own disk" in refusal(api.http.post("/api/jobs", json=job | more))


def test_curl_and_tar_are_enough(api, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "plan.md").write_bytes("Café\r\n".encode("utf-16"))
    line = (
        f"tar c ./data | curl -sf --noproxy '*' -X POST -T - -H 'Authorization: Bearer {api.state.token}' $0"
    )
    sent = subprocess.run(["sh", "-c", line, f"{api.url}/api/uploads"], cwd=tmp_path, stdout=subprocess.PIPE)
    job = {"files": ["data/"], "simulate": {"document": "data/plan.md", "goal": "g"}}
    job_id = api.submit(**job, upload=json.loads(sent.stdout)["id"])
    packed = pack_inputs(JobFile.of(job, tmp_path), tmp_path / "packed" / "inputs.tar")
    assert api.db.jobs.definition(job_id).inputs_sha256 == packed.sha256


def test_a_batch_in_a_plain_tar_is_checked_as_on_the_command_line(api):
    upload_id = upload(api, {"in/rows.csv": "text;n\r\ncafé;1\r\nthé;2\r\n".encode("cp1252")})
    job_id = api.submit(batch={"input": "in/rows.csv", "prompt": "{text}"}, upload=upload_id)
    assert json.loads(stored_inputs(api, job_id)[".podlease/input.json"])["rows"] == 2

    def refused(**batch):
        return refusal(api.http.post("/api/jobs", json={"batch": batch, "upload": upload_id}))

    wrong_column = refused(input="in/rows.csv", prompt="{txt}")
    assert "txt" in wrong_column
    assert str(api.state.context.settings.home) not in wrong_column
    assert "Did you mean `in/rows.csv`?" in refused(input="in/row.csv", prompt="{text}")
    assert api.submit(batch={"input": "in", "prompt": "{text}"}, upload=upload_id) == job_id + 1
    assert list((api.state.context.settings.home / "receiving").iterdir()) == []


def link_archive():
    packed, info = io.BytesIO(), tarfile.TarInfo("link")
    info.type, info.linkname = tarfile.SYMTYPE, "elsewhere"
    with tarfile.open(fileobj=packed, mode="w") as tar:
        tar.addfile(info)
    return packed.getvalue()


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (tar_of({"../up": b"x"}), "leads out"),
        (tar_of({"/top": b"x"}), "leads out"),
        (link_archive(), "link"),
        (tar_of({"a": bytes(5000)})[:2000], "not a whole"),
        (b"", "not a whole"),
    ],
    ids=["climbing", "absolute", "link", "cut", "empty"],
)
def test_an_unsound_archive_is_refused_and_not_kept(api, content, said):
    assert said in refusal(api.http.post("/api/uploads", content=content))
    assert not (api.state.context.settings.home / "uploads").exists()


async def test_uploads_expire_and_are_then_deleted(settings):
    now = [time.time()]
    with idle_server(settings, world=World(now=lambda: now[0])) as api:
        old = upload(api, {"a": b"1"})
        assert old.endswith(hashlib.sha256(tar_of({"a": b"1"})).hexdigest())
        now[0] += 2 * UPLOAD_SECONDS
        new = upload(api, {"a": b"2"})
        assert "24 hours" in refusal(api.http.post("/api/jobs", json={"run": "x", "upload": old}))
        await UploadStore(api.state).tidy()
        assert [path.name for path in (settings.home / "uploads").iterdir()] == [new]
