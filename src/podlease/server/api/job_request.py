"""Reads the body of `POST /api/jobs`: a job file, and beside its keys a few of the API's own."""

import hashlib
import json
import math
import re
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from podlease.engines.workload import InputSample
from podlease.errors import InputError
from podlease.jobs.env_names import own_key_in
from podlease.jobs.file.errors import problems
from podlease.jobs.inputs.model_folder import ModelFolder
from podlease.jobs.inputs.pack import MAX_INPUT_BYTES
from podlease.jobs.spec import JobSpec
from podlease.jobs.sweep import env_values, plain_value
from podlease.parsing import fields, units
from podlease.parsing.yaml_reader import Keys, is_null, parse_document, with_types
from podlease.providers.registry import provider_names
from podlease.server.api.uploads import UPLOAD_ID
from podlease.server.http.problems import BodyError
from podlease.service.jobs import MAX_JOB_ID
from podlease.settings import OWN_KEYS, Settings, variable

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SECRETS_FORM = 'expected an object of each name and its value, such as {"HF_TOKEN": "..."}.'


class Extras(BaseModel):
    """The API's own keys, secrets apart."""

    upload: str | None = Field(None, pattern=f"^{UPLOAD_ID}$", description="From `POST /api/uploads`")
    resume: Annotated[int, fields.bounded(units.whole, 1, MAX_JOB_ID)] | None = Field(
        None, description="The id of an ended job, to continue from its checkpoint"
    )
    reuse: Annotated[int, fields.bounded(units.whole, 1, MAX_JOB_ID)] | None = Field(
        None, description="The id of an ended batch, whose answers to the same requests are taken"
    )
    changed: bool = Field(
        False, description="With `resume`: go on although a `run` job's files or model differ"
    )
    parameters: dict[str, Any] = Field({}, description="Values to show with the job, as `--set` gives them")
    member_uploads: list[Annotated[str, Field(pattern=f"^{UPLOAD_ID}$")] | None] = Field(
        [], description="In place of `upload`, for a sweep: the upload of each combination, in order"
    )
    job_file: str | None = Field(
        None, description="With `resume`: the job file's own path in the upload, which may differ"
    )


class PlanExtras(Extras):
    """The API's own keys for a plan. A client that packs the inputs itself need not upload them."""

    inputs_size: Annotated[int, fields.bounded(units.whole, 0, MAX_INPUT_BYTES)] | None = Field(
        None, description="In place of `upload`: the size of the archive that would be sent"
    )
    inputs_sha256: str | None = Field(None, pattern="^[0-9a-f]{64}$", description="With `inputs_size`")
    inputs_sample: InputSample | None = Field(None, description="With `inputs_size`: for the estimate")
    inputs_model: ModelFolder | None = Field(None, description="With `inputs_size`: a model that is a folder")
    inputs_digests: dict[str, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] | None = Field(
        None, description="With `inputs_size` and `resume`: each file's SHA-256, to name those that differ"
    )


@dataclass(frozen=True)
class JobRequest:
    """A request to plan or submit a job, checked: the job, the API's own keys and the secrets' values."""

    spec: JobSpec
    extras: Extras
    secrets: dict[str, str] = field(repr=False)
    provider: str | None = None

    def digest(self) -> str:
        """A digest of what a retry must repeat. It outlives the job, so no secret's value goes into it."""
        content = (self.extras.upload or "").partition("-")[2]
        said = [self.spec.model_dump(mode="json", exclude_unset=True), content, self.extras.resume]
        said += [(upload or "").partition("-")[2] for upload in self.extras.member_uploads]
        if self.extras.reuse is not None:
            said.append(self.extras.reuse)
        if self.provider is not None:
            said.append(self.provider)
        return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()


def read_job_request(body: bytes, kind: type[Extras], settings: Settings) -> JobRequest:
    """Check a body, whose own keys `kind` lists. Raises `BodyError` with every fault found."""
    data = _parse(body)
    given = {key: with_types(data.pop(key)) for key in kind.model_fields if key in data}
    secrets = _take_secrets(data)
    found: list[tuple[Keys, str]] = []
    provider = None
    try:
        provider = chosen_providers(data.pop("provider", None), settings)
    except InputError as error:
        found.append((("provider",), str(error)))
    try:
        extras = kind.model_validate(given)
    except ValidationError as error:
        found += problems(error)
    try:
        spec = JobSpec.model_validate(data)
    except ValidationError as error:
        found += problems(error)
    if found := found or _check_sweep(spec, extras) or _check_values(spec, secrets, settings):
        raise BodyError(found)
    return JobRequest(spec, extras, secrets, provider)


