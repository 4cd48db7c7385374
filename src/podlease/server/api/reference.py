"""The OpenAPI document, and a page made from it that needs no script and no other host."""

import json
import shlex
from functools import cache
from typing import Any

from fastapi import FastAPI, Request
from fastapi.openapi.utils import get_openapi
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader
from pydantic.json_schema import models_json_schema

from podlease.jobs.spec import JobSpec
from podlease.parsing.fields import SCALAR
from podlease.server.api.job_request import Extras, PlanExtras
from podlease.server.api.reference_fields import FIELDS
from podlease.server.http.middleware import needs_token
from podlease.service.schemas import Problem

_POLICY = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"}
_SECRETS = {"type": "object", "additionalProperties": {"type": SCALAR}, "writeOnly": True}
_EXAMPLES = [
    {"run": "echo hi"},
    {"tier": "small", "simulate": {"document_text": "Buses will be free.", "goal": "Will the town agree?"}},
]


def publish(app: FastAPI) -> None:
    """Give the app its OpenAPI document, and the page at /docs."""

    @cache
    def document() -> dict[str, Any]:
        return _document(app)

    app.openapi = document  # type: ignore[method-assign]

    @app.get("/docs", include_in_schema=False)
    def page(request: Request) -> HTMLResponse:
        pages = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
        pages.filters["kind"] = _kind
        values = {
            "api": document(),
            "job_schemas": FIELDS,
            "url": shlex.quote(str(request.base_url).rstrip("/")),
        }
        return HTMLResponse(pages.get_template("reference.html").render(values), headers=_POLICY)


def _document(app: FastAPI) -> dict[str, Any]:
    """FastAPI's document, with the schemas of the bodies that the routes read themselves."""
    found = get_openapi(title=app.title, version=app.version, description=app.description, routes=app.routes)
    _, own = models_json_schema(
        [(model, "validation") for model in (JobSpec, Extras, PlanExtras, Problem)],
        ref_template="#/components/schemas/{model}",
    )
    schemas = found["components"]["schemas"]
    schemas |= own["$defs"]
    job = schemas.pop("JobSpec")
    secrets = {
        "secrets": {"anyOf": [_SECRETS, job["properties"]["secrets"]]},
        "secret_values": {"anyOf": [_SECRETS, {"type": "null"}]},
        "provider": {"type": "string"},
    }
    for name, extras in (("JobRequest", "Extras"), ("PlanRequest", "PlanExtras")):
        properties = job["properties"] | secrets | schemas.pop(extras)["properties"]
        schemas[name] = {**job, "title": name, "properties": properties, "examples": _EXAMPLES}
    _describe_fields(schemas)
    for path, methods in found["paths"].items():
        for operation in methods.values():
            operation["security"] = [{"bearer": []}] if needs_token(path) else []
            operation["summary"] = operation["summary"].capitalize()
            # FastAPI promises its own kind of 422 wherever there is a parameter, even one that can't fail.
            if "application/json" in operation["responses"].get("422", {}).get("content", ()):
                del operation["responses"]["422"]
    for unused in ("HTTPValidationError", "ValidationError"):
        schemas.pop(unused, None)
    found["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
    return found


def _describe_fields(schemas: dict[str, Any]) -> None:
    """Give each field of a job its meaning, its default and its unit."""
    for name, described in FIELDS.items():
        own = schemas[name]["properties"]
        for key, about in described.items():
            if key in own:
                unit = {"x-unit": about.unit} if about.unit else {}
                own[key] = own[key] | {"description": about.meaning, "x-default": about.default} | unit


def _kind(schema: dict[str, Any]) -> list[tuple[str, str | None]]:
    """Each form that a value may have: its words, and the name of the schema that follows them."""
    if "$ref" in schema:
        return [("", schema["$ref"].rpartition("/")[2])]
    if "anyOf" in schema:
        return list(dict.fromkeys(form for each in schema["anyOf"] for form in _kind(each)))
    if "enum" in schema:
        return [(json.dumps(value), None) for value in schema["enum"]]
    if schema.get("type") == "array":
        return [(f"list of {words}", name) for words, name in _kind(schema.get("items", {}))]
    kinds = schema.get("type", "any")
    return [(kind, None) for kind in ([kinds] if isinstance(kinds, str) else kinds)]
