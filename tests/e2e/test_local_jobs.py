import hashlib
import os
import pty
import subprocess
import sys

import pytest
from support.cli import until
from support.engines import ALL_ROUNDS, paths

SECRET = "s3cret-value-123"


def test_a_job_gets_its_files_setup_env_and_secrets_and_its_outputs_come_back(cli):
    (cli.folder / "dätä").mkdir()
    (cli.folder / "dätä" / "in put.txt").write_text("from home")
    big = os.urandom(9 * 2**20)  # more than one piece
    (cli.folder / "big.bin").write_bytes(big)
    cli.job(
        files=["dätä", "big.bin"],
        env={"MOOD": "no"},
        secrets=["MY_KEY"],
        setup="echo set up with $MY_KEY; pip --version; echo ready > made",
        run="o=$PODLEASE_OUTPUT_DIR; mkdir $o/sub; cp dätä/* made big.bin $o/sub; "
        ': > $o/empty; env > $o/env; echo "$MY_KEY"',
    )
    ran = cli(
        "run", "job.yaml", "--json", "--out", "out", env={"MY_KEY": SECRET, "RUNPOD_API_KEY": "rpa_own_key"}
    )

    job, out = ran.json, cli.folder / "out"
    assert (job["id"], job["status"], job["reason"], job["exit_code"]) == (1, "completed", None, 0)
    assert [(pod["state"], pod["end_reason"]) for pod in job["pods"]] == [("gone", "completed")]
    assert paths(job) == ["empty", "env", "sub/big.bin", "sub/in put.txt", "sub/made"]
    for artifact in job["artifacts"]:
        assert hashlib.sha256((out / artifact["path"]).read_bytes()).hexdigest() == artifact["sha256"]
    assert (out / "sub" / "big.bin").read_bytes() == big
    env = (out / "env").read_text()
    assert "MOOD=no\n" in env and f"MY_KEY={SECRET}\n" in env
    assert "rpa_own_key" not in env and "OPENAI_BASE_URL" not in env
    logs = cli("logs", 1).out
    assert "[setup] set up with ***\n[setup] pip " in logs and logs.endswith("\n***\n")
    assert SECRET not in ran.err
    assert all(SECRET.encode() not in path.read_bytes() for path in cli.home.glob("*.db*"))
    assert cli.local_processes() == [] and list((cli.home / "pods").iterdir()) == []


def test_an_engine_that_fails_fails_the_job_once_and_its_outputs_still_come_back(cli, tmp_path):
    cli.job(run=f"echo x >> {tmp_path}/starts; echo half > $PODLEASE_OUTPUT_DIR/a; echo it broke >&2; exit 7")
    ran = cli("run", "job.yaml", "--json", code=1)
    assert (ran.json["reason"], ran.json["exit_code"], paths(ran.json)) == ("engine_failed", 7, ["a"])
    assert "exited with code 7.\n  it broke" in ran.err
    assert (tmp_path / "starts").read_text() == "x\n"
    assert "failed (engine_failed)" in cli("jobs").out


@pytest.mark.parametrize(
    ("fields", "reason", "said"),
    [
        ({"run": ["no-such-program"]}, "engine_failed", "could not be started"),
        ({"run": "true", "setup": "echo no wheel; exit 3"}, "setup_failed", "no wheel"),
        (
            {"run": "echo a > $PODLEASE_OUTPUT_DIR/a; sleep 600", "timeout": 1},
            "timeout",
            "timeout was running out",
        ),
    ],
)
def test_a_job_that_cannot_finish_says_why(cli, fields, reason, said):
    job = cli("run", cli.job(**fields), "--json", code=1).json
    assert job["reason"] == reason and said in job["message"]
    assert paths(job) == (["a"] if reason == "timeout" else [])


def test_bad_input_exits_2_before_any_pod_exists(cli):
    assert "nothing.yaml" in cli("run", "nothing.yaml", code=2).err
    (cli.folder / "job.yaml").write_text("run: echo\ntimeuot: 5m\n")
    assert "job.yaml:2" in (err := cli("run", "job.yaml", code=2).err) and "timeout" in err
    assert (
        "NOT_SET_ANYWHERE is not set"
        in cli("run", cli.job(run="true", secrets=["NOT_SET_ANYWHERE"]), code=2).err
    )
    assert "is not a folder" in cli("run", cli.job(run="true"), "--out", "job.yaml/x", code=2).err
    assert "`hold`" in cli("run", "job.yaml", "--detach", code=2).err
    cli("tiers", "delete", "small")
    assert "podlease tiers set small" in cli("run", "job.yaml", code=2).err
    assert "no job 1" in cli("status", 1, code=2).err
    assert not (cli.home / "pods").exists()


