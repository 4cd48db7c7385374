"""What the operator's webhook is told."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from standardwebhooks import Webhook, WebhookVerificationError
from support.cluster import until
from support.stored_jobs import MIDNIGHT, add_job

from podlease.context import open_context
from podlease.leasing import release
from podlease.runners.temporal import webhook
from podlease.settings import Settings
from podlease.shared.messages import Result
from podlease.world import World


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.told.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.told = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


async def test_a_jobs_end_and_an_unconfirmed_deletion_are_told_once(
    receiver, cluster, eager_reaper, monkeypatch, caplog
):
    monkeypatch.setattr(release, "PATIENCE_SECONDS", 0)
    outage = cluster.rentals.faults.fail("delete", 500)
    cluster.settings["webhook_url"] = f"http://127.0.0.1:{receiver.server_port}/hook/?key=k"
    await cluster.start()
    await cluster.submit("true", name="<!channel>")
    await until(lambda: len(receiver.told) >= 2)
    assert (cluster.job().status, cluster.job().pods[0].state) == ("completed", "unconfirmed")

    await until(lambda: caplog.text.count("deletion is unconfirmed") >= 2)  # the reaper has tried too
    outage.end()
    await until(lambda: cluster.job().pods[0].state == "gone")
    assert cluster.rentals.pods == []
    assert [path for path, _ in receiver.told] == ["/hook/?key=k"] * 2
    ended, unconfirmed = sorted((body for _, body in receiver.told), key=lambda body: body["event"])
    assert (ended["event"], ended["job"]["status"], ended["pod"]) == ("job.ended", "completed", None)
    assert (ended["text"], ended["job"]["name"]) == ("podlease job 1 completed. It cost $0.00.", "<!channel>")
    assert (unconfirmed["event"], unconfirmed["pod"]["id"]) == (
        "pod.unconfirmed",
        cluster.rentals.history[0].id,
    )
    assert ended["id"] != unconfirmed["id"]


async def test_a_failing_webhook_is_tried_ever_less_often_for_a_day(tmp_path, caplog):
    clock, tries = [MIDNIGHT], {1: [], 2: []}

    def answer(request):
        job_id = json.loads(request.content)["job"]["id"]
        tries[job_id].append(clock[0] - MIDNIGHT)
        if job_id == 2:
            raise httpx.ConnectError(f"no route to {request.url}")
        return httpx.Response([500, 302, 200][len(tries[1]) - 1])

    world = World(now=lambda: clock[0], transport=httpx.MockTransport(answer))
    async with open_context(Settings(home=tmp_path), world) as context, world.http() as http:
        context.db.installation.enable_webhook()
        for _ in tries:
            context.db.jobs.end(add_job(context.db), 0, Result("engine_failed"))
        for seconds in (*range(16), 86_400, 86_500, 100_000):
            clock[0] = MIDNIGHT + seconds
            await webhook.deliver_due(context, http, "http://127.0.0.1:9/its-key")

    assert tries == {1: [0, 1, 3], 2: [0, 1, 3, 7, 15, 86_400]}
    assert caplog.text.count("Giving up") == 1
    assert "its-key" not in caplog.text


async def test_each_try_is_signed_afresh_under_every_secret(tmp_path):
    old, new, other = (f"whsec_{base64.b64encode(bytes([n]) * 32).decode()}" for n in (1, 2, 255))
    clock, requests = [time.time() - 3600], []

    def answer(request):
        requests.append(request)
        return httpx.Response(500)

    world = World(now=lambda: clock[0], transport=httpx.MockTransport(answer))
    settings = Settings(home=tmp_path, webhook_secret=f"{new} {old}")
    async with open_context(settings, world) as context, world.http() as http:
        context.db.installation.enable_webhook()
        context.db.jobs.end(add_job(context.db, "café ☕"), 0, Result())
        await webhook.deliver_due(context, http, "http://127.0.0.1:9/")
        clock[0] = time.time()
        await webhook.deliver_due(context, http, "http://127.0.0.1:9/")

    (stale, stale_headers), (content, headers) = [(each.content, dict(each.headers)) for each in requests]
    for secret in (old, new):
        body = Webhook(secret).verify(content, headers)
        assert body["job"]["name"] == "café ☕"
        assert body["id"] == headers["webhook-id"] == stale_headers["webhook-id"]
    altered = content.replace(b"completed", b"cancelled")
    for secret, *message in ((other, content, headers), (new, altered, headers), (new, stale, stale_headers)):
        with pytest.raises(WebhookVerificationError):
            Webhook(secret).verify(*message)
