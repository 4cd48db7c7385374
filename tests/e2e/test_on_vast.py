"""The real command line against the Vast.ai emulator, with real processes and real TLS."""

import base64
import contextlib
import socket
import ssl
import threading
from dataclasses import replace

import httpx
import pytest
from support.cli import until

from podlease.errors import NetworkError
from podlease.leasing.agent_client import AgentClient
from podlease.leasing.lease import Lease
from podlease.providers.vast.tls import PinnedChannels, identity
from podlease.shared.messages import TLS_VARIABLE
from podlease.testing import serve_vast
from podlease.testing.vast import Traps
from podlease.world import World

SECRET = "only-inside-tls"
ENGINE = """
env > $PODLEASE_OUTPUT_DIR/env
test "$MY_KEY" = "$(cat expected)" && touch {folder}/began && until test -e {folder}/go; do sleep 0.1; done
"""


@contextlib.contextmanager
def impostor(packed, folder):
    """A TLS server with that key and certificate. Gives its address, and a list of what each client sent it."""
    (folder / "impostor.pem").write_bytes(base64.b64decode(packed))
    context, received = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.load_cert_chain(folder / "impostor.pem")

    def serve_one():
        try:
            with context.wrap_socket(listener.accept()[0], server_side=True) as connection:
                received.append(connection.recv(65536))
        except OSError:
            received.append(b"")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(120)
        (thread := threading.Thread(target=serve_one)).start()
        yield f"https://127.0.0.1:{listener.getsockname()[1]}", received
        thread.join()


async def health(lease, url):
    async def channel(lease):
        return channels.to(lease, url)

    async with contextlib.aclosing(PinnedChannels(World())) as channels:
        return await AgentClient(channel, lease).health()


async def sent_to_impostor(lease, packed, folder):
    with impostor(packed, folder) as (url, received), pytest.raises(NetworkError):
        await health(lease, url)
    return received[0]


async def test_a_job_runs_over_pinned_tls_and_no_other_certificate_gets_the_token(cli, tmp_path):
    with serve_vast(folder=tmp_path / "pods", traps=Traps(false_failures=1)) as vast:
        cli.env.update(vast.env, PODLEASE_PROVIDER="vast", MY_KEY=SECRET)
        (cli.folder / "expected").write_text(SECRET)
        cli.job(run=ENGINE.format(folder=tmp_path), model="none", secrets=["MY_KEY"], files=["expected"])
        running = cli.start("run", "job.yaml", "--json", "--out", "out")
        until(lambda: (tmp_path / "began").exists() or running.process.poll() is not None)
        ((lease_id, token, url, ready_at),) = cli.query("select id, token, url, ready_at from leases")
        lease = Lease(lease_id, token, "vast", "", None, None, 0, {}, 0, 0, ready_at=ready_at)
        (pod,) = vast.pods

        assert (await health(lease, url)).stage == "agent"
        async with httpx.AsyncClient(trust_env=False) as plain:
            with pytest.raises(httpx.TransportError):
                await plain.get(f"{url.replace('https:', 'http:')}/health")
        # The first key is in the account's listing, and is worth nothing once the agent has answered.
        listed, strangers = pod.env[TLS_VARIABLE], identity("another lease's token", "agent").packed
        starting = replace(lease, ready_at=None)
        assert await sent_to_impostor(lease, strangers, tmp_path) == b""
        assert await sent_to_impostor(starting, strangers, tmp_path) == b""
        assert await sent_to_impostor(lease, listed, tmp_path) == b""
        assert token.encode() in await sent_to_impostor(starting, listed, tmp_path)

        # Boot and the agent find the second key on the disk.
        (tmp_path / "began").unlink()
        vast.restart(pod.id)
        until(lambda: (tmp_path / "began").exists() or running.process.poll() is not None)
        (tmp_path / "go").touch()
        job = running.result().json

        assert (job["status"], vast.pods, len(vast.history)) == ("completed", [], 1)
        assert (job["pods"][0]["provider"], job["pods"][0]["cloud"]) == ("vast", "SECURE")
        for private in (token, SECRET, vast.api_key, identity(token, "agent").packed):
            assert private not in str(pod.request)
        jobs_env = (cli.folder / "out" / "env").read_text()
        assert "CONTAINER_ID" in jobs_env and pod.key not in jobs_env and listed not in jobs_env
