"""A batch's life, through the `openai` package with strict validation."""

import asyncio

import openai
import pytest
from support.batch_api import CHAT, answered, batch_server, lines_of, refused, request
from support.hub import QWEN
from support.minio import settings_for
from support.postgres import shared_postgres
from support.stored_jobs import set_columns

from podlease.db import schema
from podlease.errors import NetworkError
from podlease.service.batches.advancing import CLAIM_SECONDS
from podlease.service.batches.files import purge_files
from podlease.service.batches.finishing import PATIENCE_SECONDS

ABC = [request(name) for name in "abc"]
DAY = 24 * 3600


def counts(batch):
    return batch.request_counts.total, batch.request_counts.completed, batch.request_counts.failed


async def job_count(server):
    return len((await server.http.get("/api/jobs")).json()["jobs"])


async def error_codes(server, batch):
    return {line["custom_id"]: line["error"]["code"] for line in await server.read(batch.error_file_id)}


async def test_a_batch_is_an_ordinary_job_whose_results_become_two_files(server):
    batch = await server.create(*ABC, metadata={"budget": "$2.50", "env": "prod", "model": "a label"})
    assert (batch.status, batch.job_id, batch.expires_at - batch.created_at) == ("validating", None, DAY)
    await server.client.files.delete(batch.input_file_id)  # The batch goes on without it.
    await purge_files(server.context)

    batch = await server.advanced(batch)
    assert (batch.status, batch.model, counts(batch)) == ("in_progress", QWEN, (3, 0, 0))
    assert batch.metadata == {"budget": "$2.50", "env": "prod", "model": "a label"}
    job = (await server.http.get(f"/api/jobs/{batch.job_id}")).json()
    assert (job["name"], job["engine"], job["tier"], job["members"]) == (batch.id, "batch", "small", [])
    params = server.db.jobs.definition(batch.job_id).params
    assert (params.budget, params.gpu.auto, params.timeout, params.wait_for_stock) == (2.5, True, 2700, DAY)
    assert params.engine_config["temperature"] == 1 and params.env == {}

    set_columns(server.db, schema.jobs, batch.job_id, progress={"done": 2, "total": 3})
    assert counts(await server.advanced(batch)) == (3, 2, 0)
    await server.end_job(batch, answered(0, "a"), refused(1, "b"), answered(2, "c", text=""))
    assert (await server.client.batches.retrieve(batch.id)).status == "finalizing"

    batch = await server.advanced(batch)
    assert (batch.status, batch.errors, counts(batch)) == ("completed", None, (3, 2, 1))
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    usage = batch.usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.total_tokens) == (14, 8, 18)
    output, (error,) = await server.read(batch.output_file_id), await server.read(batch.error_file_id)
    assert [(line["custom_id"], line["error"]) for line in output] == [("a", None), ("c", None)]
    assert (error["custom_id"], error["response"]["status_code"]) == ("b", 400)
    listed = await server.client.files.list(purpose="batch_output")
    assert {file.id for file in listed.data} == {batch.output_file_id, batch.error_file_id}
    with pytest.raises(openai.ConflictError, match="ended as completed"):
        await server.client.batches.cancel(batch.id)
    with pytest.raises(openai.BadRequestError, match="a batch's output"):
        await server.client.batches.create(
            input_file_id=batch.output_file_id, endpoint=CHAT, completion_window="24h"
        )
    await purge_files(server.context)
    assert server.stored() == []


async def test_a_short_window_takes_more_pods_and_metadata_overrules_the_choice(server):
    rows = [request(f"r{number}", QWEN, max_tokens=4000) for number in range(300)]
    sizes, long_answers = [], {"batch.expected_tokens": "4000"}
    for window, metadata in [
        ("24h", long_answers),
        ("5m", long_answers),
        ("24h", {"pods": "2", "gpu": "H100", "name": "x"}),
    ]:
        batch = await server.started(*rows, completion_window=window, metadata=metadata)
        job = (await server.http.get(f"/api/jobs/{batch.job_id}")).json()
        sizes.append(len(job["members"]) or 1)
    assert sizes[0] == 1 and sizes[1] > 1 and sizes[2] == 2
    assert (job["name"], job["tier"], job["parameters"]) == ("x", "medium", {"gpu": "H100", "pods": "2"})
    await server.client.batches.cancel(batch.id)
    batch = await server.advanced(batch)
    assert (batch.status, counts(batch), batch.output_file_id) == ("cancelled", (300, 0, 300), None)


