"""The seam between the provider and SSH: the two kinds of connection that it opens to a host."""

from typing import Protocol

from podlease.errors import NetworkError
from podlease.leasing.provider import Channel
from podlease.parsing.ssh import SshHost


class UnusableHostError(NetworkError):
    """A host can't be used until a person mends something. It says nothing of the pods that are there."""


class Connection(Protocol):
    """A connection that has been made. Once it has dropped, it stays closed."""

    @property
    def is_open(self) -> bool: ...

    async def close(self) -> None: ...


class Session(Connection, Protocol):
    """A connection to `host_program`, which takes lines and gives lines."""

    def send(self, line: bytes) -> None: ...

    async def receive(self) -> bytes:
        """The next line, or `NetworkError` if the connection has dropped. A cancel loses no line."""


class Tunnel(Connection, Protocol):
    """A connection to one port on a host's loopback address."""

    @property
    def channel(self) -> Channel: ...


class Connector(Protocol):
    """Opens connections. Each method raises `NetworkError` if that fails, and then nothing was done."""

    async def session(self, host: SshHost) -> Session: ...

    async def tunnel(self, host: SshHost, port: int) -> Tunnel: ...
