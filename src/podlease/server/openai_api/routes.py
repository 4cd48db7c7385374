"""The routes under /v1, as the `openai` package calls them."""

import functools
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import ValidationError

from podlease.errors import NotFoundError
from podlease.parsing.units import quoted
from podlease.server.api.submit import IdempotencyKey
from podlease.server.api.uploads import UploadStore
from podlease.server.http.downloads import OCTETS, file_response
from podlease.server.http.openai_errors import documented
from podlease.server.http.problems import BodyError
from podlease.server.openai_api.form import receive_form
from podlease.server.state import Jobs, State
from podlease.service.batches.batches import BatchEndedError, BatchService
from podlease.service.batches.files import FileService
from podlease.service.batches.objects import (
    Batch,
    BatchRequest,
    ExpiresAfter,
    FileDeleted,
    FileObject,
    ListOf,
    Model,
    ParameterError,
)

router = APIRouter(prefix="/v1", responses=documented(400, 401, 503))

_FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary", "description": "JSON Lines, with one request on each"},
        "purpose": {"enum": ["batch"]},
        "expires_after[anchor]": {"enum": ["created_at"]},
        "expires_after[seconds]": {"type": "integer", "description": "From an hour to 30 days, the default"},
    },
}


async def _files_of(state: State, jobs: Jobs) -> FileService:
    return FileService(state.context, jobs.principal)


async def _batches_of(state: State, jobs: Jobs) -> BatchService:
    return BatchService(state.context, jobs)


Files = Annotated[FileService, Depends(_files_of)]
Batches = Annotated[BatchService, Depends(_batches_of)]
After = Annotated[str, Query(max_length=200, description="The last id of the previous page")]


@router.post(
    "/files",
    responses=documented(413),
    openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}},
)
async def create_a_file(request: Request, state: State, files: Files) -> FileObject:
    """Stores a file of requests. Its lines are checked when a batch names it."""
    async with UploadStore(state).scratch() as scratch:
        form = await receive_form(request, scratch / "file")
        if (purpose := form.fields.get("purpose", "")) != "batch":
            problem = (
                f"purpose: expected batch, found {quoted(purpose)}. This server keeps only batches' files."
            )
            raise BodyError([(("purpose",), problem)])
        return await files.add(scratch / "file", form.filename, _keep_seconds(form.fields))


@router.get("/files")
def list_files(
    files: Files,
    purpose: Annotated[str, Query(max_length=200, description="`batch` or `batch_output`")] = "",
    after: After = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
) -> ListOf[FileObject]:
    """The files, by the time at which they were made."""
    return files.page(purpose or None, after or None, limit, oldest_first=order == "asc")


@router.get("/files/{file_id}", responses=documented(404))
def retrieve_a_file(file_id: str, files: Files) -> FileObject:
    return files.get(file_id)


@router.get(
    "/files/{file_id}/content",
    response_class=Response,
    responses={
        **{status: {"description": "The bytes", "content": {OCTETS: {}}} for status in (200, 206)},
        **documented(404, 416),
    },
)
async def download_a_file(file_id: str, request: Request, files: Files) -> Response:
    """The file's content, or the part of it that a `Range` header asks for."""
    file = await run_in_threadpool(files.get, file_id)
    read = functools.partial(files.read, file_id)
    return await file_response(request, read, name=file.filename, size=file.bytes, version=file.id)


@router.delete("/files/{file_id}", responses=documented(404))
def delete_a_file(file_id: str, files: Files) -> FileDeleted:
    """A batch that was made from the file goes on."""
    return files.delete(file_id)


@router.post("/batches", responses=documented(404, 413))
def create_a_batch(asked: BatchRequest, batches: Batches, key: IdempotencyKey = None) -> Batch:
    """Answers at once, with the status `validating`. A bad file makes the batch `failed`, and rents nothing."""
    try:
        return batches.create(asked, key)
    except ParameterError as error:
        raise BodyError([(error.keys, str(error))]) from None


@router.get("/batches")
def list_batches(
    batches: Batches, after: After = "", limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> ListOf[Batch]:
    """The batches, newest first."""
    return batches.page(after or None, limit)


@router.get("/batches/{batch_id}", responses=documented(404))
def retrieve_a_batch(batch_id: str, batches: Batches) -> Batch:
    return batches.get(batch_id)


@router.post("/batches/{batch_id}/cancel", responses=documented(404, 409))
async def cancel_a_batch(batch_id: str, batches: Batches) -> Batch:
    """The batch is `cancelling` until its pods are released. It keeps the answers that it has."""
    try:
        return await batches.cancel(batch_id)
    except BatchEndedError as error:
        raise HTTPException(409, str(error)) from None


@router.get("/models")
def list_models(batches: Batches) -> ListOf[Model]:
    """The tiers and their models. A request may also name any other model on the Hugging Face Hub."""
    return batches.models()


@router.get("/models/{name:path}", responses=documented(404))
def retrieve_a_model(name: str, batches: Batches) -> Model:
    for model in batches.models().data:
        if model.id == name:
            return model
    raise NotFoundError(f"{quoted(name)} is not a tier or a tier's model. /v1/models lists them.")


def _keep_seconds(fields: dict[str, str]) -> int | None:
    """How long the form asks for its file to be kept, if it says."""
    given = {
        name: fields[key] for name in ("anchor", "seconds") if (key := f"expires_after[{name}]") in fields
    }
    try:
        return ExpiresAfter.model_validate(given).seconds if given else None
    except ValidationError as error:
        found = error.errors()[0]
        raise BodyError([(("expires_after",), f"expires_after.{found['loc'][0]}: {found['msg']}.")]) from None
