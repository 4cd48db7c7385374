"""Vast's REST API: each call limited in rate and in time, and each answer sorted into a type."""

import asyncio
import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import httpx

from podlease.errors import InputError, JobError, NetworkError
from podlease.leasing.instance import CreateRefusedError, CreateUnclearError, ThrottledError
from podlease.providers.vast.answers import Answer, printable
from podlease.providers.vast.pace import Pace
from podlease.shared.reasons import Reason

CALL_SECONDS = 20.0
CREATE_SECONDS = 30.0
# The least seconds between two calls of each kind, and how many may go out at once.
PACES = {
    "search": (6.0, 10),
    "create": (4.5, 1),
    "list": (1.0, 1),
    "destroy": (3.0, 1),
    "logs": (1.0, 1),
    "charges": (1.0, 1),
}
_TRIES_WHEN_THROTTLED = 3
_LONGEST_HOLD_SECONDS = 30.0
_MAX_PAGES = 1000
_LOG_LINES = 50
_LOG_SECONDS = 9.0
# Shorter than a call's own limit, so that a connection that is never made is known as such.
_TIMEOUT = httpx.Timeout(None, connect=8)
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.UnsupportedProtocol)
_OTHER_OFFER_MAY_DO = ("no_such_ask", "GPU conflict", "spend_rate_limit", "invalid_price")


class QuotaSpentError(ThrottledError):
    """The account has had all the search results that Vast gives it in a day."""


class _NotSentError(NetworkError):
    """No connection was made."""


