"""What `podlease reap` asks a server for."""

from typing import Annotated

from fastapi import APIRouter, Query

from podlease.errors import ReleaseUnconfirmedError
from podlease.server.http.problems import documented
from podlease.server.state import Jobs
from podlease.service.schemas import Deletion, ReapReport

router = APIRouter(prefix="/reap", responses=documented(403, 422))


@router.post("")
async def reap(
    service: Jobs,
    provider: Annotated[str | None, Query(description="Default: all that the server uses")] = None,
    dry_run: Annotated[bool, Query(description="Only say what would be deleted")] = False,
) -> ReapReport:
    """Deletes the pods whose lease is over, at once. It lists, and leaves, those that only match by name."""
    return await service.reap(provider, dry_run=dry_run)


@router.post("/strangers", responses=documented(404))
async def delete_a_stranger(service: Jobs, provider: str, pod_id: str) -> Deletion:
    """Deletes one of the pods that only match by name. It may be another installation's, and at work."""
    try:
        await service.delete_stranger(provider, pod_id)
    except ReleaseUnconfirmedError as error:
        return Deletion(confirmed=False, problem=str(error))
    return Deletion(confirmed=True)
