"""Emulators for rehearsing a job at no cost, and the providers' contract. See docs/guides/rehearsal.md."""

from podlease.testing.machines.faults import Faults, Host
from podlease.testing.provider_contract import ProviderContract
from podlease.testing.runpod.emulator import Emulator
from podlease.testing.runpod.server import serve
from podlease.testing.vast import VastEmulator, serve_vast

__all__ = ["Emulator", "Faults", "Host", "ProviderContract", "VastEmulator", "serve", "serve_vast"]
