"""Whole jobs on a real sshd, whose `vllm` serves the real small model with llama-server."""

import contextlib
import re
import shlex
import termios
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from support.cli import until
from support.models import SMALL_MODEL, shared_cache
from support.terminal import Terminal

import podlease
from podlease.pod.model.llama import llama_command
from podlease.providers.local.model import prepare_model

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# It asks the model, serves its folder on a port until a file named `go` appears there, and asks again.
PROGRAM = f"""
import http.server, json, os, pathlib, threading, time, urllib.request

def ask(name):
    body = json.dumps({{"model": {SMALL_MODEL!r}, "messages": {QUESTION!r}, "max_tokens": 12, "temperature": 0}})
    headers = {{"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body.encode(), headers)
    answer = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
    pathlib.Path(os.environ["PODLEASE_OUTPUT_DIR"], name).write_text(answer)

ask("before")
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(f"port {{server.server_port}} is open", flush=True)
while not os.path.exists("go"):
    time.sleep(0.1)
ask("after")
"""


@pytest.fixture
def box(ssh, cli):
    real, host = prepare_model(SMALL_MODEL, None, cache=shared_cache(), token=None, say=print), ssh.add_host()
    command, _ = llama_command(
        real.llama_server, real.gguf, name=SMALL_MODEL, port=0, vllm_args=["--max-model-len=256"]
    )
    host.install("vllm", f'while [ "$1" != --port ]; do shift; done\nexec {shlex.join(command)} --port "$2"')
    cli.env |= ssh.env | {"PODLEASE_PROVIDER": "ssh"}
    return host


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def command_of(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def test_a_job_outlives_a_cut_connection_and_its_controller_and_leaves_nothing(cli, box):
    (cli.folder / "ask.py").write_text(PROGRAM)
    run = cli.start("run", cli.job(model=SMALL_MODEL, files=["ask.py"], run="python ask.py"))
    run.says(" is open")
    port = re.search(r"port (\d+) is open", run.err)[1]

    assert box.cut() > 0
    forward = cli.start("forward", 1, f"{port}:0")
    forward.says("Ctrl-C closes it")
    address = re.search(r"http://\S+", forward.err)[0]
    assert httpx.get(f"{address}/ask.py", timeout=120, trust_env=False).text == PROGRAM
    run.says("GET /ask.py")  # The job's log comes through a new tunnel.

    connections = psutil.Process(run.process.pid).children()
    folders = re.findall(r"/tmp/podlease-ssh-\w+", " ".join(map(command_of, connections)))
    run.kill()
    forward.kill()
    assert connections and until(lambda: all(map(has_ended, connections)), what="each ssh to end by itself")
    assert folders and not any(Path(folder).exists() for folder in folders)
    with contextlib.closing(Terminal(cli, "shell", "1")) as terminal:
        until(lambda: termios.tcgetattr(terminal.theirs) != terminal.modes or terminal.process.poll())
        terminal.type("echo in$((1 + 1)); read _; touch go\r")
        terminal.shows("in2")
        terminal.type("\r")
        until(lambda: list(box.home.glob("**/go")))
    job = cli("attach", 1, "--out", "out", "--json").json

    assert all("Paris" in (cli.folder / "out" / name).read_text() for name in ("before", "after"))
    (pod,) = job["pods"]
    assert (job["status"], job["cost_usd"], pod["provider"], pod["state"]) == ("completed", 0, "ssh", "gone")
    assert box.is_clean()


def test_an_endpoint_answers_again_after_its_tunnel_has_dropped(cli, box, monkeypatch):
    for name, value in cli.env.items():
        monkeypatch.setenv(name, value)
    with (
        podlease.endpoint(SMALL_MODEL) as served,
        openai.OpenAI(base_url=served.url, api_key=served.key, max_retries=5) as client,
    ):
        for _ in range(2):
            options = {"max_tokens": 12, "temperature": 0, "stream": True}
            chunks = client.chat.completions.create(model=SMALL_MODEL, messages=QUESTION, **options)
            assert "Paris" in "".join(each.choices[0].delta.content or "" for each in chunks if each.choices)
            assert box.cut() > 0
    assert box.is_clean()
