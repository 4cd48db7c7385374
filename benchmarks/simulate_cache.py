"""The share of a simulation's prompt tokens that the real vLLM serves from its prefix cache.

    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 6144 --enable-prompt-tokens-details
    python benchmarks/simulate_cache.py [--source OTHER_CHECKOUT/src]

A proxy sums the `usage` of vLLM's answers. Each run has a document of its own, and so starts with none of it in the
cache. `--source` measures the prompts of another version of podlease.
"""

import asyncio
import json
import os
import random
import sys
import tempfile
from argparse import Namespace
from collections import Counter
from pathlib import Path

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer
from harness import options
from support.debates import Workspace

PLACES = [
    "the school",
    "the hospital",
    "the factory",
    "the market",
    "the station",
    "the farms",
    "the library",
]
CHANGES = ["run every {} minutes", "lose {} parking spaces", "cost ${},000 a year", "gain {} new shelters"]


def document(size: int) -> str:
    rng, text = random.Random(0), f"Free buses, draft {random.randrange(10**6)}.\n"
    while len(text) < size:
        start, end = rng.sample(PLACES, 2)
        text += f"The route from {start} to {end} would {rng.choice(CHANGES).format(rng.randint(5, 60))}. "
    return text


async def measure(asked: Namespace, folder: Path, http: aiohttp.ClientSession) -> Counter[str]:
    counts = Counter[str]()

    async def relay(request: web.Request) -> web.Response:
        body = await request.json() if request.can_read_body else None
        if body:  # vLLM's CPU build dies when it reads a seeded request's prompt in two pieces.
            body.pop("seed", None)
        async with http.request(request.method, request.path, json=body) as response:
            content = await response.read()
        if request.path.endswith("/completions") and response.ok:
            usage = json.loads(content)["usage"]
            cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
            counts.update(calls=1, read=usage["prompt_tokens"], cached=cached)
            print(dict(counts), file=sys.stderr, flush=True)
        return web.Response(body=content, status=response.status, content_type=response.content_type)

    space, app = Workspace(folder, document(asked.size)), web.Application()
    app.router.add_route("*", "/{path:.*}", relay)
    async with TestServer(app) as proxy, http.get("/v1/models") as models:
        config = {"goal": "Should buses be free?", "agents": asked.agents, "rounds": asked.rounds}
        (folder / "config.json").write_text(json.dumps(config | {"random_seed": 1}))
        env = os.environ | {
            "PYTHONPATH": asked.source,
            "PODLEASE_OUTPUT_DIR": str(space.output),
            "PODLEASE_CHECKPOINT_DIR": str(space.checkpoint),
            "OPENAI_BASE_URL": str(proxy.make_url("/v1")),
            "PODLEASE_MODEL": (await models.json())["data"][0]["id"],
        }
        command = [sys.executable, "-B", "-m", "podlease.engines.simulate.program", "config.json"]
        engine = await asyncio.create_subprocess_exec(*command, cwd=folder, env=env, stdout=sys.stderr)
        if await engine.wait():
            sys.exit("The simulation failed.")
    return counts


async def main(asked: Namespace) -> None:
    async with aiohttp.ClientSession(asked.url, timeout=aiohttp.ClientTimeout()) as http:
        with tempfile.TemporaryDirectory() as folder:
            counts = await measure(asked, Path(folder), http)
    calls, read, cached = (counts[name] for name in ("calls", "read", "cached"))
    print(f"{calls} calls, {read:,} prompt tokens, {cached:,} from the cache: {cached / read:.0%}")


if __name__ == "__main__":
    given = options(__doc__, url="http://127.0.0.1:8000", source="src", size=4000, agents=4, rounds=3)
    given.source = str(Path(given.source).resolve())
    asyncio.run(main(given))
