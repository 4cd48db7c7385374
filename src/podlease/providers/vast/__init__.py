"""The Vast.ai provider."""

from podlease.providers.vast.provider import VastProvider

__all__ = ["VastProvider"]
