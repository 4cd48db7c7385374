"""The public surface of a release, kept in tests/compatibility/RELEASE/surface.json.

To record one, from tests/: `python -m support.surface RELEASE`. A recording is never rewritten.

A surface maps the path of each public thing, such as `podlease > Client > run > out`, to facts about it.
It holds only what a user's program can depend on: no annotation, module path or schema name. When internals
move, change how this module finds things, and leave the recordings as they are.
"""

import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import json
import re
import subprocess
import sys
import tempfile
import typing
from pathlib import Path

import pydantic
import typer
from fastapi.routing import iter_route_contexts
from support.cli import Cli
from support.engines import TINY
from support.formats import FORMATS, renting
from support.isolation import isolate
from support.minio import running_minio
from support.server import idle_server

import podlease
from podlease.cli import app as command_line
from podlease.server.app import create_app
from podlease.settings import Settings, variable
from podlease.testing import Host

COMPATIBILITY = Path(__file__).parents[1] / "compatibility"
MODULES = ("podlease", "podlease.market", "podlease.providers", "podlease.testing")
STEP = " > "

_PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__aiter__", "__call__")
# Arguments that make an instance, for the classes that set public attributes in their constructors.
_SAMPLES = {
    "CommandError": (1, "output"),
    "JobError": ("reason", "message"),
    "HostError": ("reason", "message"),
    "LocalProvider": (),
    "Emulator": (),
}
# These hand out objects whose classes are not exported, and whose attributes users read all the same.
_HANDED_OUT = ("pods", "history", "calls", "fail")


def breaks(then, now):
    """Each way in which a program written against the surface `then` could fail on the surface `now`.

    Every recorded thing must remain, and every fact about it must hold. A list of facts may grow. Nothing
    may become `required`, except within something that is itself new.
    """
    found = []
    for path, facts in then.items():
        if path not in now:
            found.append(f"{path} is gone")
            continue
        for name, was in facts.items():
            value = now[path].get(name, "absent")
            both_lists = name != "default" and isinstance(was, list) and isinstance(value, list)
            holds = all(each in value for each in was) if both_lists else value == was
            if not holds and name != "required":
                found.append(f"{path}: {name} was {was!r}, and is {value!r}")
    for path, facts in now.items():
        newly_required = facts.get("required") and not then.get(path, {}).get("required")
        if newly_required and path.rpartition(STEP)[0] in then:
            found.append(f"{path} is now required")
    return found


def _at(*steps):
    return STEP.join(map(str, steps))


def _flags(**flags):
    return {name: True for name, value in flags.items() if value}


def _default(value):
    """A default that is a plain value. Any other, such as a catalog, is free to change."""
    if isinstance(value, str) and value == sys.executable:
        return {}
    if value is None or isinstance(value, bool | int | float | str):
        return {"default": value}
    return {"default": []} if isinstance(value, list | tuple) and not value else {}


def _parts(annotation):
    """An annotation, and all that is nested in it."""
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)


def _choices(annotation):
    literals = [part for part in _parts(annotation) if typing.get_origin(part) is typing.Literal]
    return {"choices": [value for part in literals for value in typing.get_args(part)]} if literals else {}


def _is_ours(thing):
    return inspect.isclass(thing) and thing.__module__.partition(".")[0] not in (
        *sys.stdlib_module_names,
        "pydantic",
    )


# Python


def _parameters(path, function, skip=0):
    for position, parameter in enumerate(list(inspect.signature(function).parameters.values())[skip:]):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield _at(path, "*" if parameter.kind is parameter.VAR_POSITIONAL else "**"), {}
            continue
        facts = _flags(
            keyword=parameter.kind is not parameter.POSITIONAL_ONLY,
            required=parameter.default is parameter.empty,
        )
        if parameter.kind is not parameter.KEYWORD_ONLY:
            facts["position"] = position
        yield _at(path, parameter.name), facts | _default(parameter.default)


def _function(path, function, skip=0):
    inner = inspect.unwrap(function)
    facts = {
        "kind": "function",
        "async": inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner),
    }
    # An abstract method is one that every subclass is required to write.
    yield path, facts | _flags(required=getattr(function, "__isabstractmethod__", False))
    yield from _parameters(path, function, skip)


