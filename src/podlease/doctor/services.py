"""One check for each service that podlease talks to. Each gives a finding, or raises what it met."""

import asyncio
import contextlib
import re
from collections.abc import Sequence

import httpx
from pydantic import TypeAdapter

from podlease.backends.http import Connection
from podlease.context import Context
from podlease.doctor.finding import Finding, sentence
from podlease.errors import InputError, NetworkError, ReleaseUnconfirmedError, missing_extra
from podlease.lifecycle.planning.own_machines import needs_public_bucket
from podlease.models.hub_info import DEFAULT_ENDPOINT, describe_model
from podlease.providers import GPUProvider, LocalProvider
from podlease.providers.registry import account_providers, provider_names
from podlease.service.schemas import ServerFacts
from podlease.settings import Settings
from podlease.shared.messages import VERSION

# Inside the check's own limit: a Hub that hangs is no worse than one that refuses the connection.
HUB_SECONDS = 10


async def check_provider(context: Context, kind: type[GPUProvider]) -> Finding:
    """Whether the provider takes the account's key."""
    settings, variables = context.settings, kind.variables
    if not kind.is_configured(settings) and kind.name not in provider_names(settings.provider):
        elsewhere = "this machine" if settings.provider == LocalProvider.name else settings.provider
        return Finding("not_configured", f"Jobs run on {elsewhere}. To rent, set {variables.key}.")
    provider = context.provider(kind.name)
    try:
        pods, offers = (await provider.listing.recent()).pods, await provider.offers()
    except NetworkError as error:
        own = ", ".join(filter(None, ("this machine's network", variables.api_url)))
        return Finding.failed(error, f"Check {own} and {kind.title}'s status.")
    in_stock = sum(offer.in_stock for offer in offers)
    api = provider.api_url or kind.title
    return Finding(
        "ok", f"{api} takes the key. Pods on the account: {len(pods)}. Offers in stock: {in_stock}."
    )


async def check_bucket(context: Context) -> Finding:
    """Whether the keys open the bucket, and the pods of the settings' providers could reach it."""
    settings = context.settings
    if settings.minio_endpoint is None:
        return Finding("not_configured", "Results stay on this machine. For a bucket, set MINIO_*.")
    from podlease.storage.bucket import Bucket

    try:
        remote = needs_public_bucket(context.providers_named())
    except InputError:  # another check says what is wrong, such as a missing key
        remote = any(each.name in provider_names(settings.provider) for each in account_providers())
    async with contextlib.aclosing(Bucket(settings, context.world)) as bucket:
        await bucket.check(rented=remote)
    return Finding(
        "ok", f"The keys list and write {bucket.name} at {settings.minio_endpoint}, and a pod's upload works."
    )


async def check_temporal(context: Context, *, has_workers: bool) -> Finding:
    """Whether Temporal has the namespace, and a worker. Only a database that exists can have workers."""
    address, namespace = context.settings.temporal_address, context.settings.temporal_namespace
    if address is None:
        return Finding("not_configured", "`podlease serve` runs its own. For another, set TEMPORAL_ADDRESS.")
    try:
        from temporalio.api.taskqueue.v1 import TaskQueue
        from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest

        from podlease.runners.temporal.client import Temporal
    except ImportError:
        raise missing_extra("server", "TEMPORAL_ADDRESS") from None

    temporal, found = Temporal(context, address), f"{address} has the namespace {namespace}"
    try:
        await temporal.check()
        if not has_workers:
            return Finding("ok", f"{found}.")
        async with temporal.calling() as client:
            queue = TaskQueue(name=temporal.task_queue)
            request = DescribeTaskQueueRequest(namespace=namespace, task_queue=queue)
            workers = len((await client.workflow_service.describe_task_queue(request)).pollers)
    except NetworkError as error:
        return Finding.failed(error, "Check TEMPORAL_ADDRESS and TEMPORAL_NAMESPACE, and that it is up.")
    if not workers:
        return Finding("warning", f"{found}, but no worker for this database. Start `podlease worker`.")
    return Finding("ok", f"{found}. Workers seen lately: {workers}.")


async def check_server(settings: Settings, http: httpx.AsyncClient) -> Finding:
    url, token = settings.url, settings.token
    if url is None:
        return Finding("not_configured", "Commands run jobs themselves. For a server, set PODLEASE_URL.")
    if token is None:
        raise InputError(f"The server at {url} needs its token. Set PODLEASE_TOKEN, or unset PODLEASE_URL.")
    facts = await Connection(http, url, token).get(TypeAdapter(ServerFacts), "/server")
    found = f"{url} takes the token, and runs jobs on {facts.provider}."
    try:
        health = await http.get(f"{url}/healthz")
        metrics = await http.get(f"{url}/metrics", headers={"Authorization": f"Bearer {token}"})
    except httpx.HTTPError as error:
        raise NetworkError(f"{found} Then it stopped answering ({error!r}). See its log.") from error
    overdue = re.search(r"^podlease_pods_overdue (\d+)", metrics.text, re.MULTILINE)
    if overdue is not None and int(overdue[1]):
        raise ReleaseUnconfirmedError(
            f"{found} Pods of its that should be gone, and may still be billing: {overdue[1]}. Its dashboard "
            "names them. Run `podlease reap` with its settings, or use the provider's console."
        )
    if health.status_code == 503:
        raise NetworkError(f"{found} But its database or its Temporal does not answer. See its log.")
    if facts.version != VERSION:
        return Finding("warning", f"{found} It is podlease {facts.version}, this is {VERSION}. Upgrade one.")
    if overdue is None or not health.is_success:
        return Finding("warning", f"{found} Let /healthz and /metrics through its proxy, to check the rest.")
    return Finding("ok", f"{found} It is healthy, and none of its pods is overdue.")


async def check_hub(settings: Settings, http: httpx.AsyncClient, models: Sequence[str]) -> Finding:
    """Whether the Hub takes the token, and opens the tiers' models."""
    endpoint, token = settings.hf_endpoint, settings.hf_token
    try:
        async with asyncio.timeout(HUB_SECONDS):
            if token is not None:
                me = await http.get(f"{endpoint}/api/whoami-v2", headers={"Authorization": f"Bearer {token}"})
                if me.status_code == 401:
                    refusal = InputError(f"{endpoint} refuses the token")
                    return Finding.failed(refusal, "Set HF_TOKEN to a new one, or run `hf auth login`.")
            for model in models:
                name, _, revision = model.partition("@")
                await describe_model(http, name, revision or None, endpoint=endpoint, token=token, patience=0)
    except InputError as error:
        if settings.minio_endpoint is not None:
            return Finding("warning", f"{sentence(str(error))} No matter, if `podlease weights list` has it.")
        return Finding.failed(error, "`podlease tiers` shows which tier names it.")
    except (NetworkError, httpx.HTTPError, TimeoutError) as error:
        outage = NetworkError(f"{endpoint} gave no usable answer ({str(error) or type(error).__name__}).")
        if endpoint != DEFAULT_ENDPOINT:
            return Finding.failed(outage, "Check HF_ENDPOINT and this machine's network.")
        # Nobody configured it, and a pod has its own way there.
        return Finding("warning", f"{outage} Models can't be sized before renting. Check the network.")
    if not models:
        return Finding("not_checked", "No tier names a model to ask for.")
    return Finding(
        "ok", f"{endpoint} opens {', '.join(models)} {'with the' if token else 'without a'} token."
    )
