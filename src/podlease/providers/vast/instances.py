"""Reads the rows of Vast's list of instances. Only a row's id is required, so one odd row hides no other."""

import contextlib
import re
from typing import Any

import httpx

from podlease.errors import NetworkError
from podlease.leasing.instance import LEASE_VARIABLE, GPUInstance
from podlease.providers.vast.answers import printable
from podlease.providers.vast.gpu_names import GPU_TYPE_OF
from podlease.shared.messages import AGENT_PORT

_HOST_FAILED = re.compile(r"OCI runtime create failed|failed to inject CDI devices")


def label_for(name: str, lease_id: str) -> str:
    """The lease's id is in the label and in the environment, so the instance is found if either is lost."""
    return f"{name} {lease_id}"


def country_of(geolocation: str | None) -> str | None:
    """The country's code, which follows the last comma of `Montana, US`."""
    return (geolocation or "").rpartition(",")[2].strip().upper() or None


def read_instance(row: Any, provider: str) -> GPUInstance:
    if not isinstance(row, dict) or not isinstance(row.get("id"), int | str):
        raise NetworkError("Vast.ai's list of instances has a row without an id")
    label = text(row, "label")
    labelled = re.fullmatch(r"(.*) ([0-9a-f]{32})", label)
    url, status, price = _agent_url(row), _status(row), row.get("dph_total")
    return GPUInstance(
        str(row["id"]),
        provider,
        GPU_TYPE_OF.get(text(row, "gpu_name"), text(row, "gpu_name")),
        ip_address=url.host if url and status == "running" else None,
        status=status,
        name=labelled[1] if labelled else label,
        lease_id=_lease_in_env(row) or (labelled[2] if labelled else None),
        url=str(url or ""),
        price_per_hour=price if isinstance(price, int | float) and 0 <= price < 1e6 else 0.0,
        data_center=text(row, "geolocation").lstrip(", ") or None,
    )


def text(row: dict[str, Any], name: str) -> str:
    value = row.get(name)
    return printable(value) if isinstance(value, str) else ""


def _lease_in_env(row: dict[str, Any]) -> str | None:
    with contextlib.suppress(TypeError, ValueError, LookupError, AttributeError):
        return str(dict(row["extra_env"])[LEASE_VARIABLE].strip())
    return None


def _agent_url(row: dict[str, Any]) -> httpx.URL | None:
    """The address of the agent's port, which Vast maps only once the container runs."""
    with contextlib.suppress(TypeError, ValueError, LookupError, httpx.InvalidURL):
        host, port = text(row, "public_ipaddr"), int(row["ports"][f"{AGENT_PORT}/tcp"][0]["HostPort"])
        if re.fullmatch(r"[\w.:-]+", host) and 0 < port < 65536:
            return httpx.URL(scheme="https", host=host, port=port)
    return None


def _status(row: dict[str, Any]) -> str:
    actual, intended = text(row, "actual_status"), text(row, "intended_status")
    # `actual_status` is about a minute late, and can say `loading` for ever of an instance that won't start.
    if intended == "stopped" and text(row, "next_state") != "running":
        return "stopped"
    if actual in ("exited", "stopped"):
        return "unresponsive" if intended == "running" else "stopped"
    if actual in ("offline", "unknown"):
        return "unresponsive"
    if actual == "running":
        return "running"
    return "error" if _HOST_FAILED.search(text(row, "status_msg")) else "provisioning"
