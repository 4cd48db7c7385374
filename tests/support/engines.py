"""A small engine for end-to-end tests."""

# Counts to ROUNDS with a checkpoint a round, and notes every start in TRACE, which lies off the pod.
# After round PAUSE_AT it waits for GATE to exist, at work but without progress.
COUNTER = """
import os, pathlib, time
output, checkpoint = (pathlib.Path(os.environ[f"PODLEASE_{name}_DIR"]) for name in ("OUTPUT", "CHECKPOINT"))
done = len(list(checkpoint.glob("*.done")))
with open(os.environ["TRACE"], "a") as trace:
    trace.write(f"{done}\\n")
for number in range(done + 1, int(os.environ.get("ROUNDS", 3)) + 1):
    (output / f"round-{number}.txt").write_text(str(number))
    (checkpoint / f"{number}.done").touch()
    print(f"round={number}", flush=True)
    while number == int(os.environ.get("PAUSE_AT", 0)) and not os.path.exists(os.environ["GATE"]):
        print("waiting", flush=True)
        time.sleep(0.2)
"""


class Counter:
    def __init__(self, cli):
        self._cli = cli
        self.trace, self.gate = cli.folder.parent / "trace", cli.folder.parent / "gate"
        (cli.folder / "count.py").write_text(COUNTER)

    def job(self, pause_at=0, **fields):
        env = {"TRACE": str(self.trace), "GATE": str(self.gate), "PAUSE_AT": str(pause_at)}
        return self._cli.job(**{"run": "python count.py", "files": ["count.py"], "env": env, **fields})

    def open_gate(self):
        self.gate.touch()

    @property
    def starts(self):
        """How many rounds were done at each start of the engine."""
        return [int(line) for line in self.trace.read_text().split()] if self.trace.exists() else []


def paths(job):
    return [artifact["path"] for artifact in job["artifacts"]]


ALL_ROUNDS = ["round-1.txt", "round-2.txt", "round-3.txt"]
TINY = "acme/tiny"
