"""Many real jobs at once through one `podlease serve`, against one job.

The pods are the emulator's, so each is real processes on this machine, and they compete with the server for
its cores. No job of a run ends before all of them are running. Memory is the peak of the resident sets of
the server and its Temporal.
"""

import contextlib
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import psutil
from harness import command_line, in_turns, options, spread, table
from support.server import Server

from podlease.testing import Emulator, serve

# Notes its start off the pod, and waits for the gate.
COMMAND = 'touch "$1/$RUNPOD_POD_ID"; while [ ! -e "$1.gate" ]; do sleep 0.2; done; echo 42 > $PODLEASE_OUTPUT_DIR/a'


def measure(runpod: Emulator, count: int) -> dict[str, list[float]]:
    with command_line() as cli, Server(cli.folder, runpod.env | {"PODLEASE_PROVIDER": "runpod"}) as server:
        process, memory, asked = psutil.Process(server.started.process.pid), [], []
        started, earlier = cli.folder / "started", len(runpod.history)
        started.mkdir()

        def look() -> None:
            time.sleep(0.2)
            began = time.perf_counter()
            server.http.get("/api/jobs").raise_for_status()
            asked.append(1000 * (time.perf_counter() - began))
            with contextlib.suppress(psutil.NoSuchProcess):
                memory.append(
                    sum(each.memory_info().rss for each in (process, *process.children(True))) / 1e6
                )

        began = time.time()
        with ThreadPoolExecutor(count) as threads:
            command = ["sh", "-c", COMMAND, "sh", str(started)]
            ids = list(threads.map(lambda _: server.submit(run=command), range(count)))
        while len(stamps := [each.stat().st_mtime for each in started.iterdir()]) < count:
            if time.time() > began + 300:
                raise SystemExit(f"only {len(stamps)} of {count} jobs started:\n{server.log[-3000:]}")
            look()
        opened = time.time()
        started.with_suffix(".gate").touch()
        while runpod.pods:
            look()
        jobs, pods = [server.ended(job_id) for job_id in ids], runpod.history[earlier:]
        if len(pods) != count or any(job["status"] != "completed" or not job["artifacts"] for job in jobs):
            raise SystemExit(f"not every job completed on one pod: {jobs}")
        return {
            "start": [stamp - began for stamp in stamps],
            "end": [pod.deleted_at - opened for pod in pods],
            "asked": asked,
            "memory": [max(memory)],
        }


def main() -> None:
    given = options(__doc__, runs=3, jobs=20)
    figures = {count: defaultdict[str, list[float]](list) for count in (1, given.jobs)}
    with serve(limits={}) as runpod:
        for _, count in in_turns(figures, given.runs):
            for name, values in measure(runpod, count).items():
                figures[count][name] += values
    rows = {
        "start": ("From the POST to the command's start", "s", 1),
        "end": ("From the commands' end to the DELETE", "s", 1),
        "asked": ("`GET /api/jobs` meanwhile", "ms", 0),
        "memory": ("Peak memory", "MB", 0),
    }
    table(
        ("", "One job", f"{given.jobs} jobs, all completed"),
        *(
            (title, *(spread(each[name], unit, digits) for each in figures.values()))
            for name, (title, unit, digits) in rows.items()
        ),
    )


if __name__ == "__main__":
    main()
