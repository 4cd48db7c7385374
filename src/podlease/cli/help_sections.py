"""The list of commands in `podlease --help`, under a heading for each kind of task.

Typer groups commands only in its Rich output, whose imports would slow `--help` down.
"""

from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup


def add_command(app: typer.Typer, section: str, command: Callable[..., None] | typer.Typer) -> None:
    """Register a command, or a named group of subcommands, under a heading."""
    if isinstance(command, typer.Typer):
        app.add_typer(command, name=str(command.info.name), rich_help_panel=section)
        return
    # Left to itself, the list of commands cuts each description off at one line.
    summary = (command.__doc__ or "").partition(". ")[0].rstrip(".") + "."
    app.command(command.__name__.rstrip("_"), short_help=summary, rich_help_panel=section)(command)


class SectionedGroup(TyperGroup):
    """Lists each command under the heading that `add_command` gave it."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        sections: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            assert isinstance(command, TyperCommand | TyperGroup)
            row = name.ljust(width), command.get_short_help_str(formatter.width)
            sections.setdefault(command.rich_help_panel or "Commands", []).append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)