async def test_a_batch_of_embeddings_starts_its_model_for_them(server):
    line = {"custom_id": "a", "url": "/v1/embeddings", "body": {"model": "small", "input": ["x", "y"]}}
    batch = await server.started(line, endpoint="/v1/embeddings")
    assert server.db.jobs.definition(batch.job_id).params.engine_config["task"] == "embed"


async def test_a_bad_file_fails_with_each_line_number_and_makes_no_job(server):
    rows = [
        b"\xef\xbb\xbf" + lines_of(request("a", "gpt-4o")).rstrip() + b"\r",
        b"",
        b'{"custom_id": "b", ',
        request("a", "gpt-4o"),
        request("c", "small"),
        request("d", "gpt-4o") | {"url": "/v1/completions", "body": {"model": "gpt-4o", "prompt": "Hi"}},
        request("e", None),
        request("f", "gpt-4o", messages="Hi"),
        request("g", "gpt-4o", best_of=3),
        '{"custom_id": "é"}'.encode("latin-1"),
        b"[]",
        request("h", "gpt-4o"),
    ]
    batch = await server.advanced(await server.create(*rows))
    assert [(error.line, error.code) for error in batch.errors.data] == [
        (1, "model_not_found"),
        (3, "invalid_json_line"),
        (4, "duplicate_custom_id"),
        (5, "mismatched_model"),
        (6, "mismatched_url"),
        (7, "missing_required_parameter"),
        (8, "invalid_request"),
        (9, "invalid_request"),
        (10, "invalid_json_line"),
        (11, "invalid_json_line"),
    ]
    assert "also at line 1" in batch.errors.data[2].message
    assert (batch.status, batch.output_file_id, counts(batch)) == (
        "failed",
        None,
        (0, 0, 0),
    ) and batch.failed_at

    for rows, options, codes in [
        ([b" "], {}, ["empty_file"]),
        ([b"?"] * 500, {}, ["invalid_json_line"] * 100),
        ([request("a", "acme/no-such-model")], {}, ["invalid_model"]),
        ([request("a", "./models/mine")], {}, ["model_not_found"]),
        (ABC, {"metadata": {"max_price": "0.001"}}, ["job_refused"]),
    ]:
        batch = await server.advanced(await server.create(*rows, **options))
        assert (batch.status, [error.code for error in batch.errors.data]) == ("failed", codes)
    assert await job_count(server) == 0


