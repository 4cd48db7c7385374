"""A large file through the Batch API: each step's CPU time, the process's memory, and the event loop's longest turn.

The server is the real one, on SQLite and a folder, and the `openai` package calls it from a thread. No pod is
rented: the job is ended by hand, with results as large as the input. Half of the requests get no answer.
A turn is measured in CPU time, so it leaves out waits for the disk and for other threads.
"""

import asyncio
import contextlib
import hashlib
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

import openai
import psutil
from harness import options, table
from support.batch_api import CHAT, answered, batch_server, lines_of, request
from support.hub import StandInHub
from support.server import TOKEN

from podlease.concurrency import in_background
from podlease.jobs.views import Artifact
from podlease.server.http.listening import listen, url_of
from podlease.server.run import serve_http
from podlease.settings import Settings
from podlease.shared.messages import Result
from podlease.storage.job_files import blob_key
from podlease.testing import serve

ROWS = [("Step", "CPU time", "Most memory", "Longest turn of the loop")]


@contextlib.asynccontextmanager
async def measured(step: str) -> AsyncIterator[None]:
    began, process, turns, memory = time.process_time(), psutil.Process(), [0.0], [0]

    async def watch() -> None:
        while True:
            before = time.thread_time()
            await asyncio.sleep(0.01)
            turns.append(time.thread_time() - before)
            memory.append(process.memory_info().rss)

    async with in_background(watch()):
        await asyncio.sleep(0.02)
        yield
        await asyncio.sleep(0.02)
    seconds = time.process_time() - began
    ROWS.append((step, f"{seconds:.1f} s", f"{max(memory) / 1e6:.0f} MB", f"{1000 * max(turns):.0f} ms"))


async def measure(settings: Settings, folder: Path, count: int, line_bytes: int) -> None:
    asked, results, text = folder / "input.jsonl", folder / "results.jsonl", "word " * (line_bytes // 5)
    with asked.open("wb") as requests, results.open("wb") as answers:
        for index in range(count):
            requests.write(
                lines_of(request(f"r{index}", messages=[{"role": "user", "content": f"{index} {text}"}]))
            )
            if index % 2:
                answers.write(lines_of(answered(index, f"r{index}", 2 * text)))
    with results.open("rb") as answers:
        digest = hashlib.file_digest(answers, "sha256").hexdigest()
    artifact = Artifact(path=results.name, size=results.stat().st_size, sha256=digest)

    with listen("127.0.0.1", 0) as listener:
        client = openai.OpenAI(base_url=f"{url_of(listener)}/v1", api_key=TOKEN)
        async with batch_server(settings) as server, asyncio.TaskGroup() as group:
            group.create_task(serve_http(server.state, listener, lambda: None))
            await server.started(request("warm-up"))
            await asyncio.to_thread(client.files.create, file=b"warm-up", purpose="batch")
            async with measured("Idle"):
                await asyncio.sleep(1)
            async with measured(f"Upload {asked.stat().st_size / 1e6:,.0f} MB"):
                with asked.open("rb") as content:
                    file = await asyncio.to_thread(client.files.create, file=content, purpose="batch")
            async with measured(f"Check {count:,} requests, plan and submit"):
                batch = await server.client.batches.create(
                    input_file_id=file.id, endpoint=CHAT, completion_window="24h"
                )
                batch = await server.advanced(batch)
            job = server.db.jobs.get(batch.job_id)
            prefix = f"jobs/{job.key}/lease/"
            await server.context.files.folder.delete([f"jobs/{job.key}/inputs.tar"])
            await server.context.files.folder.take({blob_key(prefix, digest): results})
            server.db.jobs.end(job.id, 0, Result("cancelled"), [artifact], prefix)
            async with measured("Write the output and error files"):
                batch = await server.advanced(batch)
            assert (batch.status, batch.request_counts.completed) == ("cancelled", count // 2), batch

            def download() -> int:
                with client.files.with_streaming_response.content(batch.output_file_id) as response:
                    return sum(map(len, response.iter_bytes()))

            async with measured(f"Download {artifact.size / 1e6:,.0f} MB"):
                assert await asyncio.to_thread(download) == artifact.size
            server.state.stopping.set()


if __name__ == "__main__":
    given = options(__doc__, requests=50_000, line_bytes=4000)
    with tempfile.TemporaryDirectory() as name, StandInHub() as hub, serve(limits={}) as runpod:
        keys = {key.lower(): value for key, value in runpod.env.items() if key.startswith("RUNPOD_")}
        home = Path(name)
        settings = Settings(**keys, home=home, cache=home / "cache", provider="runpod", hf_endpoint=hub.url)
        asyncio.run(measure(settings, home, given.requests, given.line_bytes))
    table(*ROWS)
