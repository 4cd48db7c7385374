import errno
import os
import shutil
import sqlite3
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from podlease.pod.snapshots import scan
from podlease.pod.snapshots import snapshots as module
from podlease.pod.snapshots.links import link_again
from podlease.pod.snapshots.snapshots import Snapshots, TooManyFilesError
from podlease.pod.work.workspace import Workspace


class Pod:
    def __init__(self, folder):
        self.space = Workspace(folder)
        self.output, self.checkpoint = self.space.results / "output", self.space.results / "checkpoint"
        self.snapshots = Snapshots(self.space.results, folder)

    def take(self, **options):
        self.snapshots.take(lambda: None, **options)
        return self.held()

    def take_last(self, **options):
        """The files of the last snapshot, and whether each that is missing fails the job."""
        self.snapshots.take_last(lambda: None, set(), **options)
        return self.held(), {each.path: each.fails_job for each in self.snapshots.latest.missing}

    def held(self):
        return {
            file.path: (self.snapshots.blobs / file.sha256).read_bytes()
            for file in self.snapshots.latest.files
        }


@pytest.fixture
def pod(tmp_path):
    return Pod(tmp_path / "pod")


def test_a_snapshot_has_both_folders_and_mirrors_deletions(pod):
    (pod.output / "a").write_text("1")
    (pod.checkpoint / "b").write_text("2")
    (pod.checkpoint / "c.tmp").write_text("half")
    assert pod.take() == {"checkpoint/b": b"2", "output/a": b"1"}
    (pod.output / "a").unlink()
    assert pod.take() == {"checkpoint/b": b"2"}
    assert len(list(pod.snapshots.blobs.iterdir())) == 1


def test_only_changed_files_are_copied(pod):
    (pod.output / "a").write_text("1")
    os.utime(pod.output / "a", (1, 1))
    reads = []
    assert pod.snapshots.take(lambda: reads.append(1)) and not pod.snapshots.take(lambda: reads.append(2))
    assert reads == [1]


def test_a_file_being_rewritten_keeps_its_last_whole_version(pod):
    (pod.checkpoint / "state.json").write_text('{"round": 1}')
    pod.take()
    with (pod.checkpoint / "state.json").open("w") as old, (pod.output / "new.bin").open("w") as new:
        for file in (old, new):
            file.write('{"rou')
            file.flush()
        assert pod.take(at_progress=True) == {"checkpoint/state.json": b'{"round": 1}'}


def save(path, text, *, after=0):
    """Write a file whose time lies clear of the snapshots before it and, by default, of those after it."""
    path.write_text(text)
    os.utime(path, (time.time() + after - 10,) * 2)


@pytest.mark.parametrize("is_last", [False, True])
def test_a_save_over_the_earlier_checkpoint_is_not_mixed_with_it(pod, is_last):
    for name in ("model", "optimizer", "old"):
        save(pod.checkpoint / name, "1")
    first = pod.take()
    (pod.checkpoint / "old").unlink()
    for path in (pod.checkpoint / "model", pod.checkpoint / "new", pod.output / "loss"):
        save(path, "22")
    with (pod.checkpoint / "optimizer").open("w") as optimizer:
        assert pod.take() == pod.take() == {**first, "output/loss": b"22"}
        if is_last:
            pod.snapshots.take_last(lambda: None, {optimizer.name})
            assert pod.held() == {**first, "output/loss": b"22"}
            assert pod.snapshots.checkpoint_lost_to.path == "checkpoint/optimizer"
            return
        optimizer.write("22")
    assert set(pod.take().values()) == {b"22"} and len(pod.held()) == 4


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_file_that_a_logger_keeps_open_holds_no_checkpoint_back(pod, is_resumed):
    if is_resumed:
        save(pod.checkpoint / "run.wandb", "earlier")
        pod.take()
    with (pod.checkpoint / "run.wandb").open("w") as logger:
        pod.take()
        save(pod.checkpoint / "model", "1", after=20)
        if is_resumed:
            assert pod.take()["checkpoint/model"] == b"1"
        pod.snapshots.take_last(lambda: None, {logger.name})
    assert pod.held()["checkpoint/model"] == b"1" and pod.snapshots.checkpoint_lost_to is None