def _fields(cls):
    if issubclass(cls, pydantic.BaseModel):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    if dataclasses.is_dataclass(cls):
        return {field.name: field.type for field in dataclasses.fields(cls)}
    return {}


def _members(path, cls):
    fields = _fields(cls)
    for name, annotation in fields.items():
        yield _at(path, name), {"kind": "attribute"} | _choices(annotation)
        for part in _parts(annotation):
            if _is_ours(part) and issubclass(part, pydantic.BaseModel):
                yield from _members(_at(path, name), part)
    own = {name for base in cls.__mro__ if _is_ours(base) for name in vars(base)}
    abstract = getattr(cls, "__abstractmethods__", ())
    for name in sorted(own - set(fields) - {"model_config", "model_post_init"}):
        if name.startswith("_") and name not in _PROTOCOLS and name not in abstract:
            continue
        member = inspect.getattr_static(cls, name)
        if isinstance(member, classmethod | staticmethod):
            yield from _function(_at(path, name), getattr(cls, name))
        elif inspect.isfunction(member):
            yield from _function(_at(path, name), member, skip=1)
        else:
            value = _default(member.value if isinstance(member, enum.Enum) else member)
            yield _at(path, name), {"kind": "attribute"} | value | _flags(required=name in abstract)


def _handed_out(path, cls):
    for name in _HANDED_OUT:
        member = inspect.getattr_static(cls, name, None)
        function = member.fget if isinstance(member, property) else member
        if not inspect.isfunction(function):
            continue
        for part in filter(_is_ours, _parts(typing.get_type_hints(function).get("return"))):
            for attribute in {*_fields(part), *dir(part)}:
                if not attribute.startswith("_"):
                    yield _at(path, name, "(result)", attribute), {}


def class_surface(path, cls, exported=()):
    """A class's constructor, members, and those of its bases that a user can name."""
    names = {each: name for name, each in dict(exported).items() if inspect.isclass(each)}
    bases = [
        names.get(base, base.__name__)
        for base in cls.__mro__[1:]
        if base in names or (not _is_ours(base) and base.__name__ not in ("object", "ABC", "Generic"))
    ]
    found = {path: {"kind": "class", "bases": bases}, _at(path, "()"): {}}
    with contextlib.suppress(ValueError):  # a built-in exception's constructor has no signature
        found.update(_parameters(_at(path, "()"), cls))
    found.update(_members(path, cls))
    found.update(_handed_out(path, cls))
    return found


def python_surface():
    """What the public modules export."""
    modules = {name: importlib.import_module(name) for name in MODULES}
    exported = {name: getattr(module, name) for module in modules.values() for name in module.__all__}
    found = {}
    for module_name, module in modules.items():
        found[module_name] = {}
        for name in module.__all__:
            path, thing = _at(module_name, name), getattr(module, name)
            if inspect.isclass(thing):
                found |= class_surface(path, thing, exported)
            elif callable(thing):
                found.update(_function(path, thing))
            else:
                found[path] = {}
            if name in _SAMPLES:
                for attribute in dir(thing(*_SAMPLES[name])):
                    if not attribute.startswith("_") and not hasattr(thing, attribute):
                        found[_at(path, attribute)] = {"kind": "attribute"}
    return found


# Commands, settings and the job file


def _command(path, command):
    yield path, {}
    arguments = [each for each in command.params if not each.opts[0].startswith("-")]
    for parameter in command.params:
        facts = _flags(required=parameter.required, many=parameter.multiple or parameter.nargs == -1)
        facts |= _default(parameter.default) | _choices(parameter.type_descriptor.annotation)
        if parameter in arguments:
            yield _at(path, f"argument {arguments.index(parameter) + 1}"), facts
        else:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield _at(path, flag), facts | {"takes_value": not parameter.is_flag}
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _command(_at(path, name), subcommand)


def command_surface():
    """The commands, arguments and flags of `podlease` and of `python -m podlease.testing`."""
    found = dict(_command("podlease", typer.main.get_command(command_line)))
    emulator = "python -m podlease.testing"
    said = subprocess.run(
        [sys.executable, *emulator.split()[1:], "--help"], capture_output=True, text=True, check=True
    )
    usage = " ".join(re.sub(r"\x1b\[[\d;]*m", "", said.stdout).partition("\n\n")[0].split())
    found[emulator] = {}
    for bracket, flag, value in re.findall(r"(\[?)(--[\w-]+)( [A-Z{])?", usage):
        found[_at(emulator, flag)] = {"takes_value": bool(value)} | _flags(required=not bracket)
    return found


