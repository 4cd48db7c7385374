"""A group's members, and a job's parameters, in words and tables."""

import csv
from collections.abc import Sequence
from pathlib import Path

from podlease.cli.output import describe
from podlease.jobs.views import SWEEP_TABLE, Job, MemberSummary
from podlease.shared.formatting import dollars, parameters_text

# A terminal has room for no more of a summary's numbers.
_MOST_NUMBERS = 8


def member_line(member: MemberSummary) -> str:
    """What is shown beside a member's bar."""
    parts = (dollars(member.cost_usd), parameters_text(member.parameters))
    return "  ".join(filter(None, parts))


def print_members(job: Job, folder: Path | None = None) -> None:
    """Print a row for each member. With the folder of a sweep's artifacts, it has their summaries' numbers."""
    names, numbers = _numbers(job, folder)
    keys = _varied_keys(job.roster)
    rows = [
        (
            member.number,
            member.id,
            *(parameters_text({key: member.parameters.get(key)}).removeprefix(f"{key}=") for key in keys),
            f"failed ({member.reason})" if member.status == "failed" else member.status,
            dollars(member.cost_usd),
            *numbers.get(str(member.number), ()),
        )
        for member in job.roster
    ]
    describe.print_table(("Member", "Job", *keys, "Status", "Cost", *names), rows)


def _varied_keys(members: Sequence[MemberSummary]) -> list[str]:
    """The parameters in which the members differ. Those that all share would only crowd the table."""
    keys = dict.fromkeys(key for member in members for key in member.parameters)
    return [
        key
        for key in keys
        if any(member.parameters.get(key) != members[0].parameters.get(key) for member in members)
    ]


def _numbers(job: Job, folder: Path | None) -> tuple[list[str], dict[str, list[str]]]:
    """The names of the numbers in the sweep's table, and their values by member."""
    if folder is None or all(artifact.path != SWEEP_TABLE for artifact in job.artifacts):
        return [], {}
    try:
        with (folder / SWEEP_TABLE).open(newline="", encoding="utf-8") as file:
            heading, *rows = csv.reader(file)
        first = heading.index("cost_usd") + 1
    except (OSError, ValueError, csv.Error):  # Another file is in its place, as the fetch has said.
        return [], {}
    shown = slice(first, first + _MOST_NUMBERS)
    return heading[shown], {row[0]: row[shown] for row in rows if row}
