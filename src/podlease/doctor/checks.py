"""Runs the checks side by side, each within a time limit."""

import asyncio
import contextlib
import importlib
from collections.abc import Awaitable

from podlease.concurrency import shielded
from podlease.context import Context
from podlease.db.database import Database
from podlease.doctor import services
from podlease.doctor.database import look_at_database, why_unwritable
from podlease.doctor.finding import Finding, unforeseen
from podlease.doctor.hosts import check_hosts
from podlease.doctor.strays import check_pods
from podlease.errors import InputError, NetworkError, PodleaseError
from podlease.providers.registry import account_providers, provider_class, provider_names
from podlease.settings import Settings
from podlease.storage.folder import Folder
from podlease.storage.job_files import JobFiles
from podlease.world import World

CHECK_SECONDS = 30


def check_names() -> list[str]:
    """The checks, in the order in which they are shown. Each provider that needs an account has one."""
    providers = [provider.name for provider in account_providers()]
    return ["settings", "database", *providers, "ssh", "pods", "bucket", "temporal", "server", "hub"]


async def run_checks(settings: Settings, world: World | None = None) -> dict[str, Finding]:
    """Each check's finding, by name. Raises `InputError` only for a fault that no check could get past."""
    world = world or World()
    _import_extras(settings)
    async with contextlib.AsyncExitStack() as stack:
        try:
            http = await stack.enter_async_context(world.http())
        except (OSError, ValueError, ImportError) as error:
            raise InputError(
                f"No request can be made ({error}). Check SSL_CERT_FILE, HTTPS_PROXY and ALL_PROXY."
            ) from error
        # What the first job would make. It stands in until the real database is found readable.
        blank = Database.open("sqlite://", world.now)
        stack.callback(blank.close)
        context = Context(settings, world, blank, JobFiles(Folder(settings.home), None))

        async def database() -> Finding:
            finding, db = await look_at_database(settings.database_url, world)
            if db is not None:
                stack.callback(db.close)
                context.db = db
            return finding

        async def pods() -> Finding:
            if (await shielded(looking)).status != "ok":
                return Finding("not_checked", "Only the database can tell which pods are strays.")
            return await check_pods(context)

        async def temporal() -> Finding:
            await shielded(looking)
            return await services.check_temporal(context, has_workers=context.db is not blank)

        async def hub() -> Finding:
            await shielded(looking)
            models = dict.fromkeys(row.model_id for row in context.db.tiers.all())
            return await services.check_hub(settings, http, list(models))

        try:
            async with asyncio.TaskGroup() as group:
                looking = group.create_task(_bounded(database()))
                others = {
                    **{each.name: services.check_provider(context, each) for each in account_providers()},
                    "ssh": check_hosts(context),
                    "pods": pods(),
                    "bucket": services.check_bucket(context),
                    "temporal": temporal(),
                    "server": services.check_server(settings, http),
                    "hub": hub(),
                }
                tasks = {name: group.create_task(_bounded(check)) for name, check in others.items()}
        finally:
            for provider in context.providers.values():
                await provider.aclose()
    found = {name: task.result() for name, task in tasks.items()}
    return {"settings": _check_settings(settings), "database": looking.result(), **found}


def _check_settings(settings: Settings) -> Finding:
    """Checks what reading the settings has not already checked."""
    problems = [
        f"Can't write in {folder}: {why}. Set {name}."
        for name, folder in (("PODLEASE_HOME", settings.home), ("PODLEASE_CACHE", settings.cache))
        if (why := why_unwritable(folder, folder=True))
    ]
    for name in provider_names(settings.provider):
        try:
            provider_class(name)
        except InputError as error:
            problems.append(f"PODLEASE_PROVIDER: {error}")
    if problems:
        return Finding.failed(InputError("\n".join(problems)))
    return Finding("ok", f"The provider is {settings.provider}, and the home {settings.home}.")


async def _bounded(check: Awaitable[Finding]) -> Finding:
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            return await check
    except TimeoutError:
        silence = NetworkError(f"No answer in {CHECK_SECONDS} s")
        return Finding.failed(silence, "Check its address in the settings, and this machine's network.")
    except PodleaseError as error:
        return Finding.failed(error)
    except Exception as error:  # which must not hide what the other checks found
        return unforeseen(error)


def _import_extras(settings: Settings) -> None:
    """Imports optional packages ahead of the checks, since a slow import in one would hold up all."""
    for module, wanted in (
        ("botocore.auth", settings.minio_endpoint),
        ("podlease.runners.temporal.client", settings.temporal_address),
        ("psycopg", settings.database_url.startswith("postgresql")),
    ):
        if wanted:
            with contextlib.suppress(ImportError):  # its check says what to install
                importlib.import_module(module)
