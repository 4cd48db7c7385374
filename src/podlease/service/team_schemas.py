"""The documents about users that a server and its clients exchange."""

import re
from datetime import datetime
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from podlease.parsing import fields, units

_NAME = "[A-Za-z0-9][A-Za-z0-9._@-]{0,63}"


def checked_name(name: str) -> str:
    """The name, if it can be a user's. It is then also safe in an address, and as a folder's name."""
    if not re.fullmatch(_NAME, name):
        raise ValueError(
            "expected up to 64 of A-Z, a-z, 0-9 and `._@-`, starting with a letter or a digit, "
            f"found {units.quoted(name)}"
        )
    return name


UserName = Annotated[
    str, AfterValidator(checked_name), Field(examples=["ada"], json_schema_extra={"pattern": f"^{_NAME}$"})
]


class UserSettings(BaseModel):
    """What a user may do. In a change, a field that is left out stays as it is."""

    model_config = ConfigDict(extra="forbid")

    monthly_budget: Annotated[float, fields.bounded(units.usd, 0, 10**9, "USD", "$200")] | None = Field(
        None, description="The most USD for the user's pods in a calendar month (UTC). Null is no limit"
    )
    max_pods: Annotated[int, fields.bounded(units.whole, 1, 10**6)] | None = Field(
        None, description="The most pods of the user's at once. Null is no limit"
    )
    admin: bool = Field(False, description="Whether the user sees all jobs, and manages tiers and users")


class NewUser(UserSettings):
    """A user to add."""

    name: UserName


class User(BaseModel):
    """A user, with their limits and what they have used of this month's budget."""

    name: str
    admin: bool
    monthly_budget: float | None
    max_pods: int | None
    spent_usd: float = Field(description="What the user's pods have cost this month")
    held_usd: float = Field(description="How much more the user's jobs under way may cost")
    left_usd: float | None = Field(description="The most that a new job may cost. Null without a budget")
    created_at: datetime


class IssuedToken(BaseModel):
    """A user's new token. It is stored hashed, so it can't be shown again."""

    name: str
    token: str = Field(repr=False)


class RotatedToken(IssuedToken):
    """The token that replaces a user's old one."""

    cancelled: list[int] = Field(description="Their endpoints, whose keys the old token could read")


class RemovedUser(BaseModel):
    """What became of the unfinished jobs of a user who was removed."""

    name: str
    cancelled: list[int] = Field(description="Their endpoints, whose keys they still have")
    under_way: list[int] = Field(description="Their other jobs, which go on to their end")