def test_parts_that_are_written_once_are_kept_while_the_next_is_open(pod):
    for number in range(3):
        with (pod.checkpoint / f"part-{number}").open("w"):
            assert len(pod.take()) == number


def test_a_link_within_the_checkpoint_is_a_link_again_when_it_is_restored(pod, tmp_path):
    (pod.checkpoint / "steps" / "2").mkdir(parents=True)
    (pod.checkpoint / "steps" / "2" / "model").write_text("2")
    (tmp_path / "base").write_text("outside")
    links = {"latest": "steps/2", "steps/2/best": pod.checkpoint / "latest/model", "base": tmp_path / "base"}
    for name, target in links.items():
        (pod.checkpoint / name).symlink_to(target)
    held = pod.take()
    assert held["checkpoint/latest/best"] == b"2" and pod.take_last() == (held, {})
    pod.space.clear_results()
    pod.snapshots.restore(lambda: None)
    link_again(pod.space.results)
    assert sorted(path.name for path in pod.checkpoint.iterdir()) == ["base", "latest", "steps"]
    assert [str((pod.checkpoint / name).readlink()) for name in ("latest", "steps/2/best")] == [
        "steps/2",
        "model",
    ]
    assert not (pod.checkpoint / "base").is_symlink()


def test_an_open_file_of_lines_is_taken_up_to_its_last_whole_line(pod):
    with (pod.output / "rows.jsonl").open("w") as rows:
        rows.write('{"a": 1}\n{"a"')
        rows.flush()
        assert pod.take() == {"output/rows.jsonl": b'{"a": 1}\n'}


def test_an_open_database_is_taken_at_a_progress_line_only(pod):
    database = sqlite3.connect(pod.checkpoint / "state.db", isolation_level=None)
    database.execute("CREATE TABLE t (x)")
    assert (list(pod.take()), list(pod.take(at_progress=True))) == ([], ["checkpoint/state.db"])
    database.close()


def test_a_file_that_changes_during_every_copy_is_left_out(pod):
    path = pod.output / "restless"
    path.write_text("x")
    pod.snapshots.take(lambda: path.write_text(path.read_text() + "x"))
    assert pod.held() == {}


def test_the_last_snapshot_has_all_output_but_no_checkpoint_that_was_cut_short(pod):
    (pod.checkpoint / "state").write_text("whole")
    pod.take()
    (pod.checkpoint / "state").write_text("ha")
    (pod.output / "part.tmp").write_text("ha")
    pod.snapshots.take_last(lambda: None, {str(pod.checkpoint / "state"), str(pod.output / "part.tmp")})
    assert pod.held() == {"checkpoint/state": b"whole", "output/part.tmp": b"ha"}


def test_a_link_comes_back_as_a_copy_of_its_file_or_folder(pod, tmp_path):
    (tmp_path / "cache" / "snapshot").mkdir(parents=True)
    (tmp_path / "cache" / "blob").write_text("weights")
    (tmp_path / "cache" / "snapshot" / "shard").symlink_to("../blob")
    (pod.output / "model").symlink_to(tmp_path / "cache" / "snapshot")
    (pod.output / "shard").symlink_to(tmp_path / "cache" / "blob")
    (pod.output / os.fsdecode(b"caf\xe9")).write_text("latin")
    files = {"output/model/shard": b"weights", "output/shard": b"weights", "output/caf\\xe9": b"latin"}
    assert pod.take() == files and pod.take_last() == (files, {})


def test_what_has_no_content_or_no_end_is_listed_without_failing_the_job(pod):
    links = {
        "broken": "nowhere",
        "itself": "itself",
        "up": "..",
        "root": "/",
        "proc": "/proc",
        "zero": "/dev/zero",
    }
    for name, target in links.items():
        (pod.output / name).symlink_to(target)
    os.mkfifo(pod.output / "pipe")
    for name, other in ("ab", "ba"):
        (pod.output / name).mkdir()
        (pod.output / name / "to").symlink_to(f"../{other}")
    (pod.output / "a" / "file").write_text("1")
    missing = {f"output/{name}": False for name in (*links, "pipe", "a/to/to", "b/to/to")}
    assert pod.take_last() == ({"output/a/file": b"1", "output/b/to/file": b"1"}, missing)


