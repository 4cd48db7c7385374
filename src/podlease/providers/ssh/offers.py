"""What a host offers: its probed hardware, at no price."""

from collections import defaultdict
from dataclasses import replace

from podlease.market.demand import Demand
from podlease.market.gpus.table import real_memory_gib
from podlease.market.offer import Offer, measured_offer
from podlease.market.properties import REAL_MEMORY, VENDOR
from podlease.providers.ssh.host import HostCard, HostFacts
from podlease.shared.messages import GPU_COUNT
from podlease.shared.probe import card_kind

PROVIDER = "ssh"


def host_offers(host: str, facts: HostFacts, demand: Demand) -> list[Offer]:
    """One offer for each kind of card, since the cards of one job must be alike. Without cards, one for none."""
    kinds: dict[str, list[HostCard]] = defaultdict(list)
    for card in [] if demand.no_gpu else facts.cards:
        kinds[card_kind(card.properties)].append(card)
    offers = []
    for kind, cards in kinds.items():
        offer = _offer_of(cards[0], min(demand.count, len(cards)))
        is_full = sum(card.free for card in cards) < offer.count
        offers.append(replace(offer, id=f"{host}/{kind}", stock="NONE" if is_full else None))
    unusable = no_vllm(host) if demand.serves_model and facts.vllm is None else None
    return [replace(offer, machine_id=host, unusable=unusable) for offer in offers or [_bare_offer(host)]]


def unusable_offer(host: str, why: str) -> Offer:
    """An offer that every job refuses, by which a plan shows why the host is left out."""
    return replace(_bare_offer(host), stock="NONE", unusable=why)


def no_vllm(host: str) -> str:
    return (
        f"Host {host} has no `vllm` on the PATH that an SSH command gets, so it can't serve a model. "
        "Install vLLM there, and link its `vllm` into ~/.local/bin."
    )


def _offer_of(card: HostCard, count: int) -> Offer:
    """It has the two properties that a catalog's offer has beside the probe's, so one demand suits both."""
    offer = measured_offer(PROVIDER, {**card.properties, GPU_COUNT: count, VENDOR: "NVIDIA"})
    if not offer.memory_gb:
        return offer
    memory = real_memory_gib(offer.gpu_type or "", offer.memory_gb)
    return replace(offer, properties={**offer.properties, REAL_MEMORY: memory})


def _bare_offer(host: str) -> Offer:
    return replace(measured_offer(PROVIDER, {}), id=host, machine_id=host)
