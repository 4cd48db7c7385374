import pytest
from support.engines import ALL_ROUNDS

import podlease
import podlease.market
import podlease.providers
import podlease.testing


@pytest.fixture(autouse=True)
def _in_the_project(cli, monkeypatch):
    monkeypatch.chdir(cli.folder)
    for name, value in cli.env.items():
        monkeypatch.setenv(name, value)


def test_the_public_names_are_these():
    assert podlease.__all__ == [
        *("Client", "CommandError", "Event", "HostError", "InputError", "Job", "JobError", "JobSpec"),
        *(
            "NetworkError",
            "NotFoundError",
            "PodleaseError",
            "ReleaseUnconfirmedError",
            "SupersededError",
            "endpoint",
            "plan",
            "run",
        ),
    ]
    assert all(getattr(podlease, name).__name__ == name for name in podlease.__all__)
    assert podlease.providers.__all__ == [
        *(
            "Capabilities",
            "Channel",
            "CreateRefusedError",
            "CreateUnclearError",
            "GPUInstance",
            "GPUProvider",
        ),
        *(
            "GPUProviderConfig",
            "LocalProvider",
            "PodRequest",
            "ProviderSettings",
            "RunPodProvider",
            "SshProvider",
            "VastProvider",
            "get_provider",
        ),
    ]
    assert podlease.market.__all__ == ["ConstraintError", "evaluate"]
    assert podlease.testing.__all__ == [
        "Emulator",
        "Faults",
        "Host",
        "ProviderContract",
        "VastEmulator",
        "serve",
        "serve_vast",
    ]
    assert set(dir(podlease)) == {*podlease.__all__, "market", "providers"}


async def test_run_works_inside_a_running_loop_as_in_a_notebook(cli):
    events = []
    spec = podlease.JobSpec(run="echo hello | tee $PODLEASE_OUTPUT_DIR/a.txt")
    job = podlease.run(spec, out="out", on_event=events.append)
    assert (job.status, job.out_dir) == ("completed", str(cli.folder / "out"))
    assert (cli.folder / "out" / "a.txt").read_text() == "hello\n"
    assert [event.number for event in events] == list(range(1, job.last_event + 1))
    assert podlease.Client().logs(job.id) == "hello\n"


def test_a_failed_job_is_returned_and_bad_input_is_raised():
    assert podlease.run({"run": "exit 3"}).exit_code == 3
    with pytest.raises(podlease.InputError, match="rn"):
        podlease.run({"rn": "true"})


def test_a_job_with_a_hold_can_be_left_and_picked_up(cli, counter):
    client = podlease.Client()
    job = client.submit(counter.job(pause_at=1, hold="5m"))
    assert not job.ended and client.exec(job.id, ["echo", "$HOME"]) == "$HOME\n"
    assert f"Nothing is following job {job.id}" in cli("logs", job.id).err
    counter.open_gate()
    assert [artifact.path for artifact in client.attach(job.id).artifacts] == ALL_ROUNDS
    assert counter.starts == [0] and [each.id for each in client.jobs()] == [job.id]
