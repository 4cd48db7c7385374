"""Billed seconds that are neither the pod's boot delay nor the command's own time, on the emulator.

Each run draws a boot delay and a command's duration, so that neither falls in step with a polling loop, and
gives the same pair to all four contenders. The job has no model, and the agent's dependencies are present.
"""

import contextlib
import json
import random
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import httpx
from harness import command_line, in_turns, options, spread, table
from support.cli import Cli
from support.server import Server

from podlease.testing import Emulator, serve

# It notes its own start and end off the pod, and leaves one small output.
COMMAND = """
import os, sys, time
began = time.time()
time.sleep(float(sys.argv[1]))
open(os.path.join(os.environ.get("PODLEASE_OUTPUT_DIR", "."), "answer.txt"), "w").write("42")
open(sys.argv[2], "w").write(f"{began} {time.time()}")
"""
# The least that a pod can be: POST starts a command, and GET answers 201 once that has ended.
BARE_POD = """
import json, os, subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer
started = []
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        started.append(subprocess.Popen(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        self.do_GET()
    def do_GET(self):
        self.send_response(201 if started and started[0].poll() == 0 else 204)
        self.end_headers()
HTTPServer(("127.0.0.1", int(os.environ["PODLEASE_POD_PORT"])), Handler).serve_forever()
"""


def by_hand(runpod: Emulator, ready_interval: float, done_interval: float, command: list[str]) -> None:
    key = {"Authorization": f"Bearer {runpod.api_key}"}
    body = {"name": "bare", "image": "python:3.12", "gpu": {"id": "NVIDIA L40S"}, "ports": ["5000/http"]}
    with httpx.Client(base_url=runpod.api_url, headers=key, trust_env=False) as http:
        pod_id = http.post("/pods", json=body | {"entrypoint": ["python3", "-c", BARE_POD]}).json()["id"]
        pod = runpod.proxy_url.format(pod_id=pod_id, port=5000) + "/"
        while http.get(pod).status_code != 204:
            time.sleep(ready_interval)
        http.post(pod, json=command).raise_for_status()
        while http.get(pod).status_code != 201:
            time.sleep(done_interval)
        http.delete(f"/pods/{pod_id}").raise_for_status()


def by_podlease(cli: Cli, env: dict[str, str], command: list[str]) -> None:
    job = cli("run", cli.job(run=command, model="none"), "--json", env=env).json
    if [artifact["path"] for artifact in job["artifacts"]] != ["answer.txt"]:
        raise SystemExit(f"the job's output did not come home: {json.dumps(job)}")


def main() -> None:
    runs, draw = options(__doc__, runs=7).runs, random.Random(0)
    durations = [(draw.uniform(0.5, 5.5), draw.uniform(0.5, 10.5)) for _ in range(runs)]
    wasted, after_exit = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    with contextlib.ExitStack() as stack:
        cli, runpod = stack.enter_context(command_line()), stack.enter_context(serve(limits={}))
        renting = runpod.env | {"PODLEASE_PROVIDER": "runpod"}
        server = stack.enter_context(Server(cli.folder / "server", renting))
        contenders: dict[str, Callable[[list[str]], None]] = {
            "A bare create, run, delete": partial(by_hand, runpod, 0.01, 0.01),
            "A loop that polls every 5 s for the pod and 10 s for the end": partial(by_hand, runpod, 5, 10),
            "podlease, direct": partial(by_podlease, cli, renting),
            "podlease, on Temporal": partial(by_podlease, cli, server.client_env),
        }
        stamps = Path(cli.folder, "stamps")
        for run, name in in_turns(contenders, runs):
            runpod.faults.host.boot_delay, seconds = durations[run]
            stamps.unlink(missing_ok=True)
            contenders[name](["python3", "-S", "-c", COMMAND, str(seconds), str(stamps)])
            began, ended = map(float, stamps.read_text().split())
            pod = runpod.history[-1]
            assert pod.deleted_at is not None
            wasted[name].append(pod.deleted_at - pod.created_at - pod.host.boot_delay - (ended - began))
            after_exit[name].append(pod.deleted_at - ended)
    table(
        ("", "Billed beyond boot and the command", "From the command's end to the DELETE"),
        *((name, spread(wasted[name], "s"), spread(after_exit[name], "s")) for name in contenders),
    )


if __name__ == "__main__":
    main()
