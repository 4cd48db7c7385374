"""The report's SVG. Widths are percentages, so a plot fills any screen while its labels keep their size."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from podlease.engines.simulate.program.page import signed, tone
from podlease.engines.simulate.program.records import Round

# The style sheet has this many colours for series: `c0`, `c1` and so on.
COLOURS = 8
_TOP, _HEIGHT = 24, 200
_MEAN_TOP, _MEAN_HEIGHT = 274, 96
_SERIES_HEIGHT = 260
_MOST_LABELS, _MOST_DOTS = 8, 20

_Entries = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Series:
    """A line with a band, from a summary's `stance_by_round`. `runs` are those of its single runs."""

    colour: str
    spread: _Entries
    runs: Sequence[_Entries] = ()


def stance_plot(rounds: Sequence[Round], agents: int) -> str:
    """A column of the agents' stances for each round, above a line of their mean."""
    count, bottom = len(rounds), _MEAN_TOP + _MEAN_HEIGHT

    def y(score: float) -> float:
        return _MEAN_TOP + _MEAN_HEIGHT * (2 - score) / 4

    parts = [_rule(_TOP + _HEIGHT * (1 - share), f"{share:.0%}") for share in (0, 0.5, 1)]
    parts += [_rule(y(score), label) for score, label in ((2, "+2"), (0, "0"), (-2, "−2"))]
    parts += _round_axis(count, bottom, [finished.number for finished in rounds if finished.news])
    parts.append(f'<text class="over" x="0" y="{_MEAN_TOP - 12}">Mean (+2 is strongly support)</text>')
    width = 100 / count * (0.72 if count <= 40 else 1)
    for finished in rounds:
        parts += _column(finished, agents, _x(finished.number, count), width, count <= 12)
    means = [(finished.number, finished.mean) for finished in rounds if finished.mean is not None]
    parts += [
        f'<line class="mean" x1="{_x(n1, count):.2f}%" y1="{y(m1):.1f}" '
        f'x2="{_x(n2, count):.2f}%" y2="{y(m2):.1f}"/>'
        for (n1, m1), (n2, m2) in pairwise(means)
    ]
    return _svg([*parts, *_dots(means, count, y)], bottom, "Stance by round")


def means_plot(series: Sequence[Series], news: Collection[int]) -> str:
    """The mean stance by round of each series, with a band from its lowest run to its highest."""
    count, bottom = max(entry["round"] for each in series for entry in each.spread), _TOP + _SERIES_HEIGHT

    def y(score: float) -> float:
        return _TOP + _SERIES_HEIGHT * (2 - score) / 4

    def points(entries: _Entries, key: str) -> str:
        known = (entry for entry in entries if entry[key] is not None)
        return " ".join(f"{_x(entry['round'], count):.2f},{y(entry[key]):.1f}" for entry in known)

    bands, lines, dots = [], [], []
    for each in series:
        outline = f"{points(each.spread, 'max')} {points(each.spread[::-1], 'min')}"
        bands.append(f'<polygon class="band {each.colour}" points="{outline}"/>')
        lines += [
            f'<polyline class="run {each.colour}" points="{points(run, "mean")}"/>' for run in each.runs
        ]
        lines.append(f'<polyline class="{each.colour}" points="{points(each.spread, "mean")}"/>')
        means = [(entry["round"], entry["mean"]) for entry in each.spread]
        dots.append(f'<g class="{each.colour}">{"".join(_dots(means, count, y))}</g>')
    parts = [_rule(y(score), f"{score:+}".replace("-", "−") if score else "0") for score in range(-2, 3)]
    # A polygon's points can't be percentages, so they lie in a box 100 wide that is stretched to fit.
    stretched = (
        f'<svg width="100%" height="{bottom}" viewBox="0 0 100 {bottom}" preserveAspectRatio="none">'
        f"{''.join(bands + lines)}</svg>"
    )
    return _svg([*parts, *_round_axis(count, bottom, news), stretched, *dots], bottom, "Mean stance by round")


def _svg(parts: Sequence[str], bottom: int, label: str) -> str:
    return (
        f'<svg class="plot" width="100%" height="{bottom + 30}" role="img" '
        f'aria-label="{label}. A table below has the figures.">{"".join(parts)}</svg>'
    )


def _x(number: float, count: int) -> float:
    """The middle of a round, as a percentage of the plot's width."""
    return (number - 0.5) * 100 / count


def _round_axis(count: int, bottom: int, news: Collection[int]) -> Iterator[str]:
    """The rounds' numbers, and a mark before each round in which news came."""
    step = next(step for step in _round_numbers() if count / step <= _MOST_LABELS)
    for number in [*([1] if step > 2 else []), *range(step, count + 1, step)]:
        label = f"Round {number}" if count <= 4 else number
        yield f'<text class="mid" x="{_x(number, count):.2f}%" y="{bottom + 22}">{label}</text>'
    labelled_at = -100.0
    for number in sorted(news):
        x = _x(number - 0.5, count)
        yield (
            f'<line class="event" x1="{x:.2f}%" x2="{x:.2f}%" y1="{_TOP - 8}" y2="{bottom}">'
            f"<title>News from round {number}</title></line>"
        )
        if x - labelled_at >= 14:  # A label any closer would run into the last one on a phone.
            labelled_at = x
            yield f'<text class="mid event" x="{x:.2f}%" y="{_TOP - 13}">News</text>'


def _dots(means: Sequence[tuple[int, float]], count: int, y: Callable[[float], float]) -> Iterator[str]:
    for number, mean in means if len(means) <= _MOST_DOTS else ():
        yield (
            f'<circle cx="{_x(number, count):.2f}%" cy="{y(mean):.1f}" r="4">'
            f"<title>Mean {signed(mean)}</title></circle>"
        )


def _column(finished: Round, agents: int, middle: float, width: float, labelled: bool) -> Iterator[str]:
    top = float(_TOP + _HEIGHT)
    for stance, count in [*finished.counts.items(), (None, len(finished.misses))]:
        if not count:
            continue
        height = _HEIGHT * count / agents
        top -= height
        yield (
            f'<rect class="{tone(stance)}" x="{middle - width / 2:.2f}%" y="{top:.1f}" width="{width:.2f}%" '
            f'height="{height:.1f}"><title>Round {finished.number}: {count} {stance or "with no answer"}'
            "</title></rect>"
        )
        if labelled and height >= 16:
            y = top + height / 2 + 4
            yield f'<text class="mid count {tone(stance)}" x="{middle:.2f}%" y="{y:.1f}">{count}</text>'


def _rule(y: float, label: str) -> str:
    return f'<line x2="100%" y1="{y}" y2="{y}"/><text class="end" x="-8" y="{y + 4}">{label}</text>'


def _round_numbers() -> Iterator[int]:
    scale = 1
    while True:
        yield from (scale, 2 * scale, 5 * scale)
        scale *= 10
