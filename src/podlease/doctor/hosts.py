"""The check of the user's own machines: whether each one can take a job."""

from collections import Counter

from podlease.context import Context
from podlease.doctor.finding import Finding
from podlease.errors import InputError, NetworkError
from podlease.market.properties import MODEL
from podlease.providers import SshProvider
from podlease.providers.registry import provider_names
from podlease.providers.ssh.connection import UnusableHostError
from podlease.providers.ssh.host import HostFacts
from podlease.providers.ssh.offers import no_vllm

# Inside the check's own limit, so that a host that hangs does not hide what the others said.
HOST_SECONDS = 27


async def check_hosts(context: Context) -> Finding:
    """A line or more on each host. The check fails if any host can run no job at all."""
    settings = context.settings
    if not SshProvider.is_configured(settings) and SshProvider.name not in provider_names(settings.provider):
        return Finding("not_configured", "To run jobs on your own machines, set PODLEASE_SSH_HOSTS.")
    provider = context.provider(SshProvider.name)
    assert isinstance(provider, SshProvider)
    lines, errors, warned = [], [], False
    for host, found in (await provider.inspect_hosts(HOST_SECONDS)).items():
        if isinstance(found, HostFacts):
            warnings = _warnings(host, found)
            lines += [_summary(host, found), *warnings]
            warned = warned or bool(warnings)
        else:
            lines.append(str(found))
            errors.append(found)
    message = "\n".join(lines)
    if errors:
        needs_mending = any(isinstance(error, UnusableHostError) for error in errors)
        return Finding("failed", message, (InputError if needs_mending else NetworkError)(message))
    return Finding("warning" if warned else "ok", message)


def _summary(host: str, facts: HostFacts) -> str:
    models = Counter(card.properties.get(MODEL, "unnamed GPU") for card in facts.cards)
    cards = ", ".join(f"{count} × {model}" for model, count in models.items())
    gpus = f"{cards} ({sum(card.free for card in facts.cards)} free)" if cards else "no GPU"
    return f"Host {host} has {gpus}, Python {facts.python}{f', and {facts.vllm}' if facts.vllm else ''}."


def _warnings(host: str, facts: HostFacts) -> list[str]:
    warnings = [] if facts.vllm else [no_vllm(host)]
    if facts.kills_at_logout:
        warnings.append(
            f"Host {host} may end a job when its connection drops, since its logind.conf has KillUserProcesses=yes. "
            "Ask its administrator to add you to KillExcludeUsers."
        )
    return warnings
