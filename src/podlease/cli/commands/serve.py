"""`podlease serve`."""

from importlib.util import find_spec
from typing import Annotated

import typer

from podlease.cli.common import outlive_terminal, say
from podlease.errors import missing_extra

_EXTRA = ("fastapi", "jinja2", "prometheus_client", "python_multipart", "temporalio")


def serve(
    host: Annotated[str, typer.Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="The port to listen on; 0 for any.")
    ] = 8000,
) -> None:
    """Serve the HTTP API and the dashboard. Without TEMPORAL_ADDRESS, also run Temporal and a worker."""
    if not all(map(find_spec, _EXTRA)):
        raise missing_extra("server", "`podlease serve`")

    outlive_terminal()

    from podlease.settings import load_settings

    settings = load_settings()

    from podlease.server.http.listening import listen

    with listen(host, port) as listener:  # A busy port is reported before anything starts.
        import asyncio

        from podlease.runners.json_logging import configure_logging
        from podlease.server.run import run_server

        configure_logging()
        asyncio.run(run_server(settings, listener, say))
