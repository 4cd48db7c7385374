import re

import typer
from typer.testing import CliRunner

from podlease.cli import app


def test_help_lists_every_command_once_under_a_heading_for_its_task():
    listing = CliRunner().invoke(app, ["--help"]).output.partition("Start a job:")[2]
    assert sorted(re.findall(r"^  (\w+) ", listing, re.MULTILINE)) == sorted(
        typer.main.get_command(app).commands
    )
    assert re.search(r"^Work on a job's pod:\n  shell ", listing, re.MULTILINE)
    assert "Commands:" not in listing
