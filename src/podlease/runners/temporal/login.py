"""How podlease and an outside Temporal prove themselves to each other: TLS, and an API key or a certificate."""

import codecs
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from temporalio.service import TLSConfig

from podlease.errors import InputError
from podlease.settings import Settings, variable

_AUTHORITY, _CERTIFICATE, _KEY = _FILES = (
    "temporal_tls_server_ca_cert_path",
    "temporal_tls_client_cert_path",
    "temporal_tls_client_key_path",
)

# Temporal's client raises the same type for every failure to connect, so only its text tells them apart.
_FAILURES = {
    "Unauthenticated|PermissionDenied": "refuses the login. Set TEMPORAL_API_KEY to a key for this namespace",
    "UnknownIssuer": f"has a certificate from an unknown authority. Name that in {variable(_AUTHORITY)}",
    "InvalidCertificate": "has a certificate that has expired, or is not for the host in TEMPORAL_ADDRESS",
    "InvalidContentType": "does not speak TLS. On a private network, set TEMPORAL_TLS=false",
    "call error after connection|AlertReceived": (
        "closed the connection. If it wants TLS, set TEMPORAL_TLS=true, and if it wants a client "
        f"certificate, {variable(_CERTIFICATE)}"
    ),
}


@dataclass(frozen=True)
class Login:
    """What Temporal's client needs beside the address. By default it is nothing."""

    tls: TLSConfig | bool = field(default=False, repr=False)
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Raises `InputError` for settings that can't work, which a worker would otherwise try for ever."""
        paths: dict[str, Path] = {name: path for name in _FILES if (path := getattr(settings, name))}
        if settings.temporal_tls is False and paths:
            raise InputError(f"{variable(min(paths))} is set, but TEMPORAL_TLS is false. Unset one of them.")
        if (_CERTIFICATE in paths) != (_KEY in paths):
            raise InputError(f"Set both of {variable(_CERTIFICATE)} and {variable(_KEY)}, or neither.")
        if not paths:
            # A key never travels in the clear unless TEMPORAL_TLS says so.
            key = settings.temporal_api_key
            return cls(key is not None if settings.temporal_tls is None else settings.temporal_tls, key)
        pem = {name: _read(name, path) for name, path in paths.items()}
        _check(paths)
        tls = TLSConfig(
            server_root_ca_cert=pem.get(_AUTHORITY),
            client_cert=pem.get(_CERTIFICATE),
            client_private_key=pem.get(_KEY),
        )
        return cls(tls, settings.temporal_api_key)


def explain(failure: RuntimeError) -> str:
    """Why a connection failed and what to set, as the rest of a sentence about Temporal."""
    return next((why for sign, why in _FAILURES.items() if re.search(sign, str(failure))), "can't be reached")


def _read(name: str, path: Path) -> bytes:
    try:
        # Windows editors add the mark, and Temporal's client would then find no certificate.
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InputError(f"{variable(name)}: can't read {path}: {error.strerror}.") from None


def _check(paths: dict[str, Path]) -> None:
    """Try the files with Python's own TLS, since Temporal's client would not say which one is wrong."""
    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if _AUTHORITY in paths:
            trial.load_verify_locations(paths[_AUTHORITY])
    except ssl.SSLError:
        raise InputError(f"{variable(_AUTHORITY)}: {paths[_AUTHORITY]} holds no PEM certificate.") from None
    try:
        if _CERTIFICATE in paths:
            trial.load_cert_chain(paths[_CERTIFICATE], paths[_KEY], password="")
    except ssl.SSLError:
        raise InputError(
            f"{variable(_CERTIFICATE)} and {variable(_KEY)} must name a PEM certificate and its own key, "
            "with no passphrase."
        ) from None
