"""`podlease weights`: the mirror of model weights in the bucket."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from podlease.cli.common import AsJson

if TYPE_CHECKING:
    from podlease.settings import Settings
    from podlease.storage.bucket import Bucket

T = TypeVar("T")

app = typer.Typer(
    name="weights",
    help="Mirror model weights in the bucket, for pods to pull.",
    rich_markup_mode=None,
    no_args_is_help=True,
)


@app.command()
def push(
    model: Annotated[
        str, typer.Argument(metavar="MODEL[@REV]", help="A Hugging Face id, such as Qwen/Qwen3-14B.")
    ],
    as_json: AsJson = False,
) -> None:
    """Copy the files needed to serve a model to the mirror, from the local cache or the Hub."""
    import json
    from dataclasses import asdict

    from rich import filesize, progress
    from rich.console import Console

    from podlease.errors import InputError
    from podlease.models import mirror, mirror_push
    from podlease.settings import environment, load_settings
    from podlease.shared.paths import is_safe_path
    from podlease.weights import model_files
    from podlease.weights.hub_download import HubModel

    name, at, revision = model.strip().partition("@")
    if name.count("/") > 1 or not all(map(is_safe_path, (name, revision) if at else (name,))):
        raise InputError(f"{model!r} is no model id. Write it as Qwen/Qwen3-14B, or Qwen/Qwen3-14B@REVISION.")
    settings = load_settings()
    cache = model_files.hub_cache(environment())
    hub = HubModel(name, revision or None, cache, settings.hf_token, settings.hf_endpoint)
    console = Console(stderr=True)
    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )

    def bar(label: str, size: int) -> Callable[[int], None]:
        if label.startswith("upload") or not console.is_terminal:
            console.print(f"{label} ({filesize.decimal(size)})", markup=False, highlight=False, emoji=False)
        for finished in display.task_ids:
            display.remove_task(finished)
        task = display.add_task(label, total=size)
        return lambda piece: display.advance(task, piece)

    async def check_and_push(bucket: "Bucket") -> mirror_push.Pushed:
        await bucket.check(rented=False, prefix=mirror.PREFIX)
        return await mirror_push.push(bucket, hub, bar)

    with display:
        pushed = _with_bucket(settings, check_and_push)
    typer.echo(
        json.dumps(asdict(pushed))
        if as_json
        else f"{pushed.model}@{pushed.commit} is in the mirror ({filesize.decimal(pushed.size)}): "
        f"{len(pushed.uploaded)} files uploaded, {len(pushed.skipped)} already there."
    )


@app.command("list")
def list_(as_json: AsJson = False) -> None:
    """Show what is mirrored, and whether it is whole."""
    import json
    from dataclasses import asdict

    from rich import filesize
    from rich.console import Console
    from rich.table import Column, Table

    from podlease.models import mirror
    from podlease.settings import load_settings

    entries = _with_bucket(load_settings(), mirror.list_entries)
    if as_json:
        typer.echo(json.dumps([asdict(entry) for entry in entries]))
        return
    if not entries:
        typer.echo("The mirror is empty. Add a model with: podlease weights push MODEL")
        return
    titles = ("MODEL", "COMMIT", "REFS", "FILES", "SIZE", "STATE")
    table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    for entry in entries:
        state = entry.problem or ("whole" if entry.digests else "whole, but some files have no digest")
        commit, size = (entry.commit or "-")[:12], filesize.decimal(entry.size)
        table.add_row(entry.model, commit, ", ".join(entry.refs), str(entry.files), size, state)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # Each row stays on one line, for grep.
    console.print(table)


def _with_bucket(settings: "Settings", act: Callable[["Bucket"], Awaitable[T]]) -> T:
    import asyncio
    import contextlib

    from podlease.storage.bucket import Bucket
    from podlease.world import World

    async def run() -> T:
        async with contextlib.aclosing(Bucket(settings, World())) as bucket:
            return await act(bucket)

    return asyncio.run(run())
