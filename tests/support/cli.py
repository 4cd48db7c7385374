"""The real command line, in processes of its own, with a home of its own."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil
import pytest
import yaml
from support.forked import ForkedCommand
from support.models import shared_cache


def until(condition, seconds=120, what=None):
    """Wait for a condition and give its value. The limit is only there to end a test that has failed."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, f"still waiting for {what or condition}"
        time.sleep(0.05)
    return value


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Started:
    def __init__(self, process, out, err):
        self.process, self._out, self._err = process, out, err

    @property
    def err(self):
        return self._err.read_text()

    def says(self, text):
        def said():
            ended = self.process.poll() is not None
            assert text in self.err or not ended, f"ended without saying {text!r}:\n{self.err}"
            return text in self.err

        until(said, what=repr(text))

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def result(self, code=0):
        """Wait for the end, which must have that exit code (any, if None) and no traceback of podlease's."""
        ran = Ran(self.process.wait(280), self._out.read_text(), self.err)
        assert code in (None, ran.code), f"exit code {ran.code}\n{ran.out}\n{ran.err}"
        assert "src/podlease/" not in ran.err, ran.err
        return ran


class Cli:
    def __init__(self, folder):
        self.folder = folder / "project"
        self.folder.mkdir()
        self.home = folder / "home"
        self.env = {"PODLEASE_HOME": str(self.home), "PODLEASE_CACHE": str(shared_cache())}
        self._logs = folder
        self._started = []

    def job(self, name="job.yaml", /, **fields):
        (self.folder / name).write_text(yaml.safe_dump(fields))
        return name

    def start(self, *words, env=None, stdin=subprocess.DEVNULL):
        out, err = (self._logs / f"cli-{len(self._started)}.{kind}" for kind in ("out", "err"))
        words, env = [*map(str, words)], {**os.environ, **self.env, **(env or {})}
        # Benchmarks time a command's real start, and a fork can have neither other code nor the caller's input.
        is_test, has_other_code = (
            "PYTEST_CURRENT_TEST" in env,
            env.get("PYTHONPATH") != os.getenv("PYTHONPATH"),
        )
        with out.open("wb") as stdout, err.open("wb") as stderr:
            if is_test and not has_other_code and stdin == subprocess.DEVNULL:
                process = ForkedCommand(words, self.folder, env, out, err)
            else:
                command = [sys.executable, "-m", "podlease", *words]
                process = subprocess.Popen(
                    command, cwd=self.folder, env=env, stdin=stdin, stdout=stdout, stderr=stderr
                )
        self._started.append(Started(process, out, err))
        return self._started[-1]

    def __call__(self, *words, code=0, env=None):
        return self.start(*words, env=env).result(code)

    def database(self):
        return contextlib.closing(sqlite3.connect(self.home / "podlease.db", timeout=60))

    def query(self, sql):
        with self.database() as database:
            return database.execute(sql).fetchall()

    @contextlib.contextmanager
    def database_locked(self):
        with self.database() as database:
            database.execute("BEGIN IMMEDIATE")
            yield

    def has_snapshot(self, name):
        """Whether a snapshot with a file of that name has come home."""
        return any(name in path.read_text() for path in self.home.glob("jobs/*/*/snapshot.json"))

    def local_processes(self):
        """The processes of this home's local pods."""
        found = []
        for process in psutil.process_iter():
            try:
                if process.environ().get("PODLEASE_POD_DIR", "").startswith(str(self.home)):
                    found.append(process)
            except psutil.Error:
                continue
        return found

    def close(self):
        for started in self._started:
            started.kill()
        for process in self.local_processes():
            try:
                process.kill()
            except psutil.NoSuchProcess:
                continue


@pytest.fixture
def cli(tmp_path):
    command_line = Cli(tmp_path)
    yield command_line
    command_line.close()
