"""A gateway in front of a real Temporal, on loopback, that speaks only TLS and takes only one API key."""

import asyncio
import contextlib
import ssl

import hpack
import trustme

_PREFACE_BYTES = 24
_DATA, _HEADERS = 0, 1
_END_STREAM_AND_HEADERS = 5
_UNAUTHENTICATED = {
    ":status": "200",
    "content-type": "application/grpc",
    "grpc-status": "16",
    "grpc-message": "Request unauthorized.",
}


async def _frame(reader):
    """An HTTP/2 frame, as its header and its payload."""
    head = await reader.readexactly(9)
    return head, await reader.readexactly(int.from_bytes(head[:3]))


class Gateway:
    """`async with Gateway(...) as gateway:` gives `address`, and `calls`, the methods that it let through."""

    def __init__(self, temporal_address, folder, *, key=None, asks_for_certificate=False):
        self._upstream, self._key, self.calls = temporal_address.split(":"), key, set()
        self.authority, self.certificate, self.private_key = (
            folder / name for name in ("ca.pem", "client.pem", "client.key")
        )
        authority, self._tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.cert_pem.write_to_path(self.authority)
        authority.issue_cert("127.0.0.1").configure_cert(self._tls)
        self._tls.set_alpn_protocols(["h2"])
        if asks_for_certificate:
            client = authority.issue_cert("podlease.test")
            client.cert_chain_pems[0].write_to_path(self.certificate)
            client.private_key_pem.write_to_path(self.private_key)
            authority.configure_trust(self._tls)
            self._tls.verify_mode = ssl.CERT_REQUIRED
        self._relays = []

    async def __aenter__(self):
        def relay(*client):
            self._relays.append(asyncio.ensure_future(self._relay(*client)))

        self._server = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=self._tls)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for relay in self._relays:
            relay.cancel()
        await asyncio.gather(*self._relays, return_exceptions=True)

    async def _relay(self, from_client, to_client):
        with contextlib.ExitStack() as stack:
            stack.callback(to_client.transport.abort)
            from_temporal, to_temporal = await asyncio.open_connection(*self._upstream)
            stack.callback(to_temporal.transport.abort)
            async with asyncio.TaskGroup() as both_ways:
                both_ways.create_task(self._requests(from_client, to_client, to_temporal))
                while True:
                    to_client.write(b"".join(await _frame(from_temporal)))

    async def _requests(self, from_client, to_client, to_temporal):
        to_temporal.write(await from_client.readexactly(_PREFACE_BYTES))
        decoder, is_refused = hpack.Decoder(), False
        while True:
            head, payload = await _frame(from_client)
            if head[3] == _HEADERS:
                headers = dict(decoder.decode(payload))
                is_refused |= headers.get("authorization") != (self._key and f"Bearer {self._key}")
                if is_refused:
                    refusal = hpack.Encoder().encode(_UNAUTHENTICATED)
                    kind = bytes([_HEADERS, _END_STREAM_AND_HEADERS])
                    to_client.write(len(refusal).to_bytes(3) + kind + head[5:] + refusal)
                else:
                    self.calls.add(headers[":path"].rpartition("/")[2])
            if not (is_refused and head[3] in (_DATA, _HEADERS)):
                to_temporal.write(head + payload)
