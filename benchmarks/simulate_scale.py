"""CPU time, peak memory and the report's size of the `simulate` engine, as the panel grows.

The model server is the tests' stand-in, which answers at once with posts of a usual length, so the time is the
engine's own. The engine invents the panel, and is a process of its own. Every run's posts are counted.
"""

import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import options, table
from support.debates import Workspace
from support.standin_model import StandinModel, satisfy, schema_of

WORDS = [f"{start}{end}" for start in ("ba", "ki", "lo", "mu", "ne", "so") for end in range(100)]


def answer(body: dict) -> str:
    """An answer whose texts fill three quarters of their limits: a post has 300 characters."""
    rng, schema = random.Random(body["seed"]), schema_of(body)
    values = satisfy(schema, rng)
    for name, field in schema["properties"].items():
        if "maxLength" in field:
            values[name] = " ".join(rng.choices(WORDS, k=100))[: field["maxLength"] * 3 // 4]
    return json.dumps(values)


async def measure(agents: int, rounds: int, folder: Path) -> list[str]:
    space = Workspace(folder, "The town plans free buses. " * 150)
    config = {"goal": "Should buses be free?", "agents": agents, "rounds": rounds, "random_seed": 1}
    (folder / "config.json").write_text(json.dumps(config))
    async with StandinModel(reply=answer, record=False) as model:
        command = [sys.executable, "-m", "podlease.engines.simulate.program", "config.json"]
        env = os.environ | model.environment(folder)
        engine = subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL)
        _, status, usage = await asyncio.to_thread(os.wait4, engine.pid, 0)
    engine.returncode = os.waitstatus_to_exitcode(status)
    if engine.returncode or len(space.posts) != agents * rounds:
        sys.exit(f"The run of {agents} agents failed: {space.summary['error']}")
    seconds, peak = (
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
    )
    size = (space.output / "report.html").stat().st_size
    return [f"{agents:,}", f"{model.calls:,}", f"{seconds:.1f} s", f"{peak:.0f} MiB", f"{size / 1e6:.1f} MB"]


def main() -> None:
    asked = options(__doc__, agents=1000, rounds=10, keep="")
    with tempfile.TemporaryDirectory() as scratch:
        sizes, top = (asked.agents // 4, asked.agents // 2, asked.agents), Path(asked.keep or scratch)
        rows = [asyncio.run(measure(agents, asked.rounds, top / str(agents))) for agents in sizes]
    table(["Agents", "Model calls", "CPU time", "Peak memory", "`report.html`"], *rows)


if __name__ == "__main__":
    main()
