"""Puts the server's routes together."""

from fastapi import FastAPI

from podlease.messages import VERSION
from podlease.server.gate import Gate
from podlease.server.problems import answer_with_problems
from podlease.server.state import ServerState


def create_app(state: ServerState) -> FastAPI:
    app = FastAPI(
        title="podlease",
        version=VERSION,
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.podlease = state
    app.add_middleware(Gate, state=state)
    answer_with_problems(app)
    return app
