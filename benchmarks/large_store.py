"""How commands and the dashboard's pages cope with a large store, against one a tenth of its size.

    python benchmarks/large_store.py [--scale 1.0] [--runs 7]

At full scale the store has 100,000 jobs, one every 15 minutes. The newest has 1 GB of log, and the one
before it 10,000 artifacts. It needs about 2 GB in the temporary folder. The two stores take turns, and
every answer is checked.

A command is a process of its own: its time includes start-up, and its memory is the peak resident set. A
page is asked of the real app in this process, with nothing kept from an earlier request. Its memory is
the peak that Python allocated, in a further run.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import httpx
from harness import in_turns, options, spread, table
from sqlalchemy import insert, select
from support import stored_jobs

from podlease.context import open_context
from podlease.db import counters, schema
from podlease.db.database import Database
from podlease.server.app import create_app
from podlease.server.state import ServerState
from podlease.settings import Settings

LINE = "Comment 0000: the bus was late again, though the driver was kind and the seats were clean. Kept.\n"
CHUNK = LINE * 650  # about what a pod puts in one event
SPACING = 900
# A child starts with its parent's peak as its own, so commands are started by this small process.
LAUNCHER = """
import os, sys, time
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ), 0)
print(time.perf_counter() - began, usage.ru_maxrss, file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Sample:
    home: Path
    jobs: int
    chunks: int
    artifacts: int

    @classmethod
    def at(cls, home: Path, scale: float) -> "Sample":
        counts = (100_000, 10**9 / len(CHUNK), 10_000)
        return cls(home, *(max(2, round(count * scale)) for count in counts))

    def __str__(self) -> str:
        return (
            f"{self.jobs:,} jobs, {self.chunks * len(CHUNK) / 1e6:,.0f} MB of log, {self.artifacts:,} files"
        )


def fill(sample: Sample) -> None:
    """The first job is written by the store itself, and the others are copies of its rows."""
    db, now = Database.open(Settings(home=sample.home).database_url, time.time), time.time()
    began = now - sample.jobs * SPACING
    first = stored_jobs.add_job(db, status="completed", created_at=began, ended_at=began + 600)
    lease_id = stored_jobs.add_pod(db, first, began, began + 600, run_at=began + 200)
    phases = [
        stored_jobs.phase(began + 100 * n, name) for n, name in enumerate(("weights", "run", "collect"), 1)
    ]
    stored_jobs.add_events(db, first, lease_id, *phases)
    with db.connections.write() as connection:
        for rows in (schema.jobs, schema.leases, schema.events):
            originals = [
                dict(zip(rows.c.keys(), row, strict=True)) for row in connection.execute(select(rows))
            ]
            for start in range(2, sample.jobs + 1, 2000):
                ids = range(start, min(start + 2000, sample.jobs + 1))
                connection.execute(insert(rows), [copy(row, n) for n in ids for row in originals])
    files = [{"path": f"part/{n:05}.json", "size": n, "sha256": f"{n:064x}"} for n in range(sample.artifacts)]
    stored_jobs.set_columns(db, schema.jobs, sample.jobs - 1, artifacts=files)
    for done in range(0, sample.chunks, 200):
        chunks = [stored_jobs.log(now, CHUNK)] * min(200, sample.chunks - done)
        stored_jobs.add_events(db, sample.jobs, f"copy-{sample.jobs}", *chunks)
    while counters.count_settled(db.connections):  # as a server does in the background
        pass
    db.close()


def copy(row, job_id: int) -> dict:
    name, new = f"copy-{job_id}", dict(row)
    for column in ("created_at", "ended_at", "asked_at", "deadline", "run_at", "at"):
        if column in new:
            new[column] += (job_id - 1) * SPACING
    if "key" in new:
        return new | {"id": job_id, "key": name}
    if "pod_id" in new:
        return new | {"number": job_id, "id": name, "job_id": job_id}
    return new | {"job_id": job_id, "lease_id": new["lease_id"] and name}


def command(sample: Sample, words: str, expected: str | int) -> tuple[float, float]:
    """Seconds and MiB. `expected` is text near the output's start, or the output's size."""
    with subprocess.Popen(
        [sys.executable, "-S", "-c", LAUNCHER, "-m", "podlease", *words.split()],
        env=os.environ | {"PODLEASE_HOME": str(sample.home)},
        cwd=sample.home,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        head = process.stdout.read(2**20)
        size = len(head) + sum(map(len, iter(lambda: process.stdout.read(2**20), b"")))
        said = process.stderr.read().decode()
    if process.returncode or not (
        size == expected if isinstance(expected, int) else expected.encode() in head
    ):
        sys.exit(f"podlease {words} did not give {expected!r}:\n{said}\n{head[:2000].decode()}")
    seconds, peak = said.split()[-2:]
    return float(seconds), int(peak) / (2**20 if sys.platform == "darwin" else 2**10)


async def page(sample: Sample, path: str, expected: str) -> tuple[float, float]:
    async def ask(traced: bool) -> tuple[float, float]:
        transport = httpx.ASGITransport(create_app(ServerState(context, None, "token")))
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as http:
            await http.get("/jobs/1/artifacts/0")  # the app's first request sets its routes up
            if traced:
                tracemalloc.start()
            began = time.perf_counter()
            answer = await http.get(path, headers={"Authorization": "Bearer token"})
            seconds, peak = time.perf_counter() - began, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        if answer.status_code != 200 or expected not in answer.text:
            sys.exit(f"{path} did not show {expected!r}:\n{answer.text[:2000]}")
        return seconds, peak / 2**20

    async with open_context(Settings(home=sample.home)) as context:
        await ask(traced=False)  # a server has its templates and queries compiled
        return (await ask(traced=False))[0], (await ask(traced=True))[1]


def measure(sample: Sample) -> dict[str, tuple[float, float]]:
    logged, filed, last = sample.jobs, sample.jobs - 1, sample.artifacts
    commands = {
        "podlease jobs": ("jobs", f"{logged} "),
        "podlease costs": ("costs", "Total"),
        "podlease status (log)": (f"status {logged}", f"Job {logged} completed"),
        "podlease status (artifacts)": (f"status {filed}", f"Artifacts ({last:,})"),
        "podlease logs (all of it)": (f"logs {logged}", sample.chunks * len(CHUNK)),
    }
    pages = {
        "overview": ("/", f'href="/jobs/{logged}"'),
        "overview, oldest jobs": ("/?show=completed&before=26", 'href="/jobs/1"'),
        "job page (log)": (f"/jobs/{logged}", LINE),
        "job page (first artifacts)": (f"/jobs/{filed}", "part/00000.json"),
        "job page (last artifacts)": (f"/jobs/{filed}?artifacts={max(1, last - 49)}", f"{last - 1:05}.json"),
        "/metrics": ("/metrics", f'podlease_jobs{{status="completed"}} {sample.jobs}.0'),
    }
    return {
        **{name: command(sample, *asked) for name, asked in commands.items()},
        **{name: asyncio.run(page(sample, *asked)) for name, asked in pages.items()},
    }


def summary(runs: list[tuple[float, float]]) -> str:
    times, peaks = zip(*runs, strict=True)
    return f"{spread([1000 * seconds for seconds in times], 'ms', 0)}, {max(peaks):.1f} MiB"


def main() -> None:
    asked = options(__doc__, scale=1.0, runs=7)
    with tempfile.TemporaryDirectory() as folder:
        samples = [Sample.at(Path(folder, str(part)), asked.scale / part) for part in (10, 1)]
        results = defaultdict(lambda: defaultdict(list))
        for sample in samples:
            fill(sample)
        for _, sample in in_turns(samples, asked.runs):
            for name, figures in measure(sample).items():
                results[name][sample].append(figures)
    rows = []
    for name, runs in results.items():
        tenth, full = (statistics.median(seconds for seconds, _ in runs[each]) for each in samples)
        rows.append([name, *(summary(runs[each]) for each in samples), f"{full / tenth:.2f}"])
    table(["Time and peak memory", *map(str, samples), "Ratio of times"], *rows)


if __name__ == "__main__":
    main()
