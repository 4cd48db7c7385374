"""A real nginx on loopback, which ends TLS in front of a server as a team's proxy would."""

import contextlib
import grp
import ipaddress
import os
import pwd
import socket
import subprocess
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from support.cli import until
from support.models import shared_cache

from podlease.programs import fetch_program

_CONFIG = """
user {user} {group}; daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off;
  client_body_temp_path body; proxy_temp_path proxy;
  fastcgi_temp_path unused; scgi_temp_path unused; uwsgi_temp_path unused;
  server {{
    listen 127.0.0.1:{port} ssl;
    ssl_certificate identity.pem; ssl_certificate_key identity.pem;
    location / {{
      proxy_pass {upstream};
      proxy_http_version 1.1;
      proxy_set_header Host $http_host;
      proxy_set_header X-Forwarded-Proto $scheme;
    }}
  }}
}}
"""


@contextlib.contextmanager
def https_proxy(folder, upstream):
    """Gives the proxy's address. Its certificate is its own, so a client has to be told to accept that."""
    program = fetch_program("nginx", ["nginx"], shared_cache())
    folder.mkdir()
    (folder / "identity.pem").write_bytes(_identity())
    ours = {"user": pwd.getpwuid(os.getuid()).pw_name, "group": grp.getgrgid(os.getgid()).gr_name}
    for _ in range(3):  # Another process may take the port between our look and nginx's bind.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        (folder / "nginx.conf").write_text(_CONFIG.format(port=port, upstream=upstream, **ours))
        with subprocess.Popen([program, "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]) as nginx:
            try:
                # It writes this file once it listens.
                until(lambda: (folder / "nginx.pid").exists() or nginx.poll() is not None, what="nginx")
                if nginx.poll() is None:
                    yield f"https://127.0.0.1:{port}"
                    return
            finally:
                nginx.kill()
    raise RuntimeError("nginx did not start.")


def _identity():
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=127.0.0.1")
    now, day = datetime.now(UTC), timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    unsigned = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    certificate = unsigned.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem) + private
