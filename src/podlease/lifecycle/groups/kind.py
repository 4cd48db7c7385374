"""The seam between groups in general and one kind of group, such as a sweep."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from podlease.db.groups import Member
from podlease.jobs.spec import JobSpec
from podlease.jobs.views import Artifact, MissingOutput
from podlease.lifecycle.groups.group import Group
from podlease.lifecycle.groups.planner import Planner
from podlease.lifecycle.planning.plan import Plan
from podlease.shared.messages import FileEntry, Result
from podlease.shared.reasons import Reason


@dataclass
class Merged:
    """A parent's outputs, beside the files that its kind wrote for it."""

    # These are members' artifacts as `N/path`, where N is the member's number. They are not stored twice.
    borrowed: list[Artifact] = field(default_factory=list)
    missing: list[MissingOutput] = field(default_factory=list)
    # These are outputs and checkpoint files that the kind has stored under `Group.merged_prefix` itself.
    stored: list[FileEntry] = field(default_factory=list)
    # How the group ends if nothing stopped it, where only the merge can tell.
    result: Result | None = None
    # Whether `fetch` must build the outputs, and so needs the inputs.
    is_owed: bool = False


class GroupKind(ABC):
    """What differs between kinds of group. It keeps nothing in memory, since any controller may take over."""

    name: ClassVar[str]

    @abstractmethod
    def applies_to(self, spec: JobSpec) -> bool:
        """Whether the job asks for a group of this kind."""

    @abstractmethod
    async def plan(self, planner: Planner) -> Plan:
        """Plan each member with `planner.member`, and give the parent's plan from `planner.parent`."""

    def stops_group(self, member: Member) -> bool:
        """Whether this member's failure, which has just been decided, is the whole group's."""
        return False

    async def attend(self, group: Group) -> None:  # noqa: B027
        """Act on the members as they are, at each poll until the group is stopped or all have ended."""

    def most_at_once(self, group: Group) -> int:
        """How many members may be at work for now. When it rises, `attend` must count a change."""
        return group.terms.pods

    def has_work_left(self, group: Group, member: Member) -> bool:
        """Whether a member that ended early has work that no other has taken."""
        return True

    def progress(self, group: Group) -> tuple[int, int]:
        """How much of the group's work is done, and how much there is."""
        return sum(member.ended for member in group.members), len(group.members)

    def result(self, group: Group) -> Result:
        """How the group ends, once all members have, if nothing stopped it."""
        unfinished = [member for member in group.members if member.reason is not None]
        if not unfinished:
            return Result(exit_code=0)
        first = min(unfinished, key=lambda member: (member.reason == Reason.CANCELLED, member.turn is None))
        assert first.result is not None
        message = (
            f"{len(unfinished):,} of {len(group.members):,} members did not complete. "
            f"Member {first.number} (job {first.id}): {first.result.message or first.reason}"
        )
        return Result(first.reason, message, first.result.exit_code)

    @abstractmethod
    async def merge(self, group: Group, folder: Path) -> Merged:
        """Write the parent's own outputs into the empty `folder`. All members have ended, in whatever way."""
