"""The real `podlease serve`, with its own Temporal and worker, and the command line against it."""

import signal
import socket
import stat

import pytest
from support.cli import until
from support.server import Server

import podlease
from podlease.server.auth import kept_token, make_token
from podlease.server.http.listening import listen
from podlease.testing import serve

SECRET = "value-of-the-jobs-secret"
WAITS = "echo waiting; sleep 280"


@pytest.fixture(scope="module")
def rentals(tmp_path_factory):
    with serve(folder=tmp_path_factory.mktemp("pods"), limits={}) as emulator:
        yield emulator


@pytest.fixture(scope="module")
def server(tmp_path_factory, rentals, hub):
    env = {**rentals.env, "PODLEASE_PROVIDER": "runpod", "HF_ENDPOINT": hub.url, "HF_TOKEN": hub.token}
    with Server(tmp_path_factory.mktemp("server"), env, token=None) as served:
        served.first_log = served.log
        yield served


@pytest.fixture
def client(server, cli, monkeypatch):
    cli.env |= server.client_env
    monkeypatch.chdir(cli.folder)
    monkeypatch.setenv("PODLEASE_HOME", str(cli.home))
    return podlease.Client(server.url, server.token)


def newest(server, started):
    started.says("waiting")
    return server.http.get("/api/jobs").json()["jobs"][0]["id"]


def test_a_job_outlives_a_killed_and_a_stopped_server_on_its_one_pod(server, rentals, cli, client):
    (cli.folder / "input.txt").write_text("sent along\n")
    out = "$PODLEASE_OUTPUT_DIR"
    waits = f"echo waiting; until [ -e '{cli.folder}/go' ]; do sleep 0.2; done"
    run = f"echo run >> {out}/runs; echo $KEY; {waits}; cp input.txt {out}; env > {out}/env"
    rented = len(rentals.history)
    running = cli.start(
        *("run", cli.job(run=run, files=["input.txt"], secrets=["KEY"]), "--out", "out", "--json"),
        env={"KEY": SECRET},
    )
    job_id = newest(server, running)
    logs = [server.log]
    server.kill()
    assert server.start().http.get("/healthz").status_code == 200
    logs.append(server.stop().err)
    assert len(rentals.pods) == 1
    server.start().started.signal(signal.SIGHUP)
    assert client.exec(job_id, ["cat", "input.txt"]) == "sent along\n"
    (cli.folder / "go").touch()

    job = running.result().json
    assert (job["status"], len(job["pods"]), job["pods"][0]["state"]) == ("completed", 1, "gone")
    assert (len(rentals.history) - rented, rentals.pods) == (1, [])
    results = {path.name: path.read_text() for path in (cli.folder / "out").iterdir()}
    assert (results["runs"], results["input.txt"]) == ("run\n", "sent along\n")
    assert f"KEY={SECRET}" in results["env"]
    assert not any(key in results["env"] for key in ("hf_standin", rentals.api_key, server.token))
    events = server.http.get(f"/api/jobs/{job_id}/events").text
    assert not any(SECRET in text for text in (*logs, server.log, running.err, events))
    assert server.token in server.first_log
    assert server.token not in server.log
    assert stat.S_IMODE((server.home / "token").stat().st_mode) == 0o600


def test_ctrl_c_cancels_the_job_on_the_server_and_it_can_be_resumed(server, rentals, cli, client):
    kept = "$PODLEASE_CHECKPOINT_DIR/step"
    name = cli.job(
        run=f"if [ -e {kept} ]; then cp {kept} $PODLEASE_OUTPUT_DIR; else echo 1 > {kept}; {WAITS}; fi"
    )
    running = cli.start("run", name, "--json")
    job_id = newest(server, running)
    with pytest.raises(podlease.CommandError) as failed:
        client.exec(job_id, "echo no; exit 7")
    assert (failed.value.exit_code, failed.value.output) == (7, "no\n")
    running.signal(signal.SIGINT)
    assert (running.result(130).json["status"], rentals.pods) == ("cancelled", [])

    resumed = cli("run", name, "--resume", job_id, "--detach", "--json").json
    assert resumed["resumed_from"] == job_id
    assert client.attach(resumed["id"], out="out").status == "completed"
    assert (cli.folder / "out" / "step").read_text() == "1\n"


def test_a_log_is_followed_until_somebody_else_cancels(server, cli, client):
    job = client.submit({"run": WAITS})
    following = cli.start("logs", job.id, "-f")
    until(lambda: "waiting" in client.logs(job.id))
    assert client.cancel(job.id).status == "cancelled"
    assert "waiting\n" in following.result().out


def test_a_busy_port_is_told_before_anything_starts(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in cli("serve", "--port", taken.getsockname()[1], code=2).err
    assert not cli.home.exists()


def test_a_provider_without_its_key_is_told_at_the_start(cli):
    assert "RUNPOD_API_KEY" in cli("serve", "--port", 0, code=2, env={"PODLEASE_PROVIDER": "runpod"}).err


@pytest.mark.parametrize("host", ["", "a..b"])
def test_a_host_that_is_no_address_is_refused(host):
    with pytest.raises(podlease.InputError, match=r"127\.0\.0\.1 for this machine alone"):
        listen(host, 0)


def test_a_made_token_is_kept_and_an_emptied_file_opens_nothing(tmp_path):
    assert kept_token(tmp_path) is None
    assert make_token(tmp_path) == make_token(tmp_path) == kept_token(tmp_path)
    (tmp_path / "token").write_text("\n")
    with pytest.raises(podlease.InputError, match="holds no token"):
        kept_token(tmp_path)
