"""What `podlease costs` asks a server for."""

from datetime import date

from fastapi import APIRouter

from podlease.server.problems import documented
from podlease.server.state import State
from podlease.store import spending

router = APIRouter()


@router.get("/costs", responses=documented(422))
def report_costs(
    state: State, by: spending.By = "day", since: date | None = None, until: date | None = None
) -> spending.Costs:
    """What pods cost from one UTC day to another, both included. The default is the last 30 days."""
    return spending.costs(state.context.store, by, since, until)
