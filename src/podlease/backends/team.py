"""The users that `podlease users` manages: a server's, or those of the database itself."""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from podlease.backends.http import Connection, connect
from podlease.service.team_schemas import IssuedToken, NewUser, RemovedUser, RotatedToken, User, UserSettings
from podlease.settings import Settings
from podlease.world import World

if TYPE_CHECKING:
    from podlease.service.team import Team

_JSON = {"Content-Type": "application/json"}


@contextlib.asynccontextmanager
async def open_team(settings: Settings) -> AsyncIterator["Team | RemoteTeam"]:
    if settings.url is not None:
        async with connect(settings, World()) as server:
            yield RemoteTeam(server)
    else:
        from podlease.backends.in_process import open_in_process  # It is slow to import.

        async with open_in_process(settings) as backend:
            yield backend.service.team()


class RemoteTeam:
    """The service's `Team`, over HTTP. Each name must have passed `checked_name`, as it goes into a path."""

    def __init__(self, server: Connection) -> None:
        self._server = server

    async def users(self) -> list[User]:
        return await self._server.get(TypeAdapter(list[User]), "/users")

    async def add(self, new: NewUser) -> IssuedToken:
        answer = await self._server.call("POST", "/users", body=new.model_dump_json, headers=_JSON)
        return self._server.parse(TypeAdapter(IssuedToken), answer)

    async def change(self, name: str, settings: UserSettings) -> User:
        given = settings.model_dump_json(exclude_unset=True)
        answer = await self._server.call("PATCH", f"/users/{name}", body=lambda: given, headers=_JSON)
        return self._server.parse(TypeAdapter(User), answer)

    async def rotate(self, name: str) -> RotatedToken:
        answer = await self._server.call("POST", f"/users/{name}/rotate")
        return self._server.parse(TypeAdapter(RotatedToken), answer)

    async def remove(self, name: str) -> RemovedUser:
        answer = await self._server.call("DELETE", f"/users/{name}")
        return self._server.parse(TypeAdapter(RemovedUser), answer)
