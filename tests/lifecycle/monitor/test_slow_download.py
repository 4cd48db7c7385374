"""When a host is left because the weights come down too slowly."""

from types import SimpleNamespace

import pytest
from support.emulator import in_virtual_time
from support.simulation.pods import Engine, Quirks
from support.simulation.rig import Rig

from podlease.leasing.lease import Lease
from podlease.lifecycle.monitor.slow_download import DownloadTerms, slow_download
from podlease.lifecycle.monitor.watchdogs import PodActivity
from podlease.parsing.units import megabits_a_second
from podlease.pod.model.download_progress import DownloadProgress

GB = 10**9


def downloading(mbps, total, seconds=60, *, already=0, pause=0):
    activity = PodActivity()
    activity.absorb(0, "phase", {"name": "weights", "state": "start"})
    for at in range(0, seconds + 1, 5):
        counts = {"weights_received": already + at * mbps * 125_000, "weights_total": total}
        activity.absorb(at + (pause if at > 10 else 0), "pulse", {"active": [], "calls": 0, **counts})
    return activity


@pytest.mark.parametrize(
    ("activity", "terms", "leaves"),
    [
        (downloading(50, 60 * GB), DownloadTerms(2.0, 120), True),
        (downloading(400, 60 * GB), DownloadTerms(2.0, 120), False),
        (downloading(50, 60 * GB, seconds=20), DownloadTerms(2.0, 120), False),
        (downloading(50, 60 * GB, already=55 * GB), DownloadTerms(2.0, 120), False),
        (downloading(200, 16 * GB), DownloadTerms(2.0, 1800), False),
        (downloading(50, 60 * GB), DownloadTerms(0.0, 120), False),
        (downloading(600, 60 * GB, pause=900), DownloadTerms(2.0, 120, 500), False),
        (downloading(400, 60 * GB), DownloadTerms(2.0, 120, 500), True),
        (downloading(400, 4 * GB), DownloadTerms(2.0, 120, 500), False),
    ],
    ids=["slow", "fair", "early", "far on", "dear start", "free", "paused", "under floor", "nearly done"],
)
def test_a_host_is_left_only_where_that_pays_or_it_is_under_the_floor(activity, terms, leaves):
    assert (slow_download(activity, terms) is not None) == leaves


@pytest.mark.parametrize(("traffic_usd", "leaves"), [(0.1, True), (1.6, False)])
def test_a_host_is_not_left_to_save_less_than_the_traffic_would_cost_again(traffic_usd, leaves):
    lease = Lease("id", "token", "vast", "", None, None, 0.5, {}, 0, 9999, traffic_usd=traffic_usd)
    terms = DownloadTerms.of(lease, SimpleNamespace(network_mbps=None))
    assert (slow_download(downloading(50, 60 * GB), terms) is not None) == leaves


@pytest.mark.parametrize(("mbps", "job"), [(100, {}), (450, {"network": "500Mbps"})])
@in_virtual_time
async def test_a_job_leaves_one_slow_host_and_stays_on_the_next(mbps, job):
    async with Rig(Engine(start_up={"weights": 60}), [Quirks(download_mbps=mbps)] * 2) as rig:
        job = await rig.run(**job)
        assert [pod.end_reason for pod in job.pods] == ["slow_pod", "completed"]
        assert any(f"at {mbps} Mbps" in text and "Carrying on" in text for text in rig.notices())


def test_the_pod_reports_its_bytes_and_the_total_but_not_at_every_chunk():
    events = []
    progress = DownloadProgress(SimpleNamespace(add=lambda _, **data: events.append(data)), lambda: None)
    progress.expect(900)
    progress.received(10)
    progress.received(20)
    assert events == [{"active": ["model"], "weights_received": 10, "weights_total": 900}]


@pytest.mark.parametrize(
    ("typed", "mbps"),
    [(500, 500), ("500Mbps", 500), ("500 mbit/s", 500), ("1Gbps", 1000), ("2.5 Gb/s", 2500), ("60MB/s", 480)],
)
def test_network_is_read_in_bits_or_bytes(typed, mbps):
    assert megabits_a_second(typed) == pytest.approx(mbps)


@pytest.mark.parametrize("typed", ["fast", "500MB", "5 kbps", True])
def test_what_is_no_speed_is_refused(typed):
    with pytest.raises(ValueError, match="500Mbps"):
        megabits_a_second(typed)
