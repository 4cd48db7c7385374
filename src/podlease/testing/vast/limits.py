"""Vast's limits on calls: a least gap for each endpoint and caller, and a daily quota of search rows."""

from collections import deque

import httpx

from podlease.testing.machines.api import ApiCall
from podlease.testing.vast.traps import Traps

_DAY = 86_400
_SEARCHES_A_MINUTE = 10
# Calls that left at the right pace can arrive a little closer together.
_TOLERANCE = 0.8


class Limits:
    """Counts one account's calls."""

    def __init__(self, traps: Traps) -> None:
        self._traps = traps
        self._last: dict[tuple[str | None, str | None], float] = {}
        self._searches: deque[float] = deque(maxlen=_SEARCHES_A_MINUTE)
        self._day = -1
        self.rows_today = 0

    def too_soon(self, call: ApiCall) -> httpx.Response | None:
        """The answer to a call that follows the last of its kind too closely. It has no Retry-After."""
        gaps, caller = self._traps.least_gaps, (call.call, call.own_pod)
        if call.call == "catalog" and gaps:
            if len(self._searches) == _SEARCHES_A_MINUTE and call.at - self._searches[0] < 60 * _TOLERANCE:
                return httpx.Response(429, text="API requests too frequent")
            self._searches.append(call.at)
        gap = gaps.get(call.call or "", 0)
        if call.at - self._last.get(caller, float("-inf")) < gap * _TOLERANCE:
            return httpx.Response(429, json={"detail": f"API requests too frequent endpoint threshold={gap}"})
        self._last[caller] = call.at
        return None

    def search_answer(self, rows: list[dict[str, object]], asked_for: int, now: float) -> httpx.Response:
        """The rows, if the quota has room. The rows that were asked for count, which is the worse case."""
        if now // _DAY != self._day:
            self._day, self.rows_today = int(now // _DAY), 0
        quota, reset = self._traps.daily_rows, (self._day + 1) * _DAY
        if self.rows_today >= quota:
            refusal = {
                "success": False,
                "error": "search_quota_exceeded",
                "retry_after": int(reset - now) + 1,
            }
            return httpx.Response(429, json=refusal)
        self.rows_today += asked_for
        headers = {"limit": quota, "remaining": max(0, quota - self.rows_today), "reset": reset}
        return httpx.Response(
            200,
            json={"offers": rows},
            headers={f"x-ratelimit-{name}": str(value) for name, value in headers.items()},
        )
