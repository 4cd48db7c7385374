"""The reaper's last resort: this machine's providers, for when its database can't be used."""

import contextlib
from collections.abc import AsyncIterator

from podlease.providers import GPUProvider, get_provider
from podlease.providers.registry import provider_names
from podlease.service.reaping import find_by_name
from podlease.service.schemas import ReapReport, Stranger
from podlease.settings import Settings


@contextlib.asynccontextmanager
async def open_without_database(settings: Settings) -> AsyncIterator["ReaperByName"]:
    async with contextlib.AsyncExitStack() as stack:
        yield ReaperByName(settings, stack)


class ReaperByName:
    """The `Reaper` that knows no lease, and so can only find pods by their names."""

    def __init__(self, settings: Settings, stack: contextlib.AsyncExitStack) -> None:
        self._settings, self._stack = settings, stack
        self._providers: dict[str, GPUProvider] = {}
        # A sentence for each provider that `reap` could not ask.
        self.unchecked: list[str] = []

    async def reap(self, provider: str | None, *, dry_run: bool) -> ReapReport:
        names = provider_names(provider or self._settings.provider)
        report, self.unchecked = await find_by_name(names, self._open)
        return report

    async def delete_stranger(self, pod: Stranger) -> None:
        await self._providers[pod.provider].terminate(pod.pod_id)

    def _open(self, name: str) -> GPUProvider:
        provider = self._providers[name] = get_provider(name, self._settings)
        self._stack.push_async_callback(provider.aclose)
        return provider
