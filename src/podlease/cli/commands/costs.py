"""`podlease costs`."""

import sys
from datetime import date
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from podlease.cli.common import AsJson, print_json, with_backend
from podlease.errors import InputError

if TYPE_CHECKING:
    from podlease.service.reports import Costs, Spend

_MONEY = ("work_usd", "startup_usd", "lost_usd", "total_usd")


def costs(
    by: Annotated[
        Literal["day", "job", "tier", "gpu", "user", "provider"],
        typer.Option(case_sensitive=False, help="What a row is."),
    ] = "day",
    since: Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="The first day (UTC). Default: 30 days in all.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="The last day (UTC). Default: today.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what pods cost: useful work, start-up, and money lost to bad pods."""
    if as_csv and as_json:
        raise InputError("Give --csv or --json, not both.")
    first, last = _day("--since", since), _day("--until", until)
    report = with_backend(lambda backend: backend.costs(by, first, last))
    if as_json:
        print_json(report.model_dump(mode="json"))
    elif as_csv:
        _print_csv(report)
    else:
        _print_table(report)


def _day(option: str, text: str | None) -> date | None:
    try:
        return None if text is None else date.fromisoformat(text.strip())
    except ValueError:
        raise InputError(f"{option} takes a day written as YYYY-MM-DD, and {text!r} is not one.") from None


def _print_csv(report: "Costs") -> None:
    import csv
    import io

    from podlease.shared.spreadsheet import cell

    text, named = io.StringIO(), report.by == "job"
    writer = csv.writer(text)
    writer.writerow([report.by, *(["name"] if named else []), "pods", "billed_seconds", *_MONEY])
    for row in report.rows:
        money = (f"{getattr(row, column):.6f}" for column in _MONEY)
        writer.writerow(
            map(cell, [row.key, *([row.name] if named else []), row.pods, row.billed_seconds, *money])
        )
    # Excel needs a byte-order mark to read UTF-8, and scripts are better off without one.
    sys.stdout.buffer.write(text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig"))
    sys.stdout.buffer.flush()


def _print_table(report: "Costs") -> None:
    from podlease.cli.output.describe import print_table
    from podlease.shared.formatting import dollars, duration

    def figures(spend: "Spend") -> list[str]:
        money = (dollars(getattr(spend, column)) for column in _MONEY)
        return [f"{spend.pods:,}", duration(spend.billed_seconds), *money]

    span, named = f"from {report.since} to {report.until} (UTC)", report.by == "job"
    if not report.rows:
        return print(f"No pod ran {span}. --since looks further back.")
    first = "GPU" if report.by == "gpu" else report.by.capitalize()
    rows = [[row.key, *([row.name] if named else []), *figures(row)] for row in report.rows]
    print_table(
        [first, *(["Name"] if named else []), "Pods", "Time", "Work", "Start-up", "Lost", "Total"],
        [*rows, ["Total", *([""] if named else []), *figures(report.total)]],
    )
    return print(f"Pods {span}, counting those that are billing now.")
