"""A Vast.ai emulator, with the traps that Vast's documents and users report."""

from podlease.testing.vast.emulator import VastEmulator, serve_vast
from podlease.testing.vast.machines import MACHINES, Machine
from podlease.testing.vast.traps import Traps

__all__ = ["MACHINES", "Machine", "Traps", "VastEmulator", "serve_vast"]
