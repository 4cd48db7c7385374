"""All of a job's artifacts as one zip."""

import hashlib
import io
import tracemalloc
import zipfile
from datetime import UTC, datetime
from types import SimpleNamespace

import httpx
import pytest
from support.stored_jobs import MIDNIGHT, add_job

from podlease.jobs.views import Artifact
from podlease.server.http import zipping
from podlease.storage.job_files import blob_key

MIB = 2**20


def unpacked(answer):
    assert (answer.status_code, answer.headers["Content-Type"]) == (200, "application/zip")
    with zipfile.ZipFile(io.BytesIO(answer.content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_zip_has_every_file_in_its_folder_under_a_name_that_stays_inside(api):
    files = {f"run-{n % 3}/{n}/metrics.json": b"%d" % n for n in range(120)}
    files |= {"empty": b"", "résumé 12:30 数据.txt": b"text", "large": b"0123456789" * 300_000}
    hostile = ["../up", "/root", "a/..\\..\\up", "C:/drive", "line\nbreak", "a/../../up"]
    api.complete(job := add_job(api.db), files | {name: name.encode() for name in hostile})

    answer = api.http.get(f"/api/jobs/{job}/artifacts.zip")

    found = unpacked(answer)
    assert {name: found.pop(name) for name in files} == files
    assert sorted(found.values()) == sorted(name.encode() for name in hostile)
    for name in found:
        assert name.isprintable() and not set(name) & set("\\:") and not {"", ".."} & set(name.split("/"))
    assert answer.headers["Content-Disposition"].startswith(f'attachment; filename="job-{job}.zip"')
    assert api.http.get(f"/jobs/{job}/artifacts.zip").content == answer.content


def test_a_zip_that_can_not_be_whole_is_refused_or_broken_off(api):
    running, removed = add_job(api.db), add_job(api.db, status="completed", removed_at=MIDNIGHT)
    statuses = [api.http.get(f"/api/jobs/{job}/artifacts.zip").status_code for job in (running, removed, 99)]
    assert statuses == [409, 404, 404]
    api.complete(running, {})
    assert unpacked(api.http.get(f"/api/jobs/{running}/artifacts.zip")) == {}

    api.complete(job := add_job(api.db), {"first": b"one", "second": b"two"})
    prefix, path = api.db.jobs.get(job).snapshot_prefix, f"/api/jobs/{job}/artifacts.zip"
    first, second = (
        api.state.context.settings.home / blob_key(prefix, hashlib.sha256(content).hexdigest())
        for content in (b"one", b"two")
    )
    for spoil in (lambda: second.write_bytes(b"owt"), second.unlink):
        spoil()
        with pytest.raises(httpx.RemoteProtocolError):
            api.http.get(path)
    first.unlink()
    assert "stored copy of first is not there" in api.http.get(path).json()["detail"]


async def test_a_file_over_4_gb_passes_through_in_little_memory(tmp_path, monkeypatch):
    zeros, count = bytes(4 * MIB), 1025
    files = [
        Artifact(path="weights", size=count * len(zeros), sha256=""),
        Artifact(path="after", size=3, sha256=""),
    ]
    # The digests would take most of this test's time, and the test above covers them.
    unhashed = SimpleNamespace(update=len, hexdigest=str)
    monkeypatch.setattr(zipping, "hashlib", SimpleNamespace(sha256=lambda: unhashed))

    async def read(file):
        for piece in [zeros] * count if file.path == "weights" else [b"end"]:
            yield piece

    tracemalloc.start()
    with (tmp_path / "sparse.zip").open("w+b") as sparse:
        try:
            async for piece in zipping.zip_stream(files, read, datetime.now(UTC)):
                sparse.seek(len(piece), 1) if piece is zeros else sparse.write(piece)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        with zipfile.ZipFile(sparse) as archive:
            assert archive.getinfo("weights").file_size == files[0].size > 2**32
            assert archive.read("after") == b"end"
    assert peak < 20 * MIB
