"""What `podlease users` asks a server for. Only an administrator may."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request

from podlease.server.auth import stop_rechecking
from podlease.server.http.problems import documented
from podlease.server.state import Jobs
from podlease.service.team import NameTakenError, Team
from podlease.service.team_schemas import (
    IssuedToken,
    NewUser,
    RemovedUser,
    RotatedToken,
    User,
    UserName,
    UserSettings,
)

router = APIRouter(prefix="/users", responses=documented(403))


async def _team_of(request: Request, service: Jobs) -> Team:
    team = service.team()
    stop_rechecking(request)  # An administrator who rotates their own token must get the new one.
    return team


Users = Annotated[Team, Depends(_team_of)]


@router.get("")
async def list_users(team: Users) -> list[User]:
    """The users by name, each with their limits and this month's spend."""
    return await team.users()


@router.post("", status_code=201, responses=documented(400, 409, 413, 422))
async def add_a_user(new: NewUser, team: Users) -> IssuedToken:
    """Gives the user's token, which is shown only this once."""
    try:
        return await team.add(new)
    except NameTakenError as error:
        raise HTTPException(409, str(error)) from None


@router.patch("/{name}", responses=documented(400, 404, 413, 422))
async def change_a_user(name: UserName, settings: UserSettings, team: Users) -> User:
    """Sets the fields that the body has. A job that was admitted keeps its cap, and its pod."""
    return await team.change(name, settings)


@router.post("/{name}/rotate", responses=documented(404, 422))
async def rotate_a_token(name: UserName, team: Users) -> RotatedToken:
    """Gives the user a new token. The old one ends, and with it its logins, open requests and endpoints."""
    return await team.rotate(name)


@router.delete("/{name}", responses=documented(404, 422))
async def remove_a_user(name: UserName, team: Users) -> RemovedUser:
    """Ends the user's token, logins and endpoints. Administrators still see the user's jobs and costs."""
    return await team.remove(name)
