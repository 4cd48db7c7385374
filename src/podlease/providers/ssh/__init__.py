"""The provider whose pods are processes on the user's own machines, reached over SSH."""

from podlease.providers.ssh.provider import SshProvider

__all__ = ["SshProvider"]