def test_links_that_multiply_are_followed_only_so_far(pod, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "MAX_FILES", 50)
    for level in range(60):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(f"../{level + 1}")
    (pod.output / "tree").symlink_to(tmp_path / "0")
    (pod.output / "answer").write_text("42")
    files, missing = pod.take_last()
    assert files == {"output/answer": b"42"} and set(missing.values()) == {False}


def test_a_file_that_cannot_be_hashed_in_time_is_missing_and_takes_no_space(pod, monkeypatch):
    monkeypatch.setattr(module, "_TRIAL_SECONDS", 0)
    (pod.checkpoint / "step").write_text("1")
    pod.take()
    for path in (pod.output / "a-sparse", pod.checkpoint / "weights"):
        path.touch()
        os.truncate(path, 2**41)
    (pod.checkpoint / "step").write_text("22")
    (pod.output / "answer").write_text("42")
    files, missing = pod.take_last(seconds=60)
    assert files == {"output/answer": b"42", "checkpoint/step": b"1"}
    assert missing == {"output/a-sparse": True, "checkpoint/weights": False}
    assert sum(blob.stat().st_size for blob in pod.snapshots.blobs.iterdir()) == 3


@pytest.mark.parametrize("cut_short", [False, True])
def test_a_first_checkpoint_that_lacks_a_file_is_left_out_whole(pod, monkeypatch, cut_short):
    monkeypatch.setattr(module, "_TRIAL_SECONDS", 0)
    (pod.checkpoint / "step").write_text("1")
    (pod.output / "answer").write_text("42")
    (weights := pod.checkpoint / "weights").touch()
    os.truncate(weights, 2**41)
    pod.snapshots.take_last(lambda: None, {str(weights)} if cut_short else set(), seconds=60)
    assert pod.held() == {"output/answer": b"42"}
    assert [(each.path, each.fails_job) for each in pod.snapshots.latest.missing] == [
        ("checkpoint/weights", False)
    ]

    weights.rename(pod.checkpoint / "weights.tmp")
    assert pod.take_last() == ({"output/answer": b"42", "checkpoint/step": b"1"}, {})


def test_the_copy_of_a_sparse_file_is_sparse(pod):
    (pod.output / "sparse").write_text("start")
    os.truncate(pod.output / "sparse", 8 * 2**20)
    assert pod.take() == {"output/sparse": (pod.output / "sparse").read_bytes()}
    assert next(pod.snapshots.blobs.iterdir()).stat().st_blocks * 512 < 2 * 2**20


def test_a_snapshot_that_is_under_way_gives_way_to_the_last(pod):
    def headway():
        reads.append(1)
        pod.snapshots._last_is_due.set()

    reads = []
    (pod.output / "large").write_bytes(b"x" * 4 * 2**20)
    assert not pod.snapshots.take(headway) and reads == [1]


def test_a_linked_file_that_changes_after_it_was_hashed_is_not_passed_on(pod, monkeypatch):
    monkeypatch.setattr(module, "_WORTH_LINKING_BYTES", 1)
    (pod.output / "a").write_text("1")
    pod.take_last()
    (file,) = pod.snapshots.latest.files
    assert pod.snapshots.read(file.sha256, 0, 1) == b"1"
    (pod.output / "a").write_text("22")
    with pytest.raises(OSError, match="changed after it was hashed"):
        pod.snapshots.read(file.sha256, 0, 1)


def test_a_snapshot_that_is_being_fetched_keeps_its_files(pod):
    (pod.output / "a").write_text("1")
    pod.take()
    (pinned,) = pod.snapshots.pin("controller").files
    (pod.output / "a").write_text("22")
    pod.take()
    assert (pod.snapshots.blobs / pinned.sha256).read_text() == "1"


