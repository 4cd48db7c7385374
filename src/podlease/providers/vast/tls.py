"""Pinned TLS, the way to a pod whose port is plain TCP on the open internet.

A lease has two self-signed certificates, and both are derived from its token, so any controller can work
them out. The first travels in the create request, where whoever lists the account's instances can read its
key. So the second is sent over that connection with the agent's code, and once the agent has answered, the
controller trusts only the second.
"""

import base64
import functools
import hmac
import ssl
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

import httpx

from podlease.leasing.lease import Lease
from podlease.leasing.provider import Channel
from podlease.world import World

# The lease's deadline ends the pod, so a certificate need not expire, and no clock can refuse it.
_VALID = datetime(2000, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC)
# A pod can still be asked for its results for a moment after its deadline.
_KEPT_PAST_DEADLINE_SECONDS = 600


@dataclass(frozen=True)
class Identity:
    """A private key and its certificate, both as PEM."""

    key: str = field(repr=False)
    certificate: str

    @property
    def packed(self) -> str:
        """Both in base64 and on one line, as a pod takes them."""
        return base64.b64encode((self.key + self.certificate).encode()).decode()


@functools.lru_cache(1024)
def identity(token: str, stage: Literal["boot", "agent"]) -> Identity:
    """One of a lease's two identities. Neither tells anything of the token, or of the other."""
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    if not token:
        raise ValueError("A pod's keys can't be made without its lease's token.")
    key = Ed25519PrivateKey.from_private_bytes(hmac.digest(token.encode(), f"tls {stage}".encode(), "sha256"))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"podlease {stage}")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, *_VALID)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, None)
    )
    return Identity(
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
        certificate.public_bytes(Encoding.PEM).decode(),
    )


def pinned_context(lease: Lease) -> ssl.SSLContext:
    """TLS settings that trust the lease's own certificates, and no authority."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # The address is shared with other tenants, and can change.
    context.load_verify_locations(cadata=identity(lease.token, "agent").certificate)
    if lease.ready_at is None:
        context.load_verify_locations(cadata=identity(lease.token, "boot").certificate)
    return context


class PinnedChannels:
    """Keeps HTTP clients for each lease, since a client's trust holds for all of its connections."""

    def __init__(self, world: World) -> None:
        self._world = world
        # By the lease's id, whether its agent has answered, and the client's number.
        self._clients: dict[tuple[str, bool, int], tuple[Lease, httpx.AsyncClient]] = {}

    def to(self, lease: Lease, url: str) -> Channel:
        client = functools.partial(self.client, lease)
        return Channel(client(0), url, client, identity(lease.token, "agent").packed)

    def client(self, lease: Lease, number: int) -> httpx.AsyncClient:
        key = lease.id, lease.ready_at is not None, number
        if key not in self._clients:
            self._clients[key] = lease, self._world.http(pinned_context(lease))
        return self._clients[key][1]

    async def forget(self, pod_id: str) -> None:
        """Close the clients of a pod that is gone, and of any whose deadline has long passed."""
        long_ago = self._world.now() - _KEPT_PAST_DEADLINE_SECONDS
        over = [
            key
            for key, (lease, _) in self._clients.items()
            if lease.pod_id == pod_id or lease.deadline < long_ago
        ]
        for _, client in [self._clients.pop(key) for key in over]:
            await client.aclose()

    async def aclose(self) -> None:
        while self._clients:
            await self._clients.popitem()[1][1].aclose()