def chosen_providers(asked: object, settings: Settings) -> str | None:
    """The providers that a request names, with commas. None stands for all of the server's, and others are refused."""
    offered = set(provider_names(settings.provider))
    if asked is None or set(names := provider_names(str(asked))) == offered:
        return None
    if not offered.issuperset(names):
        raise InputError(
            f"provider: this server offers only {settings.provider}. Name some of those, or none."
        )
    return ",".join(names)


def _parse(body: bytes) -> dict[str, Any]:
    try:
        text = body.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BodyError([((), "The body is not UTF-8.")]) from None
    if not text.lstrip().startswith("{"):
        raise BodyError([((), 'The body must be a job as a JSON object, such as {"run": "echo hi"}.')])
    data: dict[str, Any] = parse_document(text, "body.json").data
    return data


def _take_secrets(data: dict[str, Any]) -> dict[str, str]:
    """Take the secrets' values out of `data`, and leave their names.

    No message here quotes what was sent, since any of it may be a secret.
    """
    values: dict[str, str] = {}
    named = data.pop("secrets", None)
    sent = {"secret_values": data.pop("secret_values", None)}
    if isinstance(named, dict):
        sent["secrets"], named = named, None
    for key, mapping in sent.items():
        if is_null(mapping):
            continue
        if not isinstance(mapping, dict) or any(
            not isinstance(value, str) or is_null(value) for value in mapping.values()
        ):
            raise BodyError([((key,), f"{key}: {_SECRETS_FORM}")])
        values |= {name: str(value) for name, value in mapping.items()}
    try:
        names = [*([] if is_null(named) else fields.items(named, split=r"[,\s]")), *values]
    except ValueError as error:
        raise BodyError([(("secrets",), f"secrets: {error}.")]) from None
    if not all(isinstance(name, str) and _NAME.fullmatch(name) for name in names):
        raise BodyError([(("secrets",), f"secrets: a name has only letters, digits and _; {_SECRETS_FORM}")])
    if names:
        data["secrets"] = list(dict.fromkeys(names))
    return values


def _check_sweep(spec: JobSpec, extras: Extras) -> list[tuple[Keys, str]]:
    count = math.prod(map(len, spec.sweep.values())) if spec.sweep else 0
    if len(extras.member_uploads) not in (0, count):
        return [(("member_uploads",), f"member_uploads: expected one for each of the {count} combinations.")]
    try:
        plain_value(extras.parameters)
    except ValueError as error:
        return [(("parameters",), f"parameters: {error}.")]
    return []


def _check_values(spec: JobSpec, secrets: dict[str, str], settings: Settings) -> list[tuple[Keys, str]]:
    """The faults of secrets that lack a usable value, and of values that are the server's own keys."""
    own = {variable(name): str(value) for name, value in settings if value and variable(name) in OWN_KEYS}
    never = "holds the value of {}, one of podlease's own keys, which never go to a pod. Use another key."
    found: list[tuple[Keys, str]] = [
        (("env", name), f"env.{name}: {never.format(key)}")
        for name, value in spec.env.items()
        if (key := own_key_in(value, own))
    ]
    for text in env_values(spec.sweep):
        if key := own_key_in(text, own):
            found.append((("sweep",), f"sweep: {never.format(key)}"))
    for index, name in enumerate(spec.secrets):
        value, fault = secrets.get(name, ""), None
        if not value.strip():
            fault = f"came with no value, and the server never lends its own: {_SECRETS_FORM}"
        elif key := own_key_in(value, own):
            fault = never.format(key)
        else:
            try:
                fields.exact_text(value)
            except ValueError as error:
                fault = f"{error}."
        if fault:
            # What is not written like a variable may be a key, pasted in place of its name.
            shown = name if re.fullmatch(r"[A-Z]*(?:_[A-Z0-9]*)*", name) else f"entry {index + 1}"
            found.append((("secrets", index), f"secrets: {shown} {fault}"))
    return found
