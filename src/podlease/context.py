"""The parts that a controller works with."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from podlease.db.database import Database
from podlease.db.records import JobRecord
from podlease.providers import GPUProvider, get_provider
from podlease.providers.registry import provider_names
from podlease.settings import Settings
from podlease.storage.folder import Folder
from podlease.storage.job_files import JobFiles
from podlease.world import World

if TYPE_CHECKING:
    from podlease.storage.bucket import Bucket


@dataclass
class Context:
    """A controller's settings, database, storage and providers."""

    settings: Settings
    world: World
    db: Database
    files: JobFiles
    # The same bucket as `files` has, where models are mirrored too.
    bucket: "Bucket | None" = None
    providers: dict[str, GPUProvider] = field(default_factory=dict)
    # While a user's request is served, this is their id, and a plan may tell only of their jobs.
    only_owner: int | None = None

    def provider(self, name: str | None = None) -> GPUProvider:
        """The provider of that name. There is one of each, so that all jobs share its listing and its catalog."""
        name = (name or provider_names(self.settings.provider)[0]).strip().lower()
        if name not in self.providers:
            self.providers[name] = get_provider(name, self.settings, world=self.world)
        return self.providers[name]

    def providers_named(self, names: str | None = None) -> dict[str, GPUProvider]:
        """The providers for new jobs: those in a list with commas, or else in the settings' list."""
        providers = {name: self.provider(name) for name in provider_names(names or self.settings.provider)}
        for provider in providers.values():
            provider.check_settings()
        return providers

    def providers_of(self, job: JobRecord) -> dict[str, GPUProvider]:
        """The providers that a job may rent from."""
        names = self.db.jobs.definition(job.id).providers or job.provider
        return {name: self.provider(name) for name in provider_names(names)}


@contextlib.asynccontextmanager
async def open_context(settings: Settings, world: World | None = None) -> AsyncIterator[Context]:
    world = world or World()
    async with contextlib.AsyncExitStack() as stack:
        db = Database.open(settings.database_url, world.now)
        stack.callback(db.close)
        bucket = None
        if settings.minio_endpoint is not None:
            from podlease.storage.job_bucket import JobBucket

            bucket = JobBucket(settings, world)
            stack.push_async_callback(bucket.aclose)
        context = Context(settings, world, db, JobFiles(Folder(settings.home), bucket), bucket)
        try:
            yield context
        finally:
            for provider in context.providers.values():
                await provider.aclose()
