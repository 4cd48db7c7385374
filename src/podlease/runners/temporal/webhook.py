"""Tells PODLEASE_WEBHOOK_URL of each job's end and each unconfirmed deletion, at least once."""

import asyncio
import base64
import hmac
import json
import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import httpx

from podlease.context import Context
from podlease.db.outbox import OutboxEntry
from podlease.db.reports.jobs import job_view
from podlease.runners import json_logging
from podlease.settings import webhook_keys

log = logging.getLogger(__name__)

_CALL_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 600
GIVE_UP_SECONDS = 24 * 3600


async def deliver_due(context: Context, http: httpx.AsyncClient, url: str) -> None:
    now, outbox = context.world.now, context.db.outbox

    async def deliver(entry: OutboxEntry) -> None:
        due_at = None
        with json_logging.about_job(entry.job_id):
            if now() - entry.at > GIVE_UP_SECONDS:
                log.error("The webhook was not told within a day. Giving up")
            elif (problem := await _send(context, http, url, entry)) is not None:
                log.warning("The webhook failed, and will be tried again: %s", problem)
                due_at = now() + min(2**entry.tries, _LONGEST_PAUSE_SECONDS)
        outbox.reschedule(entry, due_at)

    while entries := outbox.claim(now(), now() + 3 * _CALL_SECONDS):
        for ending in await asyncio.gather(*map(deliver, entries), return_exceptions=True):
            if ending is not None:
                raise ending


async def _send(context: Context, http: httpx.AsyncClient, url: str, entry: OutboxEntry) -> str | None:
    """Make one try, and say what went wrong with it, if anything."""
    body = _body(context, entry)
    content = json.dumps(body).encode()
    keys = webhook_keys(context.settings.webhook_secret)
    headers = _headers(body["id"], int(context.world.now()), content, keys)
    try:
        async with (
            asyncio.timeout(_CALL_SECONDS),
            http.stream("POST", url, content=content, headers=headers) as response,
        ):
            return None if response.is_success else f"it answered {response.status_code}"
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
        return type(error).__name__  # its text may hold the address


def _headers(message_id: str, sent_at: int, content: bytes, keys: Sequence[bytes]) -> dict[str, str]:
    """The headers of Standard Webhooks (standardwebhooks.com), with a signature under each key."""
    headers = {
        "Content-Type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": str(sent_at),
    }
    signed = f"{message_id}.{sent_at}.".encode() + content
    signatures = [base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in keys]
    if signatures:
        headers["webhook-signature"] = " ".join(f"v1,{signature}" for signature in signatures)
    return headers


def _body(context: Context, entry: OutboxEntry) -> dict[str, Any]:
    job = job_view(context.db, entry.job_id)
    pod = next((pod for pod in job.pods if pod.lease_id == entry.lease_id), None)
    # Chat services show `text` as markup, so it holds nothing that a job's author wrote.
    if entry.lease_id:
        event, text = "pod.unconfirmed", f"podlease could not confirm that a pod of job {job.id} is gone."
    else:
        event, text = "job.ended", f"podlease job {job.id} {job.status}. It cost ${job.cost_usd:.2f}."
    return {
        "id": entry.lease_id or context.db.jobs.get(job.id).key,
        "event": event,
        "at": datetime.fromtimestamp(entry.at, UTC).isoformat(),
        "text": text,
        "job": job.model_dump(mode="json", exclude={"artifacts"}),
        "pod": pod and pod.model_dump(mode="json"),
    }
