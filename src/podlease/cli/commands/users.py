"""`podlease users`: the people who share a server, with their tokens and limits."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from podlease.cli.common import AsJson, print_json, say
from podlease.errors import InputError

if TYPE_CHECKING:
    from podlease.backends.team import RemoteTeam
    from podlease.service.team import Team
    from podlease.service.team_schemas import IssuedToken, User, UserSettings

T = TypeVar("T")

app = typer.Typer(name="users", rich_markup_mode=None, invoke_without_command=True)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The user's name, such as ada or ada@example.com.")]
Budget = Annotated[
    str | None,
    typer.Option(metavar="USD", help="The most for the user's pods in a calendar month (UTC), or `none`."),
]
MaxPods = Annotated[str | None, typer.Option(metavar="N", help="The most pods at once, or `none`.")]
Admin = Annotated[
    bool | None,
    typer.Option("--admin/--no-admin", help="An administrator sees all jobs, and manages tiers and users."),
]


@app.callback()
def users(context: typer.Context, as_json: AsJson = False) -> None:
    """Give each person a token and limits."""
    if context.invoked_subcommand is None:
        list_(as_json)


@app.command()
def add(
    name: Name,
    monthly_budget: Budget = None,
    max_pods: MaxPods = None,
    admin: Admin = None,
    as_json: AsJson = False,
) -> None:
    """Add a user, and print their token."""
    from podlease.service.team_schemas import NewUser

    new = NewUser(name=_checked(name), **_settings(monthly_budget, max_pods, admin).model_dump())
    _show_token(_with_team(lambda team: team.add(new)), f"Added {name}.", as_json)


@app.command("list")
def list_(as_json: AsJson = False) -> None:
    """List the users and this month's spend."""
    found = _with_team(lambda team: team.users())
    if as_json:
        print_json([user.model_dump(mode="json") for user in found])
    elif found:
        _print_table(found)
    else:
        print("There are no users yet. `podlease users add NAME` adds one.")


@app.command("set")
def set_(
    name: Name,
    monthly_budget: Budget = None,
    max_pods: MaxPods = None,
    admin: Admin = None,
    as_json: AsJson = False,
) -> None:
    """Change a user's limits or role."""
    name, settings = _checked(name), _settings(monthly_budget, max_pods, admin)
    if not settings.model_fields_set:
        raise InputError("Nothing was changed. Give --monthly-budget, --max-pods, --admin or --no-admin.")
    user = _with_team(lambda team: team.change(name, settings))
    if as_json:
        print_json(user.model_dump(mode="json"))
    else:
        _print_table([user])


@app.command()
def rotate(name: Name, as_json: AsJson = False) -> None:
    """Replace a user's token, and end their logins and endpoints."""
    name = _checked(name)
    issued = _with_team(lambda team: team.rotate(name))
    if issued.cancelled and not as_json:
        say(_being_cancelled(issued.cancelled))
    _show_token(issued, f"The old token of {name} and its logins have ended.", as_json)


@app.command()
def remove(name: Name, as_json: AsJson = False) -> None:
    """End a user's token, logins and endpoints."""
    from podlease.shared.formatting import some_of

    name = _checked(name)
    removed = _with_team(lambda team: team.remove(name))
    if as_json:
        print_json(removed.model_dump())
        return
    print(f"Removed {removed.name}. Administrators still see their jobs and costs.")
    if removed.cancelled:
        print(_being_cancelled(removed.cancelled))
    if removed.under_way:
        ids = some_of(list(map(str, removed.under_way)), 20)
        print(f"These jobs of theirs go on, within their caps: {ids}. `podlease cancel ID` ends one.")


def _with_team(work: Callable[["Team | RemoteTeam"], Awaitable[T]]) -> T:
    import asyncio

    from podlease.backends.team import open_team
    from podlease.settings import load_settings

    async def main() -> T:
        async with open_team(load_settings()) as team:
            return await work(team)

    return asyncio.run(main())


def _checked(name: str) -> str:
    from podlease.service.team_schemas import checked_name

    try:
        return checked_name(name)
    except ValueError as error:
        raise InputError(f"NAME: {error}.") from None


def _settings(monthly_budget: str | None, max_pods: str | None, admin: bool | None) -> "UserSettings":
    """The options that were given. `none` lifts a limit."""
    from pydantic import ValidationError

    from podlease.service.team_schemas import UserSettings

    given: dict[str, Any] = {} if admin is None else {"admin": admin}
    for field, text in (("monthly_budget", monthly_budget), ("max_pods", max_pods)):
        if text is not None:
            given[field] = None if text.strip().lower() == "none" else text
    try:
        return UserSettings.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        option, why = str(fault["loc"][0]).replace("_", "-"), fault["msg"].removeprefix("Value error, ")
        raise InputError(f"--{option}: {why}. For no limit, give `none`.") from None


def _being_cancelled(endpoints: list[int]) -> str:
    from podlease.shared.formatting import some_of

    ids = some_of(list(map(str, endpoints)), 20)
    return f"Their endpoints are being cancelled, as the old token could read the keys: {ids}."


def _show_token(issued: "IssuedToken", what_happened: str, as_json: bool) -> None:
    if as_json:
        print_json(issued.model_dump())
    else:
        say(f"{what_happened} This token is shown only once, so pass it on to them:")
        print(f"PODLEASE_TOKEN={issued.token}")


def _print_table(found: list["User"]) -> None:
    from podlease.cli.output.describe import print_table
    from podlease.shared.formatting import dollars

    def money(usd: float | None) -> str:
        return "no limit" if usd is None else dollars(usd)

    print_table(
        ("User", "Role", "Max pods", "Monthly budget", "Spent", "Set aside", "Left"),
        [
            (
                *(user.name, "admin" if user.admin else "user", user.max_pods or "no limit"),
                *map(money, (user.monthly_budget, user.spent_usd, user.held_usd, user.left_usd)),
            )
            for user in found
        ],
    )
