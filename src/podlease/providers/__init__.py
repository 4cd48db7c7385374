"""The providers that rent out pods, and all that is needed to write another."""

from podlease.leasing.instance import (
    CreateRefusedError,
    CreateUnclearError,
    GPUInstance,
    GPUProviderConfig,
    PodRequest,
)
from podlease.leasing.provider import Capabilities, Channel
from podlease.providers.base import GPUProvider, ProviderSettings
from podlease.providers.local import LocalProvider
from podlease.providers.registry import get_provider
from podlease.providers.runpod import RunPodProvider
from podlease.providers.ssh import SshProvider
from podlease.providers.vast import VastProvider

__all__ = [
    "Capabilities",
    "Channel",
    "CreateRefusedError",
    "CreateUnclearError",
    "GPUInstance",
    "GPUProvider",
    "GPUProviderConfig",
    "LocalProvider",
    "PodRequest",
    "ProviderSettings",
    "RunPodProvider",
    "SshProvider",
    "VastProvider",
    "get_provider",
]