def settings_surface():
    """The environment variables."""
    found = {"environment": {}}
    for name, field in Settings.model_fields.items():
        facts = _flags(required=field.is_required()) | _default(field.default)
        found[_at("environment", variable(name))] = facts
    return found


def _alternatives(schema, document):
    if "$ref" in schema:
        yield from _alternatives(
            functools.reduce(dict.get, schema["$ref"].split("/")[1:], document), document
        )
    yield schema
    for word in ("anyOf", "allOf", "oneOf"):
        for each in schema.get(word, ()):
            # `oneOf` also says which keys exclude each other, and that makes none of them required.
            if word != "oneOf" or "type" in each or "$ref" in each:
                yield from _alternatives(each, document)


def schema_keys(path, schema, document, *, sent, facts=None):
    """The key paths of a JSON schema. `sent` says whether the user writes such a document, or reads it."""
    forms = list(_alternatives(schema, document))
    choices = [
        value for form in forms for value in form.get("enum", [form["const"]] if "const" in form else [])
    ]
    found = {path: (facts or {}) | ({"choices": choices} if choices else {})}
    for form in forms:
        for key, inner in form.get("properties", {}).items():
            needed = _flags(**{"required" if sent else "always": key in form.get("required", ())})
            found |= schema_keys(_at(path, key), inner, document, sent=sent, facts=needed)
        for word, step in (("items", "[]"), ("additionalProperties", "*")):
            if isinstance(form.get(word), dict):
                found |= schema_keys(_at(path, step), form[word], document, sent=sent)
    return found


def job_file_surface():
    """The keys of a job file."""
    schema = podlease.JobSpec.model_json_schema()
    return schema_keys("job file", schema, schema, sent=True)


# HTTP


def _route_name(method, path):
    """The names of a path's parameters are never sent, so they are left out."""
    return f"{method} {re.sub(r'{[^}]*}', '{}', path)}"


def _operation(path, operation, document):
    found = {path: {}}
    for parameter in operation.get("parameters", ()):
        if parameter["in"] != "path":
            facts = _flags(required=parameter.get("required"))
            if "default" in parameter["schema"]:
                facts |= _default(parameter["schema"]["default"])
            where = _at(path, f"{parameter['in']} {parameter['name']}")
            found |= schema_keys(where, parameter["schema"], document, sent=True, facts=facts)
    bodies = {"request": operation.get("requestBody")} | {
        f"response {status}": response for status, response in operation["responses"].items()
    }
    for name, body in bodies.items():
        if body is not None:
            found[_at(path, name)] = _flags(required=body.get("required"))
            for media, content in body.get("content", {}).items():
                schema = content.get("schema", {})
                found |= schema_keys(_at(path, name, media), schema, document, sent=name == "request")
    return found


def _page_parameters(path, dependant):
    for place in ("query", "header", "body"):
        for field in getattr(dependant, f"{place}_params"):
            facts = _flags(required=field.field_info.is_required()) | _choices(field.field_info.annotation)
            yield _at(path, f"{place} {field.alias}"), facts
    for inner in dependant.dependencies:
        yield from _page_parameters(path, inner)


def http_surface():
    """The API as its OpenAPI document gives it, the routes that the document leaves out, and the metrics."""
    with tempfile.TemporaryDirectory() as home:
        # A home with jobs in it, since a metric is only there once it has something to count.
        (Path(home) / "podlease.db").write_bytes((FORMATS / "0.1.0/home/podlease.db").read_bytes())
        with idle_server(Settings(home=home)) as server:
            document = server.http.get("/openapi.json").raise_for_status().json()
            metrics = server.http.get("/metrics").raise_for_status().text
            routes = list(iter_route_contexts(create_app(server.state).routes))
    found = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            found |= _operation(_route_name(method.upper(), path), operation, document)
    for route in routes:
        for method in route.methods or ():
            if (name := _route_name(method, route.path)) not in found:
                found[name] = {}
                if hasattr(route, "dependant"):
                    found.update(_page_parameters(name, route.dependant))
    for name, kind in re.findall(r"^# TYPE (\S+) (\S+)$", metrics, re.MULTILINE):
        found[_at("GET /metrics", name)] = {"kind": kind}
    for name, labels in re.findall(r"^(\w+){(.*)}", metrics, re.MULTILINE):
        found |= {_at("GET /metrics", name, label): {} for label in re.findall(r'(\w+)="', labels)}
    return found


