"""Jobs that exist: their state, their artifacts, cancelling, and commands on their pods."""

from collections.abc import AsyncIterator
from dataclasses import asdict
from json import dumps
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, field_validator
from starlette.convertors import PathConvertor, register_url_convertor

from podlease.errors import InputError, PodleaseError
from podlease.jobs.views import Artifact, Job, Status
from podlease.parsing import fields
from podlease.server.http.downloads import INERT, OCTETS, artifact_response
from podlease.server.http.problems import documented, problem_of
from podlease.server.http.zipping import ZIP, zip_response
from podlease.server.state import Jobs, State
from podlease.service.jobs import MAX_JOB_ID
from podlease.service.schemas import JobPage
from podlease.shared.messages import CommandOutput

_LINES = "application/x-ndjson"
_FILE: dict[str, Any] = {"content": {OCTETS: {"schema": {"type": "string", "format": "binary"}}}}

JobId = Annotated[int, Path(examples=[1])]
SearchText = Annotated[
    str,
    Query(
        max_length=fields.MAX_LINE, description="Only jobs with this text in their name, in any letter case"
    ),
]
Name = Annotated[str, Path(examples=["report.html"])]


class _AnyName(PathConvertor):
    """A path parameter that takes any file name."""

    regex = r"[\s\S]+"  # A file's name may hold a line break.


register_url_convertor("any_name", _AnyName())
router = APIRouter(prefix="/jobs", responses=documented(422))


class Command(BaseModel):
    """A command to run on a job's pod."""

    model_config = ConfigDict(extra="forbid")

    command: str | list[str] = Field(min_length=1, description="A shell line, or a program and its arguments")

    @field_validator("command")
    @classmethod
    def _can_be_run(cls, command: str | list[str]) -> str | list[str]:
        fields.text(command if isinstance(command, str) else " ".join(command))
        return command


@router.get("")
def list_jobs(
    service: Jobs,
    status: Annotated[tuple[Status, ...], Query(description="Only jobs in one of these states")] = (),
    tier: Annotated[fields.Tier | None, Query()] = None,
    q: SearchText = "",
    before: Annotated[int | None, Query(ge=1, le=MAX_JOB_ID, description="Only lower ids")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> JobPage:
    """The jobs, newest first. Pages go by id, so a job that arrives meanwhile shifts none of them."""
    found = service.jobs(statuses=status, tier=tier, name=q, before=before, limit=limit + 1)
    return JobPage(jobs=found[:limit], next_before=found[limit - 1].id if len(found) > limit else None)


@router.get("/{job_id}", responses=documented(404))
def get_a_job(job_id: JobId, service: Jobs) -> Job:
    return service.job(job_id)


@router.post(
    "/{job_id}/cancel",
    status_code=202,
    responses={200: {"model": Job, "description": "The job had ended already"}, **documented(404)},
)
async def cancel_a_job(job_id: JobId, response: Response, service: Jobs) -> Job:
    """Asks the job to end, and answers at once. The job collects what exists, and releases its pod."""
    if await run_in_threadpool(service.has_ended, job_id):
        response.status_code = 200
    else:
        await service.cancel(job_id)
    return await run_in_threadpool(service.job, job_id)


@router.post(
    "/{job_id}/exec",
    response_class=Response,
    responses={200: {"content": {_LINES: {}}}, **documented(400, 404, 409, 413)},
)
async def run_a_command(job_id: JobId, body: Command, service: Jobs) -> Response:
    """Runs it on the job's pod, and gives its output as lines of JSON: `text`, `offset` and `exit_code`.

    The last line has the exit code or, if the pod was lost meanwhile, is a problem.
    """
    await run_in_threadpool(service.require_job, job_id)
    outputs = service.run_on_pod(job_id, body.command)
    try:
        first = await anext(outputs)
    except InputError as error:
        raise HTTPException(409, str(error)) from None
    return StreamingResponse(_lines(first, outputs), headers=INERT, media_type=_LINES)


@router.get("/{job_id}/artifacts", responses=documented(404))
def list_artifacts(job_id: JobId, service: Jobs) -> list[Artifact]:
    """The job's files. There are none until its work is over."""
    return service.job(job_id).artifacts


@router.get(
    "/{job_id}/artifacts.zip",
    response_class=Response,
    responses={200: {"content": {ZIP: _FILE["content"][OCTETS]}}, **documented(404, 409)},
)
async def download_all_artifacts(job_id: JobId, service: Jobs) -> Response:
    """The job's files in their folders, as one zip of any size. The download breaks off if a file is damaged."""
    return await zip_response(service, job_id)


@router.get(
    "/{job_id}/artifacts/{path:any_name}",
    response_class=Response,
    responses={200: _FILE, 206: {**_FILE, "description": "The range asked for"}, **documented(404, 416)},
)
async def download_an_artifact(
    job_id: JobId, path: Name, request: Request, state: State, service: Jobs
) -> Response:
    """One file, or with `Range` and `If-Range` a part of it. The `ETag` is the file's SHA-256."""
    service, artifact = await state.listings.find(service, job_id, path, checkpoint=False)
    return await artifact_response(request, service, job_id, artifact)


@router.post("/{job_id}/rebuild", responses=documented(404, 500))
async def rebuild_results(job_id: JobId, state: State, service: Jobs) -> Job:
    """Builds a batch's or a simulation's results from its checkpoint, if that failed when the job ended."""
    async with state.listings.changing(job_id):
        await service.rebuild_results(job_id)
    return await run_in_threadpool(service.job, job_id)


@router.get("/{job_id}/inputs", responses=documented(404))
async def list_the_inputs(job_id: JobId, service: Jobs) -> list[str]:
    """The names on the pod of the files that were sent with the job."""
    return await service.input_names(job_id)


@router.get("/{job_id}/checkpoint", responses=documented(404))
async def list_the_checkpoint(job_id: JobId, service: Jobs) -> list[Artifact]:
    """The files of the job's checkpoint folder. There are none until it has ended."""
    return await service.checkpoint(job_id)


@router.get(
    "/{job_id}/checkpoint/{path:any_name}",
    response_class=Response,
    responses={200: _FILE, 206: {**_FILE, "description": "The range asked for"}, **documented(404, 416)},
)
async def download_a_checkpoint_file(
    job_id: JobId, path: Name, request: Request, state: State, service: Jobs
) -> Response:
    """One file of the checkpoint folder, sent as an artifact is."""
    service, file = await state.listings.find(service, job_id, path, checkpoint=True)
    return await artifact_response(request, service, job_id, file)


async def _lines(first: CommandOutput, rest: AsyncIterator[CommandOutput]) -> AsyncIterator[str]:
    yield f"{dumps(asdict(first))}\n"
    try:
        async for output in rest:
            yield f"{dumps(asdict(output))}\n"
    except PodleaseError as error:
        yield f"{dumps(problem_of(error).model_dump())}\n"
