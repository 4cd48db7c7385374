"""Commands forked from a process that has imported podlease, which saves over a second on each.

A forked command is a process of its own, with its own environment, output, signals and exit code.
"""

import atexit
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

# Nothing here may read the environment as it is imported, as huggingface_hub does.
_IMPORTED = [
    __name__,
    "pytest",
    "alembic.command",
    "alembic.config",
    "podlease.cli",
    "podlease.backends.in_process",
    "podlease.backends.remote",
    "podlease.jobs.file.load",
    "podlease.server.app",
    "podlease.service.durable",
    "podlease.runners.temporal.worker",
    "podlease.storage.s3",
    "sqlalchemy.dialects.sqlite",
    "httpcore",
    "anyio._backends._asyncio",
]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(_IMPORTED)


class ForkedCommand:
    """`podlease WORDS`, with the part of `subprocess.Popen`'s interface that the tests use."""

    def __init__(self, words, folder, env, out, err):
        self._process = _context.Process(target=_run, args=(words, folder, env, out, err))
        self._process.start()
        self.pid, self._words, self.returncode = self._process.pid, words, None

    def poll(self):
        if self.returncode is None and (code := self._process.exitcode) is not None:
            self.returncode = code
            self._process.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll() is None:
            self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._words, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(words, folder, env, out, err):
    from podlease.cli import main

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate((os.devnull, out, err)):
        with Path(path).open("ab" if number else "rb") as file:
            os.dup2(file.fileno(), number)
    sys.argv = ["podlease", *words]
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # A forked process would leave without running them.