# What commands print with --json


def document_keys(path, value):
    """The key paths of a JSON document."""
    found = {path: {}}
    # What a pod measured depends on the machine that played it.
    if isinstance(value, dict) and not path.endswith(_at("", "measured")):
        for key, inner in value.items():
            found |= document_keys(_at(path, key), inner)
    elif isinstance(value, list):
        for inner in value:
            found |= document_keys(_at(path, "[]"), inner)
    return found


def _print_everything(cli, runpod, bucket):
    """Run every command that takes --json. Gives the name of each, with a document that it printed."""

    def together(*lines, env=None):
        started = [(line, cli.start(*line.replace(":", "").split(), "--json", env=env)) for line in lines]
        return [(line.partition(":")[0], each.result(None).json) for line, each in started]

    gate = cli.folder / "gate"
    script = f"echo hello | tee $PODLEASE_OUTPUT_DIR/a.txt; until [ -e {gate} ]; do sleep 0.05; done"
    run = cli.start("run", cli.job(run=script), "--json")
    cli.job("offer.yaml", properties={"cores": 4}, constraints="()")
    for cores in (2, 8):
        cli.job(f"{cores}.yaml", properties={"user": "me"}, constraints=f"(cores>={cores})")
    (cli.folder / "gpu.xml").write_bytes((COMPATIBILITY.parent / "shared/two-gpus.xml").read_bytes())
    yield from together(
        "init: run --dir new",
        "probe: --from gpu.xml",
        "match: --offer offer.yaml --demand 2.yaml",
        "match: --offer offer.yaml --demand 8.yaml",
    )
    run.says("hello")
    yield "exec", cli("exec", 1, "--json", "--", "true").json
    gate.touch()
    yield "run", run.result().json

    # A job that ended and left its pod behind, and a stranger's pod, give `reap` something to report.
    runpod.faults.next_hosts.append(Host(proxy="down"))
    left = cli.start("run", "job.yaml")
    yield from together("status: 1", "jobs", "logs: 1", "attach: 1 --out again", "fetch: 1 --out fetched")
    left.says("rented pod")
    left.kill()
    with cli.database() as database, database:
        database.execute("UPDATE jobs SET status = 'failed' WHERE id = 2")
    runpod.add_foreign_pod("fishcloud-sim-j99")
    yield from together("reap: --dry-run --any-owner", "cancel: 1", "costs", "tiers", "doctor")
    yield from together("plan: job.yaml", "offers", "tiers set: large max_rounds=9")
    yield from together(f"weights push: {TINY}", "tiers delete: medium", env=bucket)
    yield from together("weights list", env=bucket)
    yield from together("users add: ada --monthly-budget 5", f"endpoint: {TINY} --idle 1s --detach")
    yield from together("users", "users list", "users set: ada --max-pods 2", "users rotate: ada")
    yield from together("users remove: ada", "prune: --older-than 1s --dry-run", "cancel: 3")
    yield from together("rm: 1")


def output_surface():
    """The keys that commands print with --json, when they run on the emulator."""
    found = {}
    with (
        tempfile.TemporaryDirectory() as scratch,
        running_minio() as minio,
        contextlib.closing(Cli(Path(scratch))) as cli,
        renting(cli, Path(scratch)) as runpod,
    ):
        for name, document in _print_everything(cli, runpod, minio.new_bucket()):
            found |= document_keys(name, document)
    return found


PARTS = {
    "python": python_surface,
    "commands": command_surface,
    "settings": settings_surface,
    "job_file": job_file_surface,
    "http": http_surface,
    "json_output": output_surface,
}


def record(target):
    parts = []
    for name, read in PARTS.items():
        lines = [f"  {json.dumps(path)}: {json.dumps(facts)}" for path, facts in sorted(read().items())]
        parts.append(f' "{name}": {{\n' + ",\n".join(lines) + "\n }")
    target.mkdir(exist_ok=True)
    with (target / "surface.json").open("x") as file:  # a recording is never rewritten
        file.write("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    isolate()
    record(COMPATIBILITY / sys.argv[1])
