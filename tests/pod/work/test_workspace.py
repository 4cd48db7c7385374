from types import SimpleNamespace

import pytest

from podlease.pod.work.workspace import Workspace
from podlease.shared.probe import OWN_CARDS


@pytest.mark.parametrize(
    ("own", "asked", "given"),
    [
        ("2,5", None, "2,5"),
        ("2,5", "0", "2"),
        ("2,5", "1, 0", "5,2"),
        ("2,5", "2,GPU-1234,-1", ""),
        ("2,5", "", ""),
        ("", "0", ""),
        (None, "3", "3"),
    ],
)
def test_a_job_counts_its_pods_cards_from_0_and_gets_no_other(tmp_path, monkeypatch, own, asked, given):
    monkeypatch.setenv("PYTHONPATH", "")
    monkeypatch.setenv("PODLEASE_POD_IMAGE_PATH", "")
    if own is not None:
        monkeypatch.setenv(OWN_CARDS, own)
    order = SimpleNamespace(env={} if asked is None else {"CUDA_VISIBLE_DEVICES": asked}, secrets={})
    assert Workspace(tmp_path).job_env(order)["CUDA_VISIBLE_DEVICES"] == given
