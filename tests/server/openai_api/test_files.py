"""Files, models and errors, through the `openai` package with strict validation."""

import openai
import pytest
from support.batch_api import CHAT, batch_server, request

from podlease.service.batches.files import purge_files

DAY = 24 * 3600


async def test_a_file_comes_back_as_it_was_sent_until_it_is_deleted(server):
    files, content = server.client.files, bytes(range(256)) * 9000 + b"\r\n--"
    file = await files.create(file=("C:\\runs\\größe <1>.jsonl", content), purpose="batch")
    assert (file.filename, file.bytes, file.purpose) == ("größe <1>.jsonl", len(content), "batch")
    assert file.expires_at == file.created_at + 30 * DAY
    assert await files.retrieve(file.id) == await files.wait_for_processing(file.id) == file
    assert (await files.content(file.id)).content == content
    part = await server.http.get(f"/v1/files/{file.id}/content", headers={"Range": "bytes=3-4"})
    assert (part.status_code, part.content) == (206, b"\x03\x04")
    assert part.headers["Content-Disposition"].startswith("attachment")

    assert (await files.delete(file.id)).deleted
    for call in (files.retrieve, files.content, files.delete):
        with pytest.raises(openai.NotFoundError, match=file.id):
            await call(file.id)
    await purge_files(server.context)
    assert server.stored() == []


async def test_paging_misses_no_file_while_each_is_deleted(server):
    files = server.client.files
    ids = [(await files.create(file=b"x" * size, purpose="batch")).id for size in range(5)]
    assert [file.id async for file in files.list(limit=2, order="asc", purpose="batch")] == ids
    assert (await files.list(purpose="batch_output")).data == []
    assert [(await files.list(limit=limit)).has_more for limit in (4, 5)] == [True, False]
    assert [(await files.delete(file.id)).id async for file in files.list(limit=2)] == ids[::-1]


async def test_a_file_expires_when_it_was_asked_to(server):
    files = server.client.files
    brief = await files.create(
        file=b"a", purpose="batch", expires_after={"anchor": "created_at", "seconds": 3600}
    )
    usual = await files.create(file=b"b", purpose="batch")
    server.clock.ahead = 3601
    assert (await files.list()).data == [usual]
    with pytest.raises(openai.NotFoundError):
        await server.client.batches.create(input_file_id=brief.id, endpoint=CHAT, completion_window="24h")
    await purge_files(server.context)
    assert [path.name for path in server.stored()] == [usual.id]


async def test_a_refused_upload_leaves_nothing_behind(settings):
    async with batch_server(settings, max_upload_bytes=3 * 2**20) as server:
        files, form = server.client.files, {"Content-Type": "multipart/form-data; boundary=B"}
        for options, param in [
            ({"purpose": "fine-tune"}, "purpose"),
            ({"purpose": "batch", "expires_after": {"anchor": "created_at", "seconds": 5}}, "expires_after"),
        ]:
            with pytest.raises(openai.BadRequestError) as refusal:
                await files.create(file=b"{}", **options)
            assert refusal.value.param == param
        with pytest.raises(openai.APIStatusError, match="larger than 3") as refusal:
            await files.create(file=bytes(4 * 2**20), purpose="batch")
        assert (refusal.value.status_code, refusal.value.type) == (413, "invalid_request_error")

        purpose = b'--B\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
        file = b'--B\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + bytes(2**20 + 9)
        for headers, body, cause in [
            (form, purpose + file, "cut off"),
            (form, purpose + b"--B--\r\n", "no `file`"),
            (form, file + b"\r\n" + file + b"\r\n--B--\r\n", "a file too many"),
            (form, b"--B\r\nnot a header\r\n\r\n", "can't be read"),
            ({"Content-Type": "multipart/form-data"}, purpose, "not a form"),
            (form, purpose.replace(b"batch", bytes(5000)) + file, "too long"),
            ({}, b"{}", "not a form"),
        ]:
            answer = await server.http.post("/v1/files", content=body, headers=headers)
            assert answer.status_code == 400 and cause in answer.json()["error"]["message"]
        assert (await files.list()).data == server.stored() == []


async def test_the_models_are_the_tiers_and_theirs(server):
    models = server.user("ann").models
    assert [model.id async for model in models.list()] == ["small", "medium", "large", "Qwen/Qwen3-14B"]
    assert (await models.retrieve("Qwen/Qwen3-14B")).owned_by == "Qwen"
    with pytest.raises(openai.NotFoundError):
        await models.retrieve("gpt-4o")


async def test_every_error_has_openais_shape(server, monkeypatch):
    with pytest.raises(openai.AuthenticationError) as refusal:
        await server.client_with("sk-of-another-service").batches.list()
    assert (refusal.value.code, refusal.value.type) == ("invalid_api_key", "invalid_request_error")
    with pytest.raises(openai.BadRequestError) as refusal:
        await server.client.batches.list(limit=101)
    assert refusal.value.param == "limit"
    with pytest.raises(openai.NotFoundError, match="/docs"):
        await server.client.chat.completions.create(**request("a")["body"])

    monkeypatch.setattr(server.db.batches, "page", lambda *_: 1 / 0)
    for method, path, status in [
        ("PUT", "/v1/files", 405),
        ("POST", "/v1/batches", 400),
        ("GET", "/v1/batches", 500),
    ]:
        answer = await server.http.request(method, path, content=b"{", headers={"Accept": "text/html"})
        assert answer.status_code == status
        assert answer.json()["error"].keys() == {"message", "type", "param", "code"}
    assert "detail" in (await server.http.get("/api/jobs/1")).json()
