"""A real job that prints 1 GB of log, and one that writes 10,000 files, against a tenth of each.

The time is that of `podlease run` on a local pod, until the artifacts are in `--out`. Memory is the peak
resident set of the command, and of the pod's largest process. It needs about 4 GB in the temporary folder.
"""

import contextlib
import time
from collections import defaultdict

import psutil
from harness import command_line, in_turns, options, spread, table

LOG = "yes '{line}' | head -c {count}"
FILES = 'cd "$PODLEASE_OUTPUT_DIR"; for n in $(seq {count}); do echo $n > $n.txt; done'
JOBS = {
    "100 MB of log": (LOG, 10**8),
    "1 GB of log": (LOG, 10**9),
    "1,000 files": (FILES, 1000),
    "10,000 files": (FILES, 10_000),
}


def measure(script: str, count: int) -> tuple[float, float, float, float]:
    with command_line() as cli:
        began, own, pods = time.perf_counter(), [0], [0]
        run = cli.start("run", cli.job(run=script.format(line="x" * 99, count=count)), "--out", "out")
        while run.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                own.append(psutil.Process(run.process.pid).memory_info().rss)
                pods += [process.memory_info().rss for process in cli.local_processes()]
            time.sleep(0.1)
        seconds = time.perf_counter() - began
        if script == FILES:
            found = len(list((cli.folder / "out").iterdir()))
        else:
            [(found,)] = cli.query("SELECT sum(length(data ->> 'text')) FROM events WHERE kind = 'log'")
        # A finished pod is kept for its log alone for only 30 s, so a log may be cut.
        if run.process.returncode or (script == FILES and found != count):
            raise SystemExit(f"exit code {run.process.returncode}, and {found} of {count} came home")
        return seconds, max(own) / 1e6, max(pods) / 1e6, found / count


def main() -> None:
    results = defaultdict[str, list[tuple[float, float, float, float]]](list)
    for _, name in in_turns(JOBS, options(__doc__, runs=3).runs):
        results[name].append(measure(*JOBS[name]))
    rows = []
    for name in JOBS:
        times, own, pod, shares = zip(*results[name], strict=True)
        rows.append(
            (name, spread(times, "s", 1), f"{max(own):.0f} MB", f"{max(pod):.0f} MB", f"{min(shares):.0%}")
        )
    table(("A job with", "`podlease run`", "Its peak memory", "The pod's", "Came home"), *rows)


if __name__ == "__main__":
    main()