def test_tiers_can_be_changed_and_a_new_model_drops_the_old_ones_arguments(cli):
    rows = cli("tiers", "set", "medium", "model_id=org/other", "max_rounds=7", "--json").json
    assert [(row["tier"], row["max_rounds"], row["timeout"]) for row in rows] == [
        ("small", 15, 2700),
        ("medium", 7, 18000),
        ("large", 200, 43200),
    ]
    assert rows[1]["vllm_args"] is None and "hermes" in rows[0]["vllm_args"]
    assert "max_rounds" in cli("tiers", "set", "small", "max_rounds=many", code=2).err


def test_two_runs_at_once_share_a_new_database(cli, counter):
    both = [cli.start("run", counter.job(pause_at=1), "--json") for _ in range(2)]
    until(lambda: len(counter.starts) == 2)
    counter.open_gate()
    jobs = [each.result().json for each in both]
    assert sorted(job["id"] for job in jobs) == [1, 2]
    assert [paths(job) for job in jobs] == [ALL_ROUNDS, ALL_ROUNDS]


def test_a_running_job_can_be_followed_entered_and_cancelled_and_then_resumed(cli, counter):
    run = cli.start("run", counter.job(pause_at=2), "--json")
    run.says("round=2")
    following = cli.start("logs", 1, "-f")
    assert cli("exec", 1, "--", "ls", "count.py").out == "count.py\n"
    assert cli("exec", 1, "--json", "--", "echo $PAUSE_AT; exit 4", code=4).json == {
        "exit_code": 4,
        "output": "2\n",
    }
    assert "has not ended" in cli("run", "job.yaml", "--resume", 1, code=2).err

    assert cli("cancel", 1, "--json").json["status"] == "cancelled"
    assert paths(run.result(130).json) == ALL_ROUNDS[:2]
    assert following.result().out.startswith("round=1\nround=2\n")
    assert cli.local_processes() == []

    counter.open_gate()
    resumed = cli("run", "job.yaml", "--resume", 1, "--json").json
    assert (resumed["resumed_from"], paths(resumed), counter.starts) == (1, ALL_ROUNDS, [0, 2])
    (cli.folder / "count.py").write_text("print('another program')")
    assert "count.py differs" in cli("run", "job.yaml", "--resume", 1, code=2).err


def test_a_resumed_job_finds_the_link_in_its_checkpoint_as_a_link(cli):
    first = "mkdir step1; echo 1 > step1/model; ln -s step1 latest; exit 1"
    job = cli.job(
        run=f"cd $PODLEASE_CHECKPOINT_DIR; test -L latest && test -s latest/model || {{ {first}; }}"
    )
    cli("run", job, code=1)
    cli("run", job, "--resume", 1)


def test_a_file_in_the_way_is_replaced_only_with_yes(cli):
    (cli.folder / "a").write_text("mine")
    cli.job(run="cd $PODLEASE_OUTPUT_DIR; echo new > a; echo new > b")
    assert "podlease fetch 1" in cli("run", "job.yaml", "--out", ".", code=2).err
    assert [(cli.folder / name).read_text() for name in "ab"] == ["mine", "new\n"]
    cli("fetch", 1, "--out", ".", "--yes")
    assert (cli.folder / "a").read_text() == "new\n"

    for blob in cli.home.glob("jobs/*/*/blobs/*"):
        blob.write_text("rot\n")
    assert "does not match its SHA-256" in cli("fetch", 1, "--out", "again", code=1).err
    assert list((cli.folder / "again").iterdir()) == []


def test_on_a_terminal_run_asks_before_renting_and_shows_a_live_line(cli, runpod):
    cli.job(run="echo progress=1/2; sleep 1")

    def on_terminal(answer):
        ours, theirs = pty.openpty()
        env = {**os.environ, **cli.env, "TERM": "xterm", "COLUMNS": "120"}
        command = [sys.executable, "-m", "podlease", "run", "job.yaml"]
        with subprocess.Popen(
            command, cwd=cli.folder, env=env, stdin=theirs, stdout=theirs, stderr=theirs
        ) as process:
            os.close(theirs)
            os.write(ours, answer)
            with os.fdopen(ours, "rb", buffering=0) as screen:
                shown = b""
                with pytest.raises(OSError, match="Input/output"):
                    while True:
                        shown += screen.read(65536)
        return process.returncode, shown.decode()

    code, shown = on_terminal(b"n\n")
    assert (code, runpod.history) == (130, [])
    assert "NVIDIA L40S" in shown and "The most the job can cost is $" in shown and "Rent it?" in shown
    code, shown = on_terminal(b"y\n")
    assert code == 0 and "job 1: running" in shown and "1/2" in shown and "━" in shown
