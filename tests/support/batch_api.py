"""The Batch API in this process, behind the real `openai` client, with a runner that starts no job."""

import contextlib
import hashlib
import json
import time
from dataclasses import dataclass

import httpx2
import openai
from support.server import TOKEN

from podlease.context import open_context
from podlease.engines.batch.program.answers import request_answered, request_failed
from podlease.engines.runtime.model_client import RefusedError
from podlease.jobs.views import Artifact
from podlease.runners.temporal.vault import Vault
from podlease.server.api.uploads import UploadStore
from podlease.server.app import create_app
from podlease.server.state import ServerState
from podlease.service.batches.advancing import BatchAdvancer
from podlease.service.credentials import digest_of
from podlease.service.durable import DurableRunner
from podlease.shared.messages import Result
from podlease.storage.job_files import blob_key
from podlease.world import World

CHAT = "/v1/chat/completions"


def request(custom_id, model="small", **body):
    asked = {"model": model, "messages": [{"role": "user", "content": f"Say {custom_id}"}], "max_tokens": 9}
    return {"custom_id": custom_id, "method": "POST", "url": CHAT, "body": asked | body}


def lines_of(*rows):
    return b"".join((row if isinstance(row, bytes) else json.dumps(row).encode()) + b"\n" for row in rows)


def answered(index, custom_id, text="Hello"):
    """The line that the engine writes for an answer."""
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 7, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
    return request_answered(index, custom_id, {"choices": [choice], "usage": usage}).fields


def refused(index, custom_id):
    return request_failed(index, custom_id, RefusedError(400, "The prompt is too long.")).fields


class Clock:
    """The real time, which a test can skip ahead."""

    ahead = 0

    def __call__(self):
        return time.time() + self.ahead


@dataclass
class BatchServer:
    state: ServerState
    http: httpx2.AsyncClient
    clock: Clock

    def __post_init__(self):
        self.context, self.db = self.state.context, self.state.context.db
        self.client = self.client_with(TOKEN)
        self.advancer = BatchAdvancer(self.context, self.state.runner, UploadStore(self.state).scratch)

    def client_with(self, token):
        return openai.AsyncOpenAI(
            base_url="http://127.0.0.1/v1",
            api_key=token,
            http_client=self.http,
            max_retries=0,
            _strict_response_validation=True,
        )

    def user(self, name, **limits):
        """A new user's client."""
        self.db.users.add(name, digest_of(f"token-of-{name}"), admin=False, **limits)
        return self.client_with(f"token-of-{name}")

    async def create(self, *rows, client=None, **options):
        client = client or self.client
        file = await client.files.create(file=("in.jsonl", lines_of(*rows)), purpose="batch")
        options = {"endpoint": CHAT, "completion_window": "24h"} | options
        return await client.batches.create(input_file_id=file.id, **options)

    async def advanced(self, batch):
        await self.advancer.advance_all()
        return await self.client.batches.retrieve(batch.id)

    async def started(self, *rows, **options):
        batch = await self.advanced(await self.create(*rows, **options))
        assert batch.status == "in_progress", batch
        return batch

    async def end_job(self, batch, *results, reason=None, message=None):
        """End the batch's job as if its pod had written these results. Gives their storage key."""
        content, prefix = lines_of(*results), f"jobs/{self.db.jobs.get(batch.job_id).key}/lease/"
        artifact = Artifact(
            path="results.jsonl", size=len(content), sha256=hashlib.sha256(content).hexdigest()
        )
        files, key = self.context.files, blob_key(prefix, artifact.sha256)
        await (files.bucket or files.folder).write(key, content)
        self.db.jobs.end(batch.job_id, 0, Result(reason, message), [artifact], prefix)
        return key

    async def read(self, file_id):
        return [json.loads(line) for line in (await self.client.files.content(file_id)).text.splitlines()]

    def stored(self):
        """The files of the Batch API in this server's home."""
        home = self.context.settings.home
        return [path for folder in ("files", "receiving") for path in (home / folder).rglob("*")]


class NoTemporal:
    async def start(self, job_id):
        """The job stays queued until the test ends it."""


@contextlib.asynccontextmanager
async def batch_server(settings, clock=None, **options):
    clock = clock or Clock()
    async with open_context(settings, World(now=clock)) as context:
        runner = DurableRunner(context, NoTemporal(), Vault(settings, context.db, may_change_key=True))
        state = ServerState(context, runner, TOKEN, **options)
        transport = httpx2.ASGITransport(create_app(state), raise_app_exceptions=False)
        headers = {"Authorization": f"Bearer {TOKEN}"}
        async with httpx2.AsyncClient(
            transport=transport, base_url="http://127.0.0.1", headers=headers
        ) as http:
            yield BatchServer(state, http, clock)
