"""Vast's offers for a demand, from searches that are cached, and repeated less and less often while none is rented."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from podlease.leasing.instance import ThrottledError
from podlease.market.demand import Demand
from podlease.market.offer import Offer
from podlease.providers.vast.api import QuotaSpentError, VastApi
from podlease.providers.vast.filters import searches, table_offer, type_groups
from podlease.providers.vast.gpu_names import VAST_NAME_OF
from podlease.providers.vast.offers import ask_and_bid, read_offer
from podlease.world import monotonic

SHORTEST_CACHE_SECONDS = 25.0
LONGEST_CACHE_SECONDS = 600.0
# With less than this share of the day's quota left, every search is kept for the longest time.
_LOW_QUOTA = 0.25
_FORGOTTEN_SECONDS = 24 * 3600


@dataclass
class _Found:
    """The rows of one search, without those that were asked for since."""

    rows: list[Any]
    at: float
    kept_for: float


class Catalog:
    """The offers of Vast for one account."""

    def __init__(self, api: VastApi, provider: str) -> None:
        self._api, self._provider = api, provider
        self._found: dict[str, _Found] = {}
        self._searching = asyncio.Lock()
        self._quota_back_at = float("-inf")
        # When each of Vast's offers was last asked for.
        self._taken: dict[str, float] = {}

    async def offers(self, demand: Demand, countries: Sequence[str]) -> list[Offer]:
        groups = type_groups(demand)
        offers: dict[str, Offer] = {}
        for body in searches(demand, countries, groups):
            for row in await self._rows(body):
                offer = read_offer(row, demand, self._provider, as_bid=body["type"] == "bid")
                if offer is None:
                    continue
                # A bid that saves nothing is not worth its risk.
                on_demand = offers.get(ask_and_bid(offer)[0])
                if on_demand is None or offer.price_per_hour < on_demand.price_per_hour:
                    offers[offer.id] = offer
        if not offers and monotonic() < self._quota_back_at:
            problem = "the Vast.ai account has used up its daily quota of search results, until 00:00 UTC"
            raise ThrottledError(problem, self._quota_back_at - monotonic())
        if not offers and demand.max_price is not None:
            # Vast lists only what is free. These let a job wait for stock, or learn why no card would do.
            gpu_types = groups[0][:1] if groups else list(VAST_NAME_OF)
            return [table_offer(gpu_type, demand, self._provider) for gpu_type in gpu_types]
        return list(offers.values())

    def take(self, ask: str) -> bool:
        """Note that an offer is about to be asked for. False if another job of this process has just done so."""
        if ask in self._taken:
            return False
        self._taken[ask] = monotonic()
        return True

    def put_back(self, ask: str) -> None:
        """The offer may still be free, since the request for it came to nothing."""
        self._taken.pop(ask, None)

    def rented(self) -> None:
        """Whoever asks next is not waiting for stock, and gets recent offers."""
        for found in self._found.values():
            found.kept_for = SHORTEST_CACHE_SECONDS

    async def _rows(self, body: dict[str, Any]) -> list[Any]:
        key = json.dumps(body, sort_keys=True)
        async with self._searching:
            # Past the quota, old offers are still worth a request: one that is gone is only refused.
            if self._is_stale(self._found.get(key)) and monotonic() >= self._quota_back_at:
                try:
                    await self._search(key, body)
                except QuotaSpentError as error:
                    self._quota_back_at = monotonic() + error.seconds
            return self._free(self._found[key]) if key in self._found else []

    def _is_stale(self, found: _Found | None) -> bool:
        if found is None:
            return True
        if found.rows and not self._free(found) and found.kept_for == SHORTEST_CACHE_SECONDS:
            return True
        kept_for = LONGEST_CACHE_SECONDS if self._api.quota_left < _LOW_QUOTA else found.kept_for
        return monotonic() - found.at >= kept_for

    async def _search(self, key: str, body: dict[str, Any]) -> None:
        began = monotonic()
        rows = await self._api.search(body)
        # A search that is repeated as soon as it expires comes from a job that waits for stock.
        before = self._found.get(key)
        is_waiting = before is not None and began - before.at < before.kept_for + 2 * SHORTEST_CACHE_SECONDS
        kept_for = 2 * before.kept_for if before and is_waiting else SHORTEST_CACHE_SECONDS
        self._found = {each: old for each, old in self._found.items() if began - old.at < _FORGOTTEN_SECONDS}
        self._found[key] = _Found(rows, began, min(kept_for, LONGEST_CACHE_SECONDS))
        # An offer that was asked for before this search, and that it shows, is free again.
        shown = set(map(_ask, rows))
        self._taken = {
            ask: at
            for ask, at in self._taken.items()
            if at >= began or (ask not in shown and began - at < _FORGOTTEN_SECONDS)
        }

    def _free(self, found: _Found) -> list[Any]:
        return [row for row in found.rows if _ask(row) not in self._taken]


def _ask(row: Any) -> str:
    return str(row.get("id")) if isinstance(row, dict) else ""
