import shutil

import pytest

from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.pack import pack_inputs


@pytest.fixture(autouse=True)
def own_git_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "repo/config"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "repo/gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


def notes(tmp_path, files, named):
    for name, text in files.items():
        (tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "repo" / name).write_text(text)
    job_file = JobFile.of({"run": "true", "files": named}, tmp_path / "repo/job")
    return pack_inputs(job_file, tmp_path / "inputs.tar").notes


def test_files_that_git_ignores_from_above_get_a_note(tmp_path):
    above = {".git/HEAD": "", ".gitignore": "*.db\n/job/src/private/\n", "job/src/.gitignore": "!wanted.db\n"}
    names = ["main.py", "users.db", "wanted.db", "named.db", "private/a.txt"]
    (note,) = notes(tmp_path, above | {f"job/src/{name}": "" for name in names}, ["src", "src/named.db"])
    assert "will be uploaded: src/private/a.txt, src/users.db. " in note


@pytest.mark.parametrize("git", [".git", "job/.git"])
def test_files_that_git_excludes_or_ignores_everywhere_get_a_note(tmp_path, git):
    rules = {f"{git}/info/exclude": "*.db\n!b.log\n", "config/git/ignore": "*.log\n"}
    (note,) = notes(tmp_path, rules | {f"job/{name}": "" for name in ("a.db", "a.log", "b.log")}, ["."])
    assert "will be uploaded: a.db, a.log. " in note


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_global_ignore_file_is_the_one_that_gits_settings_name(tmp_path):
    settings = {"gitconfig": f"[core]\nexcludesFile = {tmp_path}/repo/mine\n", "mine": "*.db\n"}
    (note,) = notes(tmp_path, settings | {".git/HEAD": "", "job/a.db": "", "job/a.py": ""}, ["."])
    assert "will be uploaded: a.db. " in note


def test_ignored_files_behind_a_link_into_a_repository_get_a_note(tmp_path):
    (tmp_path / "repo/job").mkdir(parents=True)
    (tmp_path / "repo/job/link").symlink_to("../other/src")
    files = {".git/HEAD": "", ".gitignore": "/src/a.db\n", "src/a.db": "", "src/a.py": ""}
    (note,) = notes(tmp_path, {f"other/{name}": text for name, text in files.items()}, ["link"])
    assert "will be uploaded: link/a.db. " in note


def test_files_that_look_like_private_keys_get_a_note(tmp_path):
    files = {
        "job/id_ed25519": "",
        "job/id_ed25519.pub": "ssh-ed25519 AAAA",
        "job/account.json": '{"private_key": "-----BEGIN PRIVATE KEY-----"}',
        "job/bundle.pem": "-----BEGIN RSA PRIVATE KEY-----\n" + "A" * 40_000,
        "job/slides.key": "A" * 40_000,
        "job/ca.pem": "-----BEGIN CERTIFICATE-----",
    }
    (note,) = notes(tmp_path, files, ["."])
    assert "to the pod: account.json, bundle.pem, id_ed25519. " in note
