"""The real command line with a damaged database, a closed terminal, and output that nobody reads."""

import os
import signal
import subprocess
import sys

from podlease.cli.output.streams import Outlet
from podlease.providers.registry import providers_with_keys
from podlease.providers.vast.key import REAL_API
from podlease.settings import load_settings
from podlease.testing import serve


def test_a_write_that_nobody_reads_returns_and_keeps_the_newest_text():
    reader, writer = os.pipe()
    outlet = Outlet(writer, pieces_kept=2)
    outlet.write(bytes(4096))
    while outlet.drain(0.2):
        outlet.write(bytes(4096))
    for word in (b"dropped", b"kept ", b"too"):
        outlet.write(word)
    read = b""
    while not read.endswith(b"too"):
        read += os.read(reader, 2**20)
    assert read.lstrip(b"\0") == b"kept too"
    os.close(reader)
    os.close(writer)


def test_reap_finds_pods_by_name_when_the_database_is_damaged(cli, tmp_path):
    cli.home.mkdir()
    (cli.home / "podlease.db").write_bytes(b"not a database" * 1000)
    with serve(folder=tmp_path / "pods") as runpod:
        cli.env |= runpod.env  # No setting names the provider.
        ours, other = runpod.add_foreign_pod("fishcloud-sim-j7"), runpod.add_foreign_pod("a notebook")
        assert "may still be billing" in cli("cancel", 7, code=3).err
        assert "--any-owner" in cli("reap", code=3).out and ours.deleted_at is None
        assert f"Deleted pod {ours.id}" in cli("reap", "--any-owner", "--yes").err
        assert (ours.deleted_by is None, other.deleted_by is None) == (False, True)

        (cli.home / "podlease.db").unlink()
        ours = runpod.add_foreign_pod("fishcloud-sim-j8")
        assert f"Deleted pod {ours.id}" in cli("reap", "--any-owner", "--yes").err


def test_reap_without_a_database_deletes_what_it_can_when_one_provider_cannot_be_asked(cli, tmp_path):
    cli.home.mkdir()
    (cli.home / "podlease.db").write_bytes(b"not a database" * 1000)
    with serve(folder=tmp_path / "pods") as runpod:
        cli.env |= {**runpod.env, "PODLEASE_PROVIDER": "vast,runpod"}  # Vast.ai has no key
        ours = runpod.add_foreign_pod("fishcloud-sim-j7")
        said = cli("reap", "--any-owner", "--yes", code=3).err
        assert "The pods on vast were not checked" in said and f"Deleted pod {ours.id}" in said
        cli.env["PODLEASE_PROVIDER"], ours = "local", runpod.add_foreign_pod("fishcloud-sim-j8")
        assert (
            "add `--provider runpod`" in cli("reap", "--any-owner", "--yes").err and ours.deleted_at is None
        )
        assert "on vast were not checked" in cli("reap", "--any-owner", "--provider", "vast", code=2).err


def test_a_key_that_only_vasts_own_client_has_saved_adds_no_account_to_reap(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".vast_api_key").write_text("saved")
    settings = load_settings().model_copy(update={"vast_url": REAL_API})  # No request is made.
    assert providers_with_keys(settings) == []
    assert providers_with_keys(settings.model_copy(update={"vast_api_key": "own"})) == ["vast"]


def test_a_job_outlives_its_terminal_and_exit_code_3_outlives_closed_output(cli, tmp_path):
    with serve(folder=tmp_path / "pods") as runpod:
        job = cli.job(
            run=f"echo begun; until [ -e {tmp_path}/go ]; do sleep .1; done; echo 1 >$PODLEASE_OUTPUT_DIR/a"
        )
        runpod.faults.fail("delete", 500)
        impatient = (
            "import podlease.leasing.release as r, podlease.cli as c; r.PATIENCE_SECONDS = 0; c.main()"
        )
        with subprocess.Popen(
            [sys.executable, "-c", impatient, "run", job, "--out", "out", "--provider", "runpod"],
            cwd=cli.folder,
            env={**os.environ, **cli.env, **runpod.env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as run:
            said = "".join(iter(lambda: run.stdout.readline() or "begun\n", "begun\n"))
            run.stdout.close()
            run.send_signal(signal.SIGHUP)
            (tmp_path / "go").touch()
        assert said.index("only for `hold` (30m") < said.index("rented pod")
        assert run.returncode == 3 and (cli.folder / "out" / "a").read_text() == "1\n"
