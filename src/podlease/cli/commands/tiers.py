"""`podlease tiers`: the model routing rows."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from podlease.cli.common import AsJson, print_json, say, with_backend
from podlease.errors import InputError

if TYPE_CHECKING:
    from podlease.backends.base import Backend
    from podlease.jobs.tiers import ModelRouting

app = typer.Typer(name="tiers", rich_markup_mode=None, invoke_without_command=True)

Tier = Annotated[str, typer.Argument(metavar="TIER", help="small, medium or large.")]


@app.callback()
def tiers(context: typer.Context, as_json: AsJson = False) -> None:
    """Show or change what each tier supplies."""
    if context.invoked_subcommand is None:
        _show(with_backend(lambda backend: backend.routings()), as_json)


@app.command("set")
def set_(
    tier: Tier,
    changes: Annotated[
        list[str],
        typer.Argument(
            metavar="FIELD=VALUE...", help="model_id, gpu_type, max_rounds, vllm_args, target_agents."
        ),
    ],
    as_json: AsJson = False,
) -> None:
    """Change a tier's row, or add it."""
    from podlease.market.gpus.names import find_types, nearest_types

    async def work(backend: "Backend") -> list["ModelRouting"]:
        name = tier.strip().lower()
        current = next((row.model_dump() for row in await backend.routings() if row.tier == name), {})
        row = _changed(name, current, changes)
        await backend.set_routing(row)
        if row.gpu_type != current.get("gpu_type") and not find_types(row.gpu_type):
            say(
                f"{row.gpu_type!r} is not in podlease's GPU table. Unless the provider lists it, jobs of this "
                f"tier will be refused. The nearest are: {', '.join(nearest_types(row.gpu_type))}."
            )
        return await backend.routings()

    _show(with_backend(work), as_json)


@app.command()
def delete(tier: Tier, as_json: AsJson = False) -> None:
    """Remove a tier's row. Jobs of that tier are then refused."""

    async def work(backend: "Backend") -> list["ModelRouting"]:
        await backend.delete_routing(tier.strip().lower())
        return await backend.routings()

    _show(with_backend(work), as_json)


def _changed(tier: str, current: dict[str, Any], changes: list[str]) -> "ModelRouting":
    """The tier's row with the FIELD=VALUE changes made."""
    from pydantic import ValidationError

    from podlease.jobs.tiers import ModelRouting

    known, given = [name for name in ModelRouting.model_fields if name != "tier"], {}
    for change in changes:
        name, equals, value = change.partition("=")
        if not equals or name not in known:
            raise InputError(f"{change!r}: expected FIELD=VALUE, where FIELD is one of {', '.join(known)}.")
        given[name] = value
    if given.get("model_id", current.get("model_id")) != current.get("model_id"):
        current = {**current, "vllm_args": None}  # They belong to the old model.
    try:
        return ModelRouting.model_validate({**current, **given, "tier": tier})
    except ValidationError as error:
        wrong = [
            f"{each['loc'][0]}: {each['msg'].removeprefix('Value error, ')}"
            for each in error.errors()
            if each["type"] != "missing"
        ]
        missing = " ".join(f"{each['loc'][0]}=..." for each in error.errors())
        raise InputError(
            "\n".join(wrong) or f"The tier {tier} has no row yet, so also give: {missing}"
        ) from None


def _show(rows: list["ModelRouting"], as_json: bool) -> None:
    from podlease.cli.output.describe import print_table
    from podlease.jobs.tiers import TIER_CLOUD_TYPE, TIER_TIMEOUTS
    from podlease.shared.formatting import duration

    if as_json:
        limits = [{"timeout": TIER_TIMEOUTS[row.tier], "cloud": TIER_CLOUD_TYPE[row.tier]} for row in rows]
        return print_json([{**row.model_dump(), **more} for row, more in zip(rows, limits, strict=True)])
    print_table(
        ("Tier", "Model", "GPU", "Rounds", "Agents", "Timeout", "Cloud"),
        [
            (
                *(row.tier, row.model_id, row.gpu_type, row.max_rounds, row.target_agents),
                *(duration(TIER_TIMEOUTS[row.tier]), TIER_CLOUD_TYPE[row.tier]),
            )
            for row in rows
        ],
    )
    return print("", *(f"{row.tier} vllm_args: {row.vllm_args}" for row in rows if row.vllm_args), sep="\n")
