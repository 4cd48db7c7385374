"""Ways to start the RunPod emulator in a test.

`from support.emulator import emulator` gives the fixture. Anything more particular calls `serve` itself.
"""

from contextlib import asynccontextmanager

import pytest

from podlease.testing import Emulator, serve
from podlease.testing.virtual_time import virtual_world


@pytest.fixture
def emulator(tmp_path, monkeypatch):
    """On loopback, with real processes for pods, and this process's environment pointing at it."""
    with serve(folder=tmp_path / "pods") as served:
        for name, value in served.env.items():
            monkeypatch.setenv(name, value)
        yield served


@asynccontextmanager
async def virtual_emulator(backend=None, *, seed=0, **options):
    """For use inside `run_virtual`."""
    async with Emulator(virtual_world(seed), backend, **options) as emulated:
        yield emulated
