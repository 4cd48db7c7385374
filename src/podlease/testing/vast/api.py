"""The routes of the emulated Vast.ai API."""

import json
from collections.abc import Sequence
from typing import Any

import httpx

from podlease.testing.machines.api import ApiCall, EmulatedApi, Route
from podlease.testing.machines.faults import Call, Failure
from podlease.testing.machines.fleet import Fleet
from podlease.testing.machines.pods import Pod, Rental
from podlease.testing.vast.contracts import Contract
from podlease.testing.vast.limits import Limits
from podlease.testing.vast.machines import Machine, search
from podlease.testing.vast.traps import Traps

CHARGE_LAG_SECONDS = 60
_MAX_ENV_BYTES = 32 * 1024
_MAX_CHARACTERS = {"image": 1024, "label": 256, "onstart": 16_384, "args": 16_384}
_ON_AN_INSTANCE: dict[str, Call] = {"GET": "get", "PUT": "action", "DELETE": "delete"}


class Api(EmulatedApi):
    """Vast's API for one account."""

    def __init__(self, fleet: Fleet, key: str, url: str, machines: Sequence[Machine], traps: Traps) -> None:
        super().__init__(fleet, key)
        self._url, self._traps = url, traps
        self.machines, self.limits = list(machines), Limits(traps)
        self.contracts: dict[str, Contract] = {}
        # The ids of the machines that other renters hold.
        self.held_by_others: set[int] = set()

    def route(self, request: httpx.Request) -> Route:
        match request.method, request.url.path.strip("/").split("/"):
            case "POST", ["api", "v0", "bundles"]:
                return Route("catalog")
            case "PUT", ["api", "v0", "asks", ask]:
                return Route("create", ask)
            case "GET", ["api", "v0" | "v1", "instances"]:
                return Route("list")
            case "GET" | "PUT" | "DELETE", ["api", "v0", "instances", pod_id]:
                return Route(_ON_AN_INSTANCE[request.method], pod_id)
            case ("PUT", ["api", "v0", "instances", "request_logs", pod_id]) | ("GET", ["logs", pod_id]):
                return Route("logs", pod_id)
            case "GET", ["api", "v0", "charges"]:
                return Route("billing")
        return Route(None)

    def error(self, status: int, message: str, code: str | None = None) -> httpx.Response:
        return httpx.Response(
            status, json={"success": False, "msg": message} | ({"error": code} if code else {})
        )

    async def respond(self, call: ApiCall, failure: Failure | None) -> httpx.Response:
        url = call.request.url
        if not url.path.endswith("/"):
            return httpx.Response(308, headers={"Location": str(url.copy_with(path=f"{url.path}/"))})
        if call.call == "catalog":  # A search needs no key.
            call.caller = call.caller or "account"
        elif call.caller is None:
            return self.error(404, "Invalid user key", "auth_error")
        elif call.caller == "account" and self._traps.two_factor:
            return self.error(401, "This action needs a session with Two Factor Authentication.")
        return self.limits.too_soon(call) or await super().respond(call, failure)

    def carry_out(self, asked: ApiCall, late: float) -> httpx.Response:
        try:
            return self._carry_out(asked, json.loads(asked.request.content or "{}"), late)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            return self.error(400, f"Invalid arguments: {error!r}", "invalid_args")

    def _carry_out(self, asked: ApiCall, body: dict[str, Any], late: float) -> httpx.Response:
        url, now = asked.request.url, self.fleet.world.now()
        match asked.call:
            case None:
                return self.error(404, "There is no such route.")
            case "catalog":
                claims = self.fleet.faults.catalog_claims_stock
                free = [each for each in self.machines if self._is_free(each, sold_out_too=claims)]
                return self.limits.search_answer(search(free, body), body.get("limit", 64), now)
            case "create":
                return self._create(int(asked.target or 0), body, late)
            case "list" if "/v0/" in url.path:
                return self.error(410, "Use /api/v1/instances/.", "deprecated_endpoint")
            case "list":
                return self._page("instances", [pod.document() for pod in self.fleet.visible()], url.params)
            case "billing":
                return self._page(
                    "results", self._charges(json.loads(url.params["select_filters"])), url.params
                )
        pod = next((pod for pod in self.fleet.visible() if pod.id == asked.target), None)
        if asked.call == "get":
            return httpx.Response(200, json={"instances": pod and pod.document()})
        if pod is None:
            return self.error(404, f"Instance {asked.target} not found.", "no_such_instance")
        if asked.call == "logs":
            return httpx.Response(200, json={"success": True, "result_url": f"{self._url}/logs/{pod.id}"})
        if asked.call == "delete":
            self.fleet.delete(pod, asked.caller or "account")
        elif body["state"] == "stopped" and pod.billing:
            self.fleet.stop(pod)
        return httpx.Response(200, json={"success": True})

    def _page(self, name: str, rows: list[dict[str, Any]], query: httpx.QueryParams) -> httpx.Response:
        size = min(int(query.get("limit", 25)), self._traps.page_size)
        later = [row for row in rows if row["id"] > int(query.get("after_token", 0))]
        token = str(later[size - 1]["id"]) if len(later) > size else None
        return httpx.Response(200, json={"success": True, name: later[:size], "next_token": token})

    def _charges(self, filters: dict[str, Any]) -> list[dict[str, Any]]:
        since, shown_until = filters["day"]["gte"], self.fleet.world.now() - CHARGE_LAG_SECONDS
        return [
            {
                "id": int(pod.id),
                "source": f"instance-{pod.id}",
                "amount": round(contract.bill(pod, shown_until), 3),
            }
            for pod in self.fleet.all.values()
            if (contract := self.contracts.get(pod.id))
            and pod.created_at <= min(shown_until, filters["day"]["lte"])
            and (pod.deleted_at or since) >= since
        ]

    def _tenant(self, machine: Machine) -> Pod | None:
        ours = (pod for pod in self.fleet.live.values() if pod.id in self.contracts and pod.billing)
        return next((pod for pod in ours if self.contracts[pod.id].machine is machine), None)

    def _is_free(self, machine: Machine, *, sold_out_too: bool = False) -> bool:
        in_stock = sold_out_too or self.fleet.faults.in_stock(machine.gpu.id, machine.cloud)
        return in_stock and machine.id not in self.held_by_others and self._tenant(machine) is None

    def _create(self, ask: int, body: dict[str, Any], late: float) -> httpx.Response:
        _check_create(body)
        traps, bid = self._traps, body.get("price")
        if self.fleet.faults.no_balance:
            return self.error(400, "The account has too little credit.", "insufficient_credit")
        machine = next((each for each in self.machines if ask in each.asks), None)
        if machine is not None and self._tenant(machine) is not None:
            return self.error(400, "GPU conflict: an instance of this account has these GPUs.")
        if machine is None or (not self._is_free(machine) and body.get("cancel_unavail")):
            return self.error(400, f"no_such_ask: offer {ask} is not available.", "invalid_args")
        count = machine.asks[ask]
        price = machine.price * count if bid is None else bid
        if traps.spend_limit is not None and price > traps.spend_limit:
            return self.error(400, "The account may not spend so fast yet.", "spend_rate_limit")
        rental, too_low = _rental(machine, count, price, body), price < machine.min_bid(count)
        if too_low or not self._is_free(machine) or traps.stopped_creates > 0:
            traps.stopped_creates = max(0, traps.stopped_creates - 1)
            pod = self.fleet.add(rental, self.fleet.faults.take_host())
            self.fleet.stop(pod)
        else:
            pod = self.fleet.rent(rental, late=late)
        has_port, traffic_gb = "-p 5000:5000" in body["env"], traps.download_gb + traps.upload_gb
        self.contracts[pod.id] = Contract(machine, body["disk"], bid is not None, has_port, False, traffic_gb)
        if traps.false_failures > 0:
            traps.false_failures -= 1
            return httpx.Response(200, json={"success": False})
        made = {"success": pod.billing, "new_contract": int(pod.id), "instance_api_key": pod.key}
        return httpx.Response(200, json=made)


def _check_create(body: dict[str, Any]) -> None:
    if not isinstance(body["env"], dict) or len(json.dumps(body["env"])) > _MAX_ENV_BYTES:
        raise ValueError(f"env must be an object of {_MAX_ENV_BYTES} bytes at most")
    for name, most in _MAX_CHARACTERS.items():
        if len("".join(body.get(name, ""))) > most:
            raise ValueError(f"{name} has over {most} characters")
    if body["disk"] < 8:
        raise ValueError("disk must be 8 or more")


def _rental(machine: Machine, count: int, price: float, body: dict[str, Any]) -> Rental:
    # Under any other run type, Vast's own entrypoint takes the place of the one that was asked for.
    runs_args = body.get("runtype") == "args"
    return Rental(
        name=body.get("label", ""),
        image=body["image"],
        env={name: value for name, value in body["env"].items() if name[0] != "-" and "\n" not in value},
        command=[body["onstart"], *body.get("args", [])] if runs_args else ["sleep", "86400"],
        gpu=machine.gpu,
        count=count,
        cloud=machine.cloud,
        data_center=machine.geolocation or "",
        cuda=str(machine.cuda),
        list_price=price,
        request=body,
    )
