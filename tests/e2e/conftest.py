import pytest
from support.engines import TINY, Counter
from support.hub_files import FileHub, needed_files
from support.minio import running_minio

from podlease.testing import serve


@pytest.fixture
def counter(cli):
    return Counter(cli)


@pytest.fixture
def runpod(cli, tmp_path, hub):
    """The emulator, with the command line set to rent from it. Every test must leave it without a pod."""
    (tmp_path / "image").mkdir()
    with serve(folder=tmp_path / "pods", path=[tmp_path / "image"], limits={}) as emulator:
        cli.env.update(emulator.env, PODLEASE_PROVIDER="runpod")
        yield emulator
        assert emulator.pods == []
        for pod in emulator.history:
            assert emulator.api_key not in str(pod.request)


@pytest.fixture
def hub(cli, tmp_path, monkeypatch):
    """A Hub with one tiny made-up model, for the command line and for the pods, and an empty cache."""
    with FileHub() as server:
        server.models[TINY] = needed_files()
        monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        yield server


@pytest.fixture(scope="session")
def minio():
    with running_minio() as server:
        yield server
