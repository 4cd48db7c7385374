"""Seconds from the create to the engine's start, where each part of the start takes a known time.

The upload and the weights are held back by the emulator's proxy and a loopback Hub. `setup` sleeps, and so
does the stand-in for vLLM. There are two chains: upload then `setup`, and weights then the model's start.
"""

import asyncio
import os
import statistics
import time

import httpx
from harness import command_line, options, spread, table
from support.engines import TINY
from support.hub_files import SHARDS, FileHub, needed_files
from support.standin_model import install_as_vllm

from podlease.testing import Emulator, serve


class SlowFiles(dict[str, bytes]):
    """A model whose last shard arrives a set time after it was first asked for."""

    def __init__(self, seconds: float) -> None:
        super().__init__(needed_files())
        self._seconds = seconds

    def get(self, name: str) -> bytes | None:
        if name == SHARDS[-1]:
            time.sleep(self._seconds)
            self._seconds = 0
        return super().get(name)


def hold_uploads_back(runpod: Emulator, seconds: float) -> None:
    pass_on = runpod.proxy.handle

    async def slowly(request: httpx.Request, pod_id: str, port: str, target: str) -> httpx.Response:
        if request.method == "PUT" and target.startswith("/uploads/"):
            await asyncio.sleep(seconds)
        return await pass_on(request, pod_id, port, target)

    runpod.proxy.handle = slowly


def measure(upload: float, setup: float, weights: float, model: float) -> float:
    with command_line() as cli, FileHub() as hub:
        hub.models[TINY] = SlowFiles(weights)
        os.environ.update(HF_ENDPOINT=hub.endpoint, HF_HUB_CACHE=str(cli.folder / "hub-cache"))
        image = install_as_vllm(cli.folder / "image", start_delay=model).parent
        (cli.folder / "input.txt").write_text("an input")
        began = cli.folder / "began"
        job = cli.job(model=TINY, files=["input.txt"], setup=f"sleep {setup}", run=["touch", str(began)])
        with serve(path=[image], limits={}) as runpod:
            hold_uploads_back(runpod, upload)
            cli("run", job, "--provider", "runpod", env=runpod.env)
            return began.stat().st_mtime - runpod.history[0].created_at


def main() -> None:
    given = options(__doc__, runs=3, upload=10.0, setup=15.0, weights=20.0, model=10.0)
    parts = (given.upload, given.setup, given.weights, given.model)
    times = [measure(*parts) for _ in range(given.runs)]
    longest = max(sum(parts[:2]), sum(parts[2:]))
    table(
        ("", "From the create to the engine's start"),
        (
            "Upload {:g} s, `setup` {:g} s, weights {:g} s, model {:g} s: the sum".format(*parts),
            f"{sum(parts):g} s",
        ),
        ("The longest chain", f"{longest:g} s"),
        ("podlease", f"{spread(times, 's')}, {statistics.median(times) / longest - 1:.1%} over that chain"),
    )


if __name__ == "__main__":
    main()
