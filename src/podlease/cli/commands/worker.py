"""`podlease worker`."""

from podlease.cli.common import outlive_terminal


def worker() -> None:
    """Run a server's jobs. Needs TEMPORAL_ADDRESS, and the server's database, bucket and keys.

    Ctrl-C or SIGTERM leaves the jobs under way, with their pods, to another worker.
    """
    outlive_terminal()

    import asyncio
    import contextlib
    import signal

    from podlease.context import open_context
    from podlease.runners.json_logging import configure_logging
    from podlease.service.durable import run_worker
    from podlease.settings import load_settings

    async def main() -> None:
        task = asyncio.current_task()
        assert task is not None
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        async with open_context(load_settings()) as context:
            await run_worker(context)

    configure_logging()
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(main())
