import asyncio
import json
import os

from support.llama_server import ask, serving
from support.models import SMALL_MODEL, shared_cache

from podlease.messages import ModelOrder
from podlease.pod.hub_download import HubModel
from podlease.pod.model_files import hub_cache
from podlease.pod.weights import fetch_weights
from podlease.programs import ensure_program
from podlease.providers.local_model import prepare_model
from podlease.storage.mirror import locate
from podlease.storage.mirror_push import push


async def test_the_real_small_model_is_pushed_pulled_converted_and_answers(
    bucket, hub, tmp_path, monkeypatch
):
    await push(bucket, HubModel(SMALL_MODEL, None, hub_cache(os.environ)))

    found = await locate(bucket, SMALL_MODEL, None, seconds=600)
    order = ModelOrder(SMALL_MODEL, commit=found.commit, mirror=found.files)
    env = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.endpoint}
    notices = []
    folder = await fetch_weights(order, env, notice=notices.append, headway=lambda _: None)
    # An empty cache, so that the answer comes from the pulled files and from today's conversion.
    programs = ensure_program("llama-server", shared_cache()).parent
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    model = await asyncio.to_thread(
        prepare_model,
        SMALL_MODEL,
        None,
        cache=tmp_path,
        token=None,
        say=print,
        source=folder,
        endpoint=hub.endpoint,
    )
    assert (notices, hub.requests) == ([], 0)

    schema = {"type": "object", "properties": {"n": {"enum": [7]}}, "required": ["n"]}
    with serving(model.gguf, "--max-model-len", "512") as client:
        assert "Paris" in ask(client, "What is the capital of France?")
        form = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
        assert json.loads(ask(client, "Say a number.", response_format=form, max_tokens=60)) == {"n": 7}
        assert [slot["n_ctx"] for slot in client.get("/slots").json()] == [512] * 4
