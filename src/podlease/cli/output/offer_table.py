"""A ranking, as `offers` and `plan` show it."""

from typing import Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from podlease.market.offer import Offer
from podlease.market.ranking import Ranking
from podlease.service.schemas import Offers

_WIDEST_NAME = 38  # With the other columns, that makes 80.
_FEW = 5


def ranking_table(ranking: Ranking, *, part_of: Ranking | None = None) -> RenderableType:
    """The accepted offers in order, then the refused ones under their reasons, which need a whole line.

    A ranking that is `part_of` a longer one gets the columns that the whole needs.
    """
    by_reasons: dict[tuple[str, ...], list[Offer]] = {}
    for refusal in ranking.refused:
        by_reasons.setdefault(tuple(refusal.reasons), []).append(refusal.offer)
    names = [_name(offer) for offer in _every_offer(ranking)]
    parts: list[RenderableType] = [Text(note, "yellow") for note in ranking.notes]
    if not names:
        return Group(*parts, Text("The provider has no offers."))
    width = min(_WIDEST_NAME, max(map(len, names)))
    extras = _extra_columns(_every_offer(part_of or ranking))

    if ranking.accepted:
        parts.append(_table(ranking.accepted, width, extras, numbered=True, header=True))
    else:
        parts.append(Text("No offer meets the demand.", "bold"))
    parts += [Text(f"Checked on the pod, as no catalog says: {each}") for each in ranking.deferred]
    for number, (reasons, offers) in enumerate(by_reasons.items()):
        parts.append(Text("\nRefused: " + "\n     and ".join(reasons), "yellow"))
        parts.append(
            _table(offers, width, extras, numbered=False, header=number == 0 and not ranking.accepted)
        )
    return Group(*parts)


def best_offers(ranking: Ranking) -> RenderableType:
    """The first few accepted offers, and a count of those left out."""
    shown = ranking.accepted[:_FEW]
    parts = [ranking_table(Ranking(shown, [], ranking.deferred), part_of=ranking)]
    counts = {"more": len(ranking.accepted) - len(shown), "refused": len(ranking.refused)}
    if left_out := " and ".join(f"{count} {word}" for word, count in counts.items() if count):
        parts.append(Text(f"`podlease plan --all` also lists {left_out}."))
    return Group(*parts)


def ranking_json(ranking: Ranking) -> dict[str, Any]:
    return Offers.of(ranking).flattened()


def _every_offer(ranking: Ranking) -> list[Offer]:
    return [*ranking.accepted, *(each.offer for each in ranking.refused)]


def _extra_columns(offers: list[Offer]) -> set[str]:
    """The columns that only some markets need. Traffic counts in the order, which would look wrong without it."""
    needed = {
        "Provider": len({offer.provider for offer in offers}) > 1,
        "Traffic": any(offer.traffic_usd for offer in offers),
    }
    return {name for name, is_needed in needed.items() if is_needed}


def _name(offer: Offer) -> str:
    if offer.unusable and not offer.count:
        return "-"  # A host that could not be asked may well have a GPU.
    name = offer.gpu_type or ("unnamed GPU" if offer.count else "no GPU")
    return f"{offer.count} x {name}" if offer.count > 1 else name


def _table(offers: list[Offer], width: int, extras: set[str], *, numbered: bool, header: bool) -> Table:
    table = Table(
        Column("#" if numbered else "", justify="right", width=3),
        Column("GPU", width=width, overflow="fold"),
        Column("Memory", justify="right", width=6),
        *([Column("Provider", width=8)] if "Provider" in extras else []),
        Column("Cloud", width=9),
        Column("USD/h", justify="right", width=6),
        *([Column("Traffic", justify="right", width=7)] if "Traffic" in extras else []),
        Column("Stock", width=6),
        box=None,
        pad_edge=False,
        show_header=header,
    )
    for number, offer in enumerate(offers, 1):
        cells = (
            str(number) if numbered else "",
            _name(offer),
            f"{offer.memory_gb:.0f} GB" if offer.memory_gb else "-",
            *([offer.provider] if "Provider" in extras else []),
            offer.cloud or offer.machine_id or offer.provider,
            f"{offer.price_per_hour:.2f}",
            *([f"+{offer.traffic_usd:.2f}" if offer.traffic_usd else ""] if "Traffic" in extras else []),
            "spot" if offer.spot else offer.stock or "-",
        )
        table.add_row(*map(Text, cells))
    return table