class VastApi:
    """A client of Vast's API for one account. Every path ends with a slash, without which Vast only redirects."""

    def __init__(self, http: Callable[[], httpx.AsyncClient], url: str, key: str) -> None:
        self._http, self._url, self._key = http, url, key
        self.paces = {kind: Pace(*pace) for kind, pace in PACES.items()}
        # The share of today's search quota that is left, as far as Vast has said.
        self.quota_left = 1.0

    async def search(self, filters: Mapping[str, Any]) -> list[Any]:
        answer = await self._call("search", "POST", "/api/v0/bundles/", body=filters)
        if answer.says("search_quota_exceeded"):
            raise QuotaSpentError(str(answer), answer.retry_after or 3600)
        with contextlib.suppress(KeyError, ValueError, ZeroDivisionError):
            headers = answer.headers
            self.quota_left = int(headers["x-ratelimit-remaining"]) / int(headers["x-ratelimit-limit"])
        return self._rows(answer, "offers")

    async def create(self, offer_id: str, body: Mapping[str, Any]) -> str:
        """The id of the instance that was made, even if Vast made it stopped and calls that a failure."""
        try:
            answer = await self._send("create", "PUT", f"/api/v0/asks/{offer_id}/", body=body)
        except _NotSentError:
            raise
        except NetworkError as error:
            raise CreateUnclearError(str(error)) from error
        if _is_id(made := answer.body.get("new_contract")):
            return str(made)
        if not 300 <= answer.status < 500 or answer.status == 408:
            raise CreateUnclearError(str(answer))
        if answer.status == 429:
            raise ThrottledError(str(answer), answer.retry_after or 1)
        if answer.says(*_OTHER_OFFER_MAY_DO):
            raise CreateRefusedError(answer.problem)
        if answer.says("insufficient_credit"):
            raise JobError(
                Reason.NO_BALANCE, f"{answer}. Nothing was rented. Add credit to the Vast.ai account."
            )
        if problem := answer.key_problem:
            raise JobError(Reason.PROVIDER_REFUSED, problem)
        if answer.says("invalid_args") or answer.status < 400:
            raise JobError(
                Reason.PROVIDER_REFUSED, f"{answer}. Nothing was rented, and no other offer would do."
            )
        raise CreateRefusedError(str(answer))

    async def instances(self) -> list[Any]:
        """Every instance of the account. The order of ids keeps a page from shifting as others are made."""
        order = json.dumps([{"col": "id", "dir": "asc"}])
        return await self._pages(
            "list", "/api/v1/instances/", {"limit": "25", "order_by": order}, "instances"
        )

    async def destroy(self, instance_id: str) -> bool:
        if not _is_id(instance_id):
            return False
        answer = await self._call("destroy", "DELETE", f"/api/v0/instances/{instance_id}/")
        if answer.status == 404 and answer.says("no_such_instance", "not_found") and not answer.key_problem:
            return False
        if self._good(answer).body.get("success") is not True:
            raise NetworkError(f"Vast.ai did not say that it destroyed instance {instance_id}")
        return True

    async def charges(self, since: float, until: float) -> dict[str, float]:
        """The USD that Vast has charged for each instance between two times."""
        days = json.dumps({"day": {"gte": int(since), "lte": int(until)}})
        totals = defaultdict[str, float](float)
        for row in await self._pages("charges", "/api/v0/charges/", {"select_filters": days}, "results"):
            match row:
                case {"source": str(source), "amount": int(usd) | float(usd)} if 0 <= usd < 1e9:
                    if source.startswith("instance-"):
                        totals[source.removeprefix("instance-")] += usd
        return dict(totals)

    async def host_log(self, instance_id: str) -> list[str]:
        """The last lines that the host's Docker wrote about the instance, if they come in time."""
        if not _is_id(instance_id):
            return []
        path, asked = f"/api/v0/instances/request_logs/{instance_id}/", {"tail": str(_LOG_LINES)}
        answer = await self._call("logs", "PUT", path, body={**asked, "daemon_logs": "true"})
        url = self._good(answer).body.get("result_url")
        with contextlib.suppress(TimeoutError, httpx.HTTPError, httpx.InvalidURL):
            async with asyncio.timeout(_LOG_SECONDS):
                while isinstance(url, str):
                    # The log lies on another host, which must not see the key.
                    async with self._http().stream("GET", url) as response:
                        await response.aread()
                    if response.status_code == 200:
                        return [printable(line) for line in response.text.splitlines()[-_LOG_LINES:]]
                    await asyncio.sleep(1)
        return []

    async def _pages(self, kind: str, path: str, query: Mapping[str, str], name: str) -> list[Any]:
        rows: list[Any] = []
        tokens: list[str] = []
        while len(tokens) < _MAX_PAGES:
            after = {"after_token": tokens[-1]} if tokens else {}
            answer = await self._call(kind, "GET", path, {**query, **after})
            rows += self._rows(answer, name)
            if not (token := answer.body.get("next_token")):
                return rows
            if str(token) in tokens:
                break
            tokens.append(str(token))
        raise NetworkError(f"Vast.ai's list of {name} could not be followed to its end")

    def _rows(self, answer: Answer, name: str) -> list[Any]:
        """The answer's list. An answer without one is never taken for an empty list."""
        rows = self._good(answer).body.get(name)
        if not isinstance(rows, list):
            raise NetworkError(
                f"Vast.ai's answer has no list of {name}. Is {self._url} its API? See VAST_URL"
            )
        return rows

    def _good(self, answer: Answer) -> Answer:
        if problem := answer.key_problem:
            raise InputError(problem)
        if answer.status == 429:
            raise ThrottledError(str(answer), answer.retry_after or _LONGEST_HOLD_SECONDS)
        if not answer.succeeded:
            raise NetworkError(str(answer))
        return answer

    async def _call(
        self,
        kind: str,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Mapping[str, Any] | None = None,
    ) -> Answer:
        """Send a call that is safe to repeat, again if it came too soon."""
        for _ in range(_TRIES_WHEN_THROTTLED):
            answer = await self._send(kind, method, path, query, body)
            if answer.status != 429 or answer.says("search_quota_exceeded"):
                break
        return answer

    async def _send(
        self,
        kind: str,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Mapping[str, Any] | None = None,
    ) -> Answer:
        await self.paces[kind].take_turn()
        seconds = CREATE_SECONDS if kind == "create" else CALL_SECONDS
        headers = {"Authorization": f"Bearer {self._key}"}
        try:
            async with (
                asyncio.timeout(seconds),
                self._http().stream(
                    method, self._url + path, params=query, json=body, headers=headers, timeout=_TIMEOUT
                ) as response,
            ):
                await response.aread()
        except _NEVER_SENT as error:
            raise _NotSentError(f"Vast.ai could not be reached at {self._url} ({_name(error)})") from error
        except TimeoutError as error:
            raise NetworkError(f"Vast.ai did not answer in {seconds:.0f} s") from error
        except httpx.HTTPError as error:
            raise NetworkError(f"Vast.ai's answer broke off ({_name(error)})") from error
        answer = Answer.of(response, self._key)
        if answer.status == 429 and not answer.says("search_quota_exceeded"):
            # Another process shares the account's limit, so this one waits longer than the least gap.
            self.paces[kind].hold(min(answer.retry_after or 1.5 * PACES[kind][0], _LONGEST_HOLD_SECONDS))
        return answer


def _is_id(value: object) -> bool:
    return str(value).isascii() and str(value).isdigit() and str(value) != "0"


def _name(error: Exception) -> str:
    return str(error) or type(error).__name__
