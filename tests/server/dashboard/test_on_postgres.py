"""The queries that differ between databases, or that lean on JSON."""

from support.postgres import postgres_url  # noqa: F401
from support.server import idle_server
from support.stored_jobs import HOUR, MIDNIGHT, add_events, add_job, add_pod, log, phase

from podlease.settings import Settings
from podlease.world import World


def test_every_page_reads_from_postgres(postgres_url, tmp_path, clock):  # noqa: F811
    with idle_server(Settings(home=tmp_path, database_url=postgres_url), world=World(now=clock)) as front:
        db, job = front.db, add_job(front.db, "Éval [1]-^\\ 5%")
        lost = add_pod(db, job, MIDNIGHT, MIDNIGHT + 2 * HOUR, run_at=MIDNIGHT, end_reason="stuck")
        marks = phase(MIDNIGHT, "run"), (MIDNIGHT + HOUR, "progress", {"round": 1}), log(MIDNIGHT, "a\0b")
        add_events(db, job, lost, *marks)
        add_pod(db, job, clock.now - 3 * HOUR)

        assert "left idle for 10m00s" in front.http.get("/").text
        for text, count in (("éVAL [1]-^\\ 5%", 1), ("e", 0), (".", 0), ("\0", 0)):
            assert len(front.http.get("/api/jobs", params={"q": text}).json()["jobs"]) == count, text
        total = front.http.get("/api/costs").json()["total"]
        assert (total["work_usd"], total["startup_usd"], total["lost_usd"]) == (1, 3, 1)
        assert 'podlease_swaps_total{reason="stuck"} 1.0' in front.http.get("/metrics").text

        front.complete(job, {f"é{n}.txt": b"%d" % n for n in range(1, 61)})
        page = front.http.get("/jobs/1?artifacts=51").text
        assert ">ab<" in page and "60 files" in page and "é51.txt" in page and "é50.txt" not in page
        assert front.http.get("/jobs/1/artifacts/52").text == "52"
