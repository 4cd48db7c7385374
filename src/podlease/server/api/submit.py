"""Uploads, plans and new jobs."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from fastapi.concurrency import run_in_threadpool

from podlease.engines.inputs import RequestSizes
from podlease.errors import InputError, MissingRoutingError, NotFoundError
from podlease.jobs.file.load import JobFile, Places
from podlease.jobs.inputs.pack import Inputs
from podlease.jobs.inputs.pinned import reads_locations
from podlease.jobs.views import Job
from podlease.lifecycle.planning.plan import Plan
from podlease.parsing.yaml_reader import Keys
from podlease.server.api.job_request import Extras, JobRequest, PlanExtras, read_job_request
from podlease.server.api.packing import pack_request
from podlease.server.api.uploads import UploadStore
from podlease.server.http.downloads import OCTETS
from podlease.server.http.problems import BodyError, documented
from podlease.server.state import Jobs, ServerState, State
from podlease.service.jobs import JobService
from podlease.service.runner import Idempotency
from podlease.service.schemas import Offers, PlanView, Upload, pointer_to
from podlease.storage.folder import disk_errors

router = APIRouter(responses=documented(413, 422))

IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        pattern=r"^[ -~]{1,200}$",
        description="A request that repeats a key gets that key's job, and starts no other",
    ),
]


class _Pointers(Places):
    """Names a field's place by its JSON pointer, which a client turns back into a line of its own file."""

    def where(self, keys: Keys) -> str:
        return pointer_to(keys)


def _body(kind: str, schema: dict[str, str]) -> dict[str, Any]:
    """The OpenAPI entry for a body that its route reads itself, so that FastAPI can't tell its shape."""
    return {"requestBody": {"required": True, "content": {kind: {"schema": schema}}}}


@router.post(
    "/uploads",
    status_code=201,
    openapi_extra=_body(OCTETS, {"type": "string", "format": "binary"}),
)
async def upload_files(request: Request, state: State, service: Jobs) -> Upload:
    """The body is an uncompressed tar of regular files and folders. Any number of your jobs can use it."""
    return await UploadStore(state).add(service.principal, request.stream())


@router.post(
    "/plans",
    responses=documented(403, 500),
    openapi_extra=_body("application/json", {"$ref": "#/components/schemas/PlanRequest"}),
)
async def plan_a_job(request: Request, state: State, service: Jobs) -> PlanView:
    """Checks a job and ranks the offers for it. Nothing is stored or rented."""
    asked = await _read(request, state, PlanExtras)
    extras = asked.extras
    if isinstance(extras, PlanExtras) and extras.upload is None and extras.inputs_size is not None:
        inputs = Inputs(
            extras.inputs_sha256,
            extras.inputs_size,
            [],
            [],
            None,
            digests=extras.inputs_digests,
            sample=extras.inputs_sample,
            model=extras.inputs_model,
            request_sizes=RequestSizes.of_sample(extras.inputs_sample),
        )
        plan = await _plan(service, asked, inputs, packed=None)
    else:
        async with UploadStore(state).scratch() as scratch:
            packed = scratch / "inputs.tar"
            inputs = await _pack(state, service, asked, packed)
            plan = await _plan(service, asked, inputs, packed)
    return PlanView(
        provider=plan.provider,
        brief=plan.definition,
        ranking=Offers.of(plan.ranking),
        # A client has the notes on an input that it packed itself.
        notes=[*inputs.notes, *plan.notes] if reads_locations(_job_file(asked)) else plan.notes,
        worst_case_usd=round(plan.worst_case_usd, 4),
        estimate=plan.estimate,
        estimates=[plan.estimate_for(offer) for offer in plan.ranking.accepted],
        warnings=plan.warnings,
        suggestions=plan.suggestions,
    )


@router.post(
    "/jobs",
    status_code=201,
    responses=documented(403, 500),
    openapi_extra=_body("application/json", {"$ref": "#/components/schemas/JobRequest"}),
)
async def submit_a_job(
    request: Request, response: Response, state: State, service: Jobs, key: IdempotencyKey = None
) -> Job:
    """The body is a job file as JSON. Its paths mean members of its `upload`."""
    asked = await _read(request, state, Extras)
    idempotency = None if key is None else Idempotency(key, asked.digest())
    # This is asked first, since the upload may have expired or the tier changed since the job was taken.
    job_id = None if idempotency is None else await run_in_threadpool(service.replayed, idempotency)
    if job_id is None:
        async with UploadStore(state).scratch() as scratch:
            packed = scratch / "inputs.tar"
            plan = await _plan(service, asked, await _pack(state, service, asked, packed), packed)
            job_id = await service.submit(plan, asked.secrets, idempotency)
    response.headers["Location"] = f"/api/jobs/{job_id}"
    return await run_in_threadpool(service.job, job_id)


async def _read(request: Request, state: ServerState, kind: type[Extras]) -> JobRequest:
    return await run_in_threadpool(read_job_request, await request.body(), kind, state.context.settings)


async def _pack(state: ServerState, service: JobService, asked: JobRequest, packed: Path) -> Inputs:
    ids, uploads = asked.extras.member_uploads or [asked.extras.upload], dict[str | None, Path]()
    for number, upload_id in enumerate(dict.fromkeys(filter(None, ids))):
        with disk_errors():
            (folder := packed.parent / f"upload-{number}").mkdir()
        uploads[upload_id] = await UploadStore(state).fetch(service.principal, upload_id, folder)
    fetched = None
    try:
        if reads_locations(job_file := _job_file(asked)):
            with disk_errors():
                (folder := packed.with_name("fetched")).mkdir()
            fetched = await service.fetch_input(job_file, asked.secrets, folder, limit=state.max_upload_bytes)
    except InputError as error:
        raise BodyError([(error.keys, error.detail or str(error))]) from None
    return await run_in_threadpool(pack_request, asked.spec, list(map(uploads.get, ids)), packed, fetched)


def _job_file(asked: JobRequest) -> JobFile:
    return JobFile(asked.spec, Path("/nonexistent"), _Pointers(), parameters=asked.extras.parameters)


async def _plan(service: JobService, asked: JobRequest, inputs: Inputs, packed: Path | None) -> Plan:
    extras = asked.extras
    job_file = _job_file(asked)
    inputs = replace(inputs, job_file=extras.job_file)
    try:
        return await service.plan(
            job_file,
            inputs,
            packed,
            asked.secrets,
            provider=asked.provider,
            resume=extras.resume,
            changed=extras.changed,
            reuse=extras.reuse,
        )
    except NotFoundError as error:  # A 404 would say that the route is missing.
        key = "resume" if extras.reuse is None else "reuse"
        raise BodyError([((key,), f"{key}: {error}")]) from None
    except InputError as error:
        if not error.keys or error.detail is None:
            raise
        if isinstance(error, MissingRoutingError):
            raise MissingRoutingError(error.detail) from None
        raise BodyError([(error.keys, error.detail)]) from None
