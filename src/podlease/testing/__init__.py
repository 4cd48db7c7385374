"""A RunPod emulator, for tests and for rehearsing a job at no cost. See docs/rehearsal.md."""

from podlease.testing.emulator import Emulator
from podlease.testing.faults import Faults, Host
from podlease.testing.server import serve

__all__ = ["Emulator", "Faults", "Host", "serve"]