def test_a_restarted_agent_restores_its_last_snapshot(pod):
    (pod.checkpoint / "deep").mkdir()
    (pod.checkpoint / "deep" / "run.sh").write_text("1")
    (pod.checkpoint / "deep" / "run.sh").chmod(0o755)
    pod.take()
    again = Pod(pod.space.folder)
    again.space.clear_results()
    again.snapshots.restore(lambda: None)
    assert os.access(pod.checkpoint / "deep" / "run.sh", os.X_OK)


def test_too_many_files_are_refused(pod, monkeypatch):
    monkeypatch.setattr(module, "MAX_FILES", 1)
    (pod.output / "a").touch()
    (pod.output / "b").touch()
    with pytest.raises(TooManyFilesError, match="wrote 2 files"):
        pod.take()


def test_of_too_many_files_the_smallest_come_back_at_the_end(pod, monkeypatch):
    monkeypatch.setattr(module, "MAX_FILES", 1)
    monkeypatch.setattr(module, "_MOST_MISSING", 1)
    for name, text in {"a": "333", "b": "1", "c": "22", "d": "22"}.items():
        (pod.output / name).write_text(text)
    assert pod.take_last() == ({"output/b": b"1"}, {"output/a": True})
    assert "2 more files" in pod.snapshots.latest.missing[0].why


def test_a_table_that_is_being_written_afresh_keeps_its_last_whole_version(pod):
    path = pod.checkpoint / "rows.csv"
    path.write_text("1\n2\n3\n")
    pod.take()
    with path.open("w") as rows:
        rows.write("1\n")
        rows.flush()
        assert pod.take(at_progress=True) == {"checkpoint/rows.csv": b"1\n2\n3\n"}


@pytest.mark.parametrize("half", ["1\n", "1\n2\n3"])
def test_a_table_that_was_closed_just_after_the_scan_is_not_taken_as_it_was_scanned(pod, monkeypatch, half):
    def finish():
        if path.read_text() == half:
            path.write_text("1\n2\n3\n")
        return {}

    path = pod.checkpoint / "rows.csv"
    path.write_text("1\n2\n")
    pod.take()
    path.write_text(half)
    monkeypatch.setattr(module, "open_for_writing", finish)
    assert pod.take() == {"checkpoint/rows.csv": b"1\n2\n3\n"}


def test_a_daemon_that_writes_on_cannot_change_the_last_snapshot(pod):
    (pod.output / "daemon.log").write_text("1\n")
    pod.snapshots.take_last(lambda: None, set())
    (pod.output / "daemon.log").write_text("2\n3\n")
    assert pod.held() == {"output/daemon.log": b"1\n"}


def test_copies_do_not_crowd_the_job_off_its_disk_and_the_last_needs_no_room(pod, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=15))
    (pod.output / "a").write_text("0123456789")
    with pytest.raises(OSError, match="Raise `disk`"):
        pod.take()
    assert list(pod.snapshots.blobs.iterdir()) == []
    pod.snapshots.take_last(lambda: None, set())
    assert next(pod.snapshots.blobs.iterdir()).samefile(pod.output / "a")


@pytest.mark.parametrize("call", ["scandir", "stat", "lstat"])
def test_a_failing_disk_does_not_pass_for_deleted_files(pod, monkeypatch, call):
    def fail(path, **options):
        if "/output" in str(path):
            raise OSError(errno.EIO, "Input/output error")
        return real(path, **options)

    (pod.output / "a").write_text("1")
    pod.take()
    real = getattr(os, call)
    with monkeypatch.context() as patch:
        patch.setattr(os, call, fail)
        with pytest.raises(OSError, match="Input/output"):
            pod.take()
        assert pod.held() == {"output/a": b"1"}
        pod.take_last()
    (lost,) = pod.snapshots.latest.missing
    assert lost.fails_job and "Input/output" in lost.why


def test_a_file_that_may_not_be_read_is_named_and_the_others_come_back(pod, monkeypatch):
    def refuse(path, *mode, real=Path.open, **options):
        if path.name == "locked":
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *mode, **options)

    (pod.output / "locked").write_text("1")
    (pod.output / "open").write_text("2")
    monkeypatch.setattr(Path, "open", refuse)
    assert pod.take_last() == ({"output/open": b"2"}, {"output/locked": True})
