"""What all reports share. Each is one file, with no script and nothing to fetch. Outside text is escaped."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from podlease.engines.simulate.program.records import STANCES
from podlease.engines.simulate.program.style import CSS
from podlease.engines.simulate.program.text import clip

_LONG_GOAL = 160
ENDINGS = {"running": "was still going", "stopped": "was stopped", "failed": "failed"}


def page(kind: str, goal: str, header: str, body: str) -> str:
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(clip(goal, 200))}</title>
<style>{CSS}</style>
</head>
<body>
<main>
<header>
<p class="eyebrow">{kind}</p>
<h1{' class="long"' if len(goal) > _LONG_GOAL else ""}>{isolated(goal)}</h1>
{header}
</header>
{body}
</main>
</body>
</html>
"""


def isolated(text: str) -> str:
    """Outside text within a line. Right-to-left text then does not reorder the words around it."""
    return f"<bdi>{escape(text)}</bdi>"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def signed(score: float | None) -> str:
    return "" if score is None else f"{round(score, 2) + 0.0:+.2f}".replace("-", "−")


def tone(stance: str | None) -> str:
    """The CSS class that gives a stance its colour."""
    return "none" if stance is None else f"s{STANCES[stance] + 2}"


def chip(stance: str | None) -> str:
    return f'<span class="chip {tone(stance)}">{stance or "no answer"}</span>'


def warnings(lines: Iterable[str]) -> str:
    return "".join(f'<p class="note warning">{line}</p>' for line in lines)


def figures(values: Mapping[str, int]) -> str:
    cells = "".join(f"<div><dt>{label}</dt><dd>{value:,}</dd></div>" for label, value in values.items())
    return f'<dl class="figures">{cells}</dl>'


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table of cells that are HTML already."""
    lines = ["".join(f"<th>{name}</th>" for name in head)]
    lines += ("".join(f"<td>{cell}</td>" for cell in row) for row in rows)
    return f'<div class="scroll"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def played_events(summary: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The events that the agents got as far as reading."""
    return [event for event in summary["events"] if event["round"] <= summary["rounds"]]


def news_list(events: Iterable[Mapping[str, Any]]) -> str:
    return "".join(
        f'<p class="news"><strong>News from round {event["round"]}:</strong> {isolated(event["text"])}</p>'
        for event in events
    )


def disclaimer(summary: Mapping[str, Any]) -> str:
    model = isolated(summary["model"])
    made = f"Everyone here is model-made: {model} invented these people and wrote their posts."
    if summary["personas_given"]:
        made = f"Every post here is model-made: {model} played the people of a table, who said none of this."
    return f'<p class="note">{made}\nThis is not a poll, and what they claim may be false.</p>'


def footer(summary: Mapping[str, Any]) -> str:
    revision = f" at revision {isolated(summary['model_revision'])}" if summary["model_revision"] else ""
    return f"""<footer>Made by podlease {isolated(summary["podlease_version"])} (prompts of version
{summary["prompts_version"]}) with {isolated(summary["model"])}{revision}, temperature
{summary["temperature"]:g} and random seed {summary["random_seed"]}.
{plural(summary["calls"], "model call")}, {summary["prompt_tokens"]:,} tokens read and
{summary["completion_tokens"]:,} written. {plural(summary["bad_answers"], "answer")} discarded as unusable,
{plural(summary["repeats"], "post")} kept though much like an earlier one.</footer>"""
