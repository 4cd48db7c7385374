"""Today's controller finishes a job that a released controller started, on a pod with that release's code.

RELEASE/podlease.tar.xz is the whole `podlease` package of that release, and is never rewritten. These tests
use only the command line and `podlease.testing`, so that no change to the internals has to touch them.
"""

import hashlib
import tarfile
from pathlib import Path

import pytest
from support.cli import until

from podlease.testing import Host, serve

ARCHIVES = sorted(Path(__file__).parent.glob("*/podlease.tar.xz"))
SCRIPT = """
echo started >> {folder}/starts
cp given.txt $PODLEASE_OUTPUT_DIR/before.txt
echo the engine waits
until [ -e {folder}/gate ]; do sleep 0.05; done
cp {folder}/large.bin $PODLEASE_OUTPUT_DIR/after.bin
echo the engine is done
"""
GIVEN = "An input that the release stored: café.\n".encode()
LARGE = hashlib.shake_128(b"output").digest(300_000)


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.parent.name)
def release(request, tmp_path):
    """A folder that holds the released package, for PYTHONPATH."""
    folder = tmp_path / request.param.parent.name
    with tarfile.open(request.param) as archive:
        for member in archive:
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    # The release's code may equal today's. To tell them apart, its boot and its agent each get one more line,
    # which makes a file when it runs on a pod.
    for name, module in (("boot", "boot"), ("agent", "agent" if folder.name == "0.1.0" else "__main__")):
        path, witness = folder / f"podlease/pod/{module}.py", str(tmp_path / f"{name}-ran")
        line = f"if 'RUNPOD_POD_ID' in __import__('os').environ: open({witness!r}, 'a').close()\n"
        head, future, rest = path.read_text().rpartition("from __future__ import annotations\n")
        path.write_text(head + future + line + rest)
    return folder


@pytest.fixture
def runpod(cli, tmp_path):
    with serve(folder=tmp_path / "pods", limits={}) as emulator:
        cli.env.update(emulator.env, PODLEASE_PROVIDER="runpod")
        yield emulator


def start_with(release, cli):
    (cli.folder / "given.txt").write_bytes(GIVEN)
    (cli.folder / "large.bin").write_bytes(LARGE)
    job = cli.job(run=SCRIPT.format(folder=cli.folder), files=["given.txt"])
    return cli.start("run", job, env={"PYTHONPATH": str(release)})


def assert_finished_on_its_one_pod(attached, cli, runpod):
    job = attached.result().json
    assert (job["status"], job["exit_code"]) == ("completed", 0)
    outputs = {"before.txt": GIVEN, "after.bin": LARGE}
    assert {each["path"]: each["sha256"] for each in job["artifacts"]} == {
        name: hashlib.sha256(content).hexdigest() for name, content in outputs.items()
    }
    assert {name: (cli.folder / "out" / name).read_bytes() for name in outputs} == outputs
    assert (cli.folder / "starts").read_text() == "started\n"
    log = cli("logs", 1, "--source", "engine").out
    assert (log.count("the engine waits"), log.count("the engine is done")) == (1, 1)
    (pod,) = runpod.history
    assert [(each["id"], each["state"]) for each in job["pods"]] == [(pod.id, "gone")]
    assert (runpod.pods, pod.deleted_by) == ([], "account")


def test_a_running_job_is_finished_on_the_released_agent(release, cli, runpod, tmp_path):
    old = start_with(release, cli)
    old.says("the engine waits")
    old.kill()
    assert (tmp_path / "boot-ran").exists() and (tmp_path / "agent-ran").exists()

    # The engine goes on only once today's controller has followed it to where it waits.
    attached = cli.start("attach", 1, "--out", "out", "--json")
    attached.says("the engine waits")
    assert cli("exec", 1, "--", "echo reached").out == "reached\n"
    if release.name == "0.1.0":
        # That agent takes no input, so a command that is given some must not run and empty its file.
        with (cli.folder / "given.txt").open() as given:
            refused = cli.start("exec", 1, "--", f"cat > {tmp_path / 'emptied'}", stdin=given).result(2)
        assert "runs podlease 0.1.0" in refused.err and not (tmp_path / "emptied").exists()
    (cli.folder / "gate").touch()
    assert_finished_on_its_one_pod(attached, cli, runpod)


@pytest.mark.parametrize("create", ["answered", "unanswered"])
def test_a_job_whose_work_was_never_sent_is_finished_on_the_released_boot(
    release, cli, runpod, tmp_path, create
):
    # While the proxy is down, the old controller can send the pod nothing.
    runpod.faults.next_hosts.append(Host(proxy="down"))
    if create == "unanswered":
        runpod.faults.fail("create", "hang", times=1, takes_effect=True)
    old = start_with(release, cli)
    if create == "answered":
        old.says("rented pod")
    until((tmp_path / "boot-ran").exists, what="the released boot to run")
    old.kill()

    runpod.history[0].host.proxy = "up"
    (cli.folder / "gate").touch()
    assert_finished_on_its_one_pod(cli.start("attach", 1, "--out", "out", "--json"), cli, runpod)
    assert not (tmp_path / "agent-ran").exists()  # the released boot ran today's agent
