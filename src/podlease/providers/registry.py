"""The registry of providers. To add one, add its class here."""

from podlease.errors import InputError
from podlease.providers.base import GPUProvider
from podlease.providers.local import LocalProvider
from podlease.providers.runpod import RunPodProvider
from podlease.providers.runpod.self_deletion import AS_IN_FIRST_RELEASE
from podlease.providers.ssh import SshProvider
from podlease.providers.vast import VastProvider
from podlease.settings import Settings, load_settings
from podlease.world import World

PROVIDERS: dict[str, type[GPUProvider]] = {
    LocalProvider.name: LocalProvider,
    RunPodProvider.name: RunPodProvider,
    SshProvider.name: SshProvider,
    VastProvider.name: VastProvider,
}
GPUProvider.inherited_self_deletion = AS_IN_FIRST_RELEASE


def provider_class(name: str) -> type[GPUProvider]:
    """Raises `InputError` for a name that is not in the registry."""
    if name not in PROVIDERS:
        choices = " or ".join(f"`{each}`" for each in PROVIDERS)
        raise InputError(f"There is no provider named {name!r}. Choose {choices}.")
    return PROVIDERS[name]


def provider_names(names: str) -> list[str]:
    """The names in a list such as `PODLEASE_PROVIDER` holds, which has commas between them."""
    written = (name.strip().lower() for name in names.split(","))
    # An empty name would stand for the default provider, which a stray comma must not add.
    return list(dict.fromkeys(filter(None, written))) or [names]


def get_provider(
    name: str | None = None, settings: Settings | None = None, *, world: World | None = None
) -> GPUProvider:
    """The provider of that name, or the first one that the settings name."""
    settings = settings or load_settings()
    name = (name or provider_names(settings.provider)[0]).strip().lower()
    return provider_class(name).from_settings(settings, world)


def account_providers() -> list[type[GPUProvider]]:
    """The providers that need an account, and so have a key that can be checked."""
    return [provider for provider in PROVIDERS.values() if provider.variables.key is not None]


def providers_with_keys(settings: Settings) -> list[str]:
    """The names of the providers whose key is set for podlease."""
    return [each.name for each in account_providers() if each.is_configured(settings)]


def provider_keys(settings: Settings) -> dict[str, str | None]:
    """Each provider's key by the name of its variable, with None for one that is not set."""
    declared = [provider.variables for provider in PROVIDERS.values()]
    return {each.key: each.read_key(settings) for each in declared if each.key is not None}