async def test_a_bad_request_makes_no_batch(server):
    for param, value in [
        ("endpoint", "/v1/images/edits"),
        ("completion_window", "soon"),
        ("completion_window", "1s"),
        ("metadata", {"budget": "a lot"}),
        ("metadata", {"gpu.cuont": "2"}),
        ("metadata", {str(number): "" for number in range(17)}),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            await server.create(*ABC, **{param: value})
        assert refusal.value.param == param
    assert (await server.client.batches.list()).data == []


async def test_a_cancelled_batch_keeps_its_answers(server):
    early = await server.create(*ABC)
    assert (await server.client.batches.cancel(early.id)).status == "cancelling"
    assert ((await server.advanced(early)).status, await job_count(server)) == ("cancelled", 0)

    batch = await server.started(*ABC)
    set_columns(server.db, schema.jobs, batch.job_id, status="running")
    assert (await server.client.batches.cancel(batch.id)).status == "cancelling"
    assert server.db.jobs.get(batch.job_id).cancel_asked_at is not None
    await server.end_job(batch, answered(1, "b"), reason="cancelled")
    batch = await server.advanced(batch)
    assert (batch.status, counts(batch)) == ("cancelled", (3, 1, 2))
    assert batch.cancelling_at <= batch.cancelled_at
    assert [line["custom_id"] for line in await server.read(batch.output_file_id)] == ["b"]
    assert await error_codes(server, batch) == {"a": "batch_cancelled", "c": "batch_cancelled"}
    assert await server.client.batches.cancel(batch.id) == batch


async def test_a_batch_expires_at_the_end_of_its_window_and_keeps_its_answers(server):
    running, queued = await server.started(*ABC), await server.started(*ABC)
    set_columns(server.db, schema.jobs, running.job_id, status="running")
    server.clock.ahead = DAY - 600
    assert (await server.advanced(queued)).status == "in_progress"
    unchecked = await server.create(*ABC, completion_window="1m")
    server.clock.ahead = DAY + 1
    assert (await server.advanced(running)).status == "in_progress"
    assert server.db.jobs.get(running.job_id).cancel_asked_at is not None
    await server.end_job(running, answered(0, "a"), reason="cancelled")

    running, queued, unchecked = [await server.advanced(batch) for batch in (running, queued, unchecked)]
    for batch, expected in [(running, (3, 1, 2)), (queued, (3, 0, 3)), (unchecked, (0, 0, 0))]:
        assert (batch.status, counts(batch), batch.cancelling_at) == ("expired", expected, None)
        assert batch.expired_at >= batch.expires_at
    assert await error_codes(server, running) == {"b": "batch_expired", "c": "batch_expired"}


async def test_a_batch_is_completed_only_if_every_request_has_its_line(server):
    every_row_fails = [refused(index, name) for index, name in enumerate("abc")]
    nonsense = [
        answered(0, "a"),
        answered(0, "a"),
        answered(3, "d"),
        b"\xff",
        b"[1]",
        b'{"id": "batch_req_1"',
    ]
    for results, reason, status, code, succeeded in [
        (every_row_fails, "engine_failed", "completed", None, 0),
        (every_row_fails, "too_many_failed", "failed", "too_many_failed", 0),
        ([answered(0, "a")], "budget", "failed", "budget", 1),
        ([answered(0, "a")], "timeout", "expired", "timeout", 1),
        ([answered(0, "a")], "cancelled", "cancelled", None, 1),  # on the dashboard
        (nonsense, None, "failed", "results_incomplete", 1),
    ]:
        batch = await server.started(*ABC)
        await server.end_job(batch, *results, reason=reason, message="Why it ended.")
        await server.context.files.folder.delete([f"jobs/{server.db.jobs.get(batch.job_id).key}/inputs.tar"])
        batch = await server.advanced(batch)
        assert (batch.status, counts(batch)) == (status, (3, succeeded, 3 - succeeded))
        assert (batch.errors and batch.errors.data[0].code) == code
        assert len(await error_codes(server, batch)) == 3 - succeeded


async def test_damaged_results_are_waited_for_and_never_delivered(server):
    batch = await server.started(*ABC)
    key = await server.end_job(batch, *(answered(index, name) for index, name in enumerate("abc")))
    stored = server.context.files.folder.root / key
    stored.write_bytes(stored.read_bytes().replace(b"Hello", b"Hallo"))
    assert (await server.advanced(batch)).status == "finalizing"
    server.clock.ahead = PATIENCE_SECONDS + 1
    batch = await server.advanced(batch)
    assert (batch.status, batch.output_file_id) == ("failed", None)
    assert batch.errors.data[0].code == "results_incomplete"


async def test_a_repeated_create_and_a_repeated_start_make_one_job(server, monkeypatch):
    file = await server.client.files.create(file=lines_of(*ABC), purpose="batch")
    asked = {"input_file_id": file.id, "endpoint": CHAT, "extra_headers": {"Idempotency-Key": "once"}}
    made = await asyncio.gather(
        *(server.client.batches.create(completion_window="24h", **asked) for _ in "123")
    )
    await server.client.files.delete(file.id)
    made.append(await server.client.batches.create(completion_window="24h", **asked))
    (batch,) = (await server.client.batches.list()).data
    assert {each.id for each in made} == {batch.id}
    with pytest.raises(openai.BadRequestError, match="different request"):
        await server.client.batches.create(completion_window="1h", **asked)

    def fail(*_):
        raise NetworkError("The database is out.")

    with monkeypatch.context() as patch:  # The job is stored, and the batch does not hear of it.
        patch.setattr(server.db.batches, "set_job", fail)
        assert (await server.advanced(batch)).status == "validating"
    assert (await server.advanced(batch)).status == "validating"  # The claim holds.
    server.clock.ahead = CLAIM_SECONDS + 1
    assert ((await server.advanced(batch)).job_id, await job_count(server)) == (1, 1)


async def test_batches_are_listed_newest_first(server):
    ids = [(await server.create(*ABC)).id for _ in range(3)]
    assert [batch.id async for batch in server.client.batches.list(limit=2)] == ids[::-1]


async def test_removing_a_job_removes_its_batchs_output_and_leaves_the_input(server):
    brief = await server.started(*ABC, output_expires_after={"anchor": "created_at", "seconds": 3600})
    batch = await server.started(*ABC)
    for each in (brief, batch):
        await server.end_job(each, answered(0, "a"), refused(1, "b"), answered(2, "c"))
    assert (await server.http.delete(f"/api/jobs/{batch.job_id}")).status_code == 409
    assert (await server.http.post("/api/prune?older_than=0")).json()["jobs"] == []

    batch = await server.advanced(batch)
    server.clock.ahead = 3601
    await purge_files(server.context)
    outputs = list(server.context.settings.home.glob("jobs/*/batch/*"))
    assert len(outputs) == len((await server.client.files.list(purpose="batch_output")).data) == 2
    assert len((await server.http.post("/api/prune?older_than=0")).json()["jobs"]) == 2
    assert not any(path.exists() for path in outputs)
    assert [file.purpose async for file in server.client.files.list()] == ["batch", "batch"]
    assert await server.client.batches.retrieve(batch.id) == batch


async def test_another_users_files_and_batches_do_not_exist(server):
    ann, bob, key = server.user("ann"), server.user("bob"), {"Idempotency-Key": "same"}
    batch = await server.started(*ABC, client=ann, extra_headers=key)
    assert (await server.http.get(f"/api/jobs/{batch.job_id}")).json()["owner"] == "ann"
    await server.end_job(batch, answered(0, "a"), refused(1, "b"), answered(2, "c"))
    batch = await server.advanced(batch)
    assert (await bob.files.list()).data == (await bob.batches.list()).data == []
    assert len((await ann.files.list()).data) == 3
    for file_id in (batch.input_file_id, batch.output_file_id):
        for call in (bob.files.retrieve, bob.files.content, bob.files.delete):
            with pytest.raises(openai.NotFoundError):
                await call(file_id)
    for call in (bob.batches.retrieve, bob.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            await call(batch.id)
    with pytest.raises(openai.NotFoundError):
        await bob.batches.create(input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h")

    stolen = await server.advanced(await server.create(request("a", f"job:{batch.job_id}/model"), client=bob))
    assert "There is no job" in stolen.errors.data[0].message
    orphan = await server.create(*ABC, client=bob, extra_headers=key)
    server.db.users.change("bob", token_digest=None)
    assert "user was removed" in (await server.advanced(orphan)).errors.data[0].message


async def test_a_batch_is_held_to_what_is_left_of_its_users_budget(server):
    ann = server.user("ann", monthly_budget=4)
    batches = [await server.started(*ABC, client=ann) for _ in range(2)]
    caps = [server.db.jobs.definition(batch.job_id).params.spending_limit for batch in batches]
    assert caps == [2, 1]
    for client, metadata in [(ann, {"budget": "1.50"}), (server.user("bob", monthly_budget=0.001), None)]:
        batch = await server.advanced(await server.create(*ABC, client=client, metadata=metadata))
        assert batch.status == "failed" and "monthly budget" in batch.errors.data[0].message
    assert await job_count(server) == 2


async def test_a_batch_takes_a_smaller_budget_if_others_start_while_it_is_planned(server, monkeypatch):
    ann = server.user("ann", monthly_budget=4)
    batches, runner = [await server.create(*ABC, client=ann) for _ in range(3)], server.state.runner
    submit = runner.submit

    async def after_the_others(*arguments):
        monkeypatch.setattr(runner, "submit", submit)
        await server.advancer.advance_all()
        return await submit(*arguments)

    monkeypatch.setattr(runner, "submit", after_the_others)
    batches = [await server.advanced(batch) for batch in batches]
    assert [batch.status for batch in batches] == ["in_progress"] * 3
    assert [server.db.jobs.definition(batch.job_id).params.budget for batch in batches] == [0.5, 2, 1]


async def test_servers_that_share_a_database_and_a_bucket_share_the_work(settings, bucket_env, tmp_path):
    bucket = {name: value for name, value in settings_for(bucket_env) if name.startswith("minio_")}
    shared = {**bucket, "database_url": shared_postgres().new_database(), "secret_key": "shared-by-both"}
    homes = [settings.model_copy(update={**shared, "home": tmp_path / name}) for name in "ab"]
    async with batch_server(homes[0]) as first, batch_server(homes[1]) as second:
        batches = [await first.create(*ABC) for _ in range(3)]
        await asyncio.gather(second.advancer.advance_all(), first.advancer.advance_all())
        batch = await second.advanced(batches[0])
        assert (batch.status, await job_count(first)) == ("in_progress", 3), batch
        await first.end_job(batch, answered(0, "a"), reason="budget")
        await first.context.bucket.delete([f"jobs/{first.db.jobs.get(batch.job_id).key}/inputs.tar"])
        batch = await second.advanced(batch)
        assert [line["custom_id"] for line in await first.read(batch.output_file_id)] == ["a"]
        assert await error_codes(first, batch) == {"b": "batch_failed", "c": "batch_failed"}
        await first.client.files.delete(batch.input_file_id)
        await purge_files(second.context)
        assert len(await first.context.bucket.sizes("files/")) == 2
        assert first.stored() == second.stored() == []
