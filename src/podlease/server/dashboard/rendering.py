"""Templates, and the headers that every page goes out with. All that a template prints is escaped."""

import shlex
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

import jinja2
from fastapi import Response

from podlease.service.job_log import as_on_a_terminal
from podlease.shared import formatting
from podlease.shared.messages import VERSION

# The version is in the address, so that no browser keeps an earlier release's files.
STATIC = f"/static/{VERSION}"
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
PHASE_NAMES = {
    "boot": "Boot",
    "weights": "Weights",
    "model": "Model start",
    "setup": "Upload and set-up",
    "run": "Run",
    "debug": "Waiting after a failure",
    "collect": "Collect and release",
    "overdue": "Overdue deletion",
}


def _address(path: str, anchor: str, **query: object) -> str:
    """The address of a place on a page. Values that are empty are left out of its query."""
    given = urlencode({name: value for name, value in query.items() if value})
    return f"{path}?{given}#{anchor}" if given else f"{path}#{anchor}"


def _moment(at: datetime | float, pattern: str = "%Y-%m-%d %H:%M") -> str:
    return (at if isinstance(at, datetime) else datetime.fromtimestamp(at, UTC)).strftime(pattern)


def _percent(part: float, whole: float) -> str:
    return f"{min(100.0, 100 * part / whole) if whole > 0 else 0:.3f}%"


def _count(number: int, noun: str = "") -> str:
    if not noun:
        return f"{number:,}"
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(phase_names=PHASE_NAMES, static=STATIC, address=_address)
_templates.filters.update(
    dollars=formatting.dollars,
    duration=lambda seconds: formatting.duration(max(0, seconds)),
    size=formatting.size,
    moment=_moment,
    percent=_percent,
    counted=_count,
    parameters=formatting.parameters_text,
    terminal=as_on_a_terminal,
    shell=shlex.quote,
)


def render(template: str, status: int = 200, /, **values: Any) -> Response:
    # A pod's text may hold half of a Unicode character.
    page = _templates.get_template(template).render(values).encode(errors="replace")
    return Response(page, status, HEADERS, "text/html")
