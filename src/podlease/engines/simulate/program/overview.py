"""Renders the reports over several runs: the replicates of a study, and the scenarios of a sweep.

They say what the runs did, and how far that could be the seeds' doing. They claim nothing about real people.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from podlease.engines.simulate.program import page
from podlease.engines.simulate.program.page import isolated, plural, signed
from podlease.engines.simulate.program.plot import COLOURS, Series, means_plot

_SPREAD_COLUMNS = ("runs", "mean", "standard deviation", "lowest", "highest")
_SCALE = "The scale runs from −2 (strongly oppose) to +2 (strongly support)."
_SEEDS_ONLY = (
    "The spread shows what the random seed alone does to this model and this panel. "
    "It is no margin of error for real people."
)
# More lines of single runs than this would only hide the band.
_MOST_RUN_LINES = 20
# A gap between two scenarios is called clear only if the seeds alone would open it this rarely, or less.
_CLEAR_ODDS = 20

Summary = Mapping[str, Any]


def render_replicates(summary: Summary, runs: Mapping[int, Summary]) -> str:
    by_round, events = summary["stance_by_round"], page.played_events(summary)
    header = [
        f'<p class="lede">{_outcome(by_round[-1]) if by_round else "Nobody has posted."}</p>',
        f'<p class="note">{_SCALE} {_SEEDS_ONLY}</p>',
        page.disclaimer(summary),
        page.warnings(_replicate_warnings(summary)),
        page.figures(
            {
                "Runs completed": summary["replicates"],
                "Personas": summary["agents"],
                "Rounds": summary["rounds"],
                "Posts": summary["posts"],
            }
        ),
    ]
    body = []
    if by_round:
        own = [run["stance_by_round"] for run in runs.values()] if len(runs) <= _MOST_RUN_LINES else []
        plot = means_plot([Series("c0", by_round, own)], {event["round"] for event in events})
        rows = ([entry["round"], *_spread(entry)] for entry in by_round)
        body.append(f"""<section><h2>Mean stance by round</h2><figure class="card">
<figcaption class="quiet">The thick line is the mean of the runs. The band reaches from the lowest run to the
highest.</figcaption><div class="axes">{plot}</div>{page.news_list(events)}
<details{" open" if len(by_round) <= 12 else ""}><summary>As a table</summary>
{page.table(["round", *_SPREAD_COLUMNS], rows)}</details></figure></section>""")
    listed = (
        [
            f'<a href="{number}/report.html">Run {number}</a>',
            *(run[name] for name in ("random_seed", "status", "rounds", "ever_changed_stance")),
            signed(run["final_mean"]),
        ]
        for number, run in runs.items()
    )
    head = ["report", "seed", "status", "rounds", "changed stance", "last mean"]
    body.append(f"""<section><h2>The runs</h2>
<p class="quiet intro">Each run's own report has its agents, posts and interviews.</p>
<div class="card">{page.table(head, listed)}</div></section>""")
    body.append(page.footer(summary))
    return page.page("Simulated study", summary["goal"], "\n".join(header), "\n".join(body))


def render_scenarios(summary: Summary) -> str:
    """The page for a sweep's summary. At least one of its scenarios has a round with posts."""
    scenarios = [each for each in summary["scenarios"] if each["stance_by_round"]]
    plotted, goals = scenarios[:COLOURS], list(dict.fromkeys(each["goal"] for each in scenarios))
    header = [
        f'<p class="lede">{plural(len(summary["scenarios"]), "scenario")}, side by side.</p>',
        f'<p class="note">{_SCALE} {_SEEDS_ONLY}</p>',
        '<p class="note">Every post is model-made. This is not a poll.</p>',
        page.warnings(_scenario_warnings(summary, scenarios, goals)),
    ]
    series = [Series(f"c{at}", each["stance_by_round"]) for at, each in enumerate(plotted)]
    legend = "".join(
        f'<span class="chip key c{at}">{each["member"]}: {isolated(each["label"])}</span>'
        for at, each in enumerate(plotted)
    )
    readers: dict[tuple[int, str], list[str]] = {}
    for each in plotted:
        for event in page.played_events(each):
            readers.setdefault((event["round"], event["text"]), []).append(str(each["member"]))
    events = [
        {"round": number, "text": f"{text} (scenario {', '.join(members)})"}
        for (number, text), members in sorted(readers.items())
    ]
    rows = (
        [
            f'<a href="{each["member"]}/report.html">Scenario {each["member"]}</a>',
            each["stance_by_round"][-1]["round"],
            *_spread(each["stance_by_round"][-1]),
        ]
        for each in scenarios
    )
    findings = "".join(f"<li>{_compared(each, scenarios[0])}</li>" for each in scenarios[1:])
    if len(scenarios) > 2:
        findings += (
            "<li>The more scenarios are compared, the likelier it is that one stands apart by chance.</li>"
        )
    body = f"""<section><h2>Mean stance by round</h2><figure class="card">
<figcaption>{legend}</figcaption>
<div class="axes">{means_plot(series, {number for number, _ in readers})}</div>
<p class="quiet">A line is the mean of a scenario's runs. Its band reaches from the lowest run to the highest.</p>
{page.news_list(events)}</figure></section>
<section><h2>How they ended</h2><div class="card">{page.table(["report", "round", *_SPREAD_COLUMNS], rows)}
<ul class="findings">{findings}</ul></div></section>
<footer>Made by podlease. Each scenario's own report says with which model and settings.</footer>"""
    return page.page("Simulated scenarios", goals[0], "\n".join(header), body)


def _spread(entry: Summary) -> list[object]:
    if entry["sd"] is None:
        return [entry["runs"], signed(entry["mean"]), "", "", ""]
    return [entry["runs"], signed(entry["mean"]), f"{entry['sd']:.2f}", *map(signed, _ends(entry))]


def _ends(entry: Summary) -> tuple[float, float]:
    return entry["min"], entry["max"]


def _outcome(last: Summary) -> str:
    start = f"After round {last['round']}, the mean stance is <strong>{signed(last['mean'])}</strong>"
    low, high = _ends(last)
    if last["runs"] == 1:
        return f"{start}. Only one run got this far, so there is no spread to give."
    spread = f"They range from {signed(low)} to {signed(high)}" if low < high else "All have that mean"
    sides = ", so they disagree on which side is ahead" if low < 0 < high else ""
    return f"{start} over {last['runs']} runs. {spread}{sides}."


def _replicate_warnings(summary: Summary) -> Iterator[str]:
    if summary["status"] != "completed":
        reason = f": {isolated(summary['error'])}" if summary["error"] else "."
        yield (
            f"The study {page.ENDINGS[summary['status']]} with {summary['replicates']} of "
            f"{summary['replicates_planned']} runs completed{reason}"
        )
        yield "A round's figures cover only the runs that finished it."
    if summary["failed_turns"]:
        yield f"{plural(summary['failed_turns'], 'turn')} had no usable answer, and so no post."
    if summary["mixed_versions"]:
        yield "Not all rounds were made with the same versions and settings. Each run's summary.json has its own."


def _scenario_warnings(summary: Summary, heard: Sequence[Summary], goals: Sequence[str]) -> Iterator[str]:
    if unfinished := [str(each["member"]) for each in summary["scenarios"] if each["status"] != "completed"]:
        yield f"These scenarios did not complete, and count only as far as they got: {', '.join(unfinished)}."
    if not summary["same_panel"]:
        yield (
            "The scenarios have different panels, so a difference between them may be the people's. "
            "Give them one panel with <code>personas</code>."
        )
    if len(goals) > 1:
        yield "The scenarios debate different questions. The title is the first one's."
    if len(heard) > COLOURS:
        yield f"The plot has the first {COLOURS} scenarios, and the table has all."


def _compared(scenario: Summary, base: Summary) -> str:
    """What the runs of a scenario say against those of the first, in the last round that both have."""
    name, other = f"Scenario {scenario['member']}", f"scenario {base['member']}"
    theirs = {entry["round"]: entry for entry in base["stance_by_round"]}
    ours = next((each for each in reversed(scenario["stance_by_round"]) if each["round"] in theirs), None)
    if ours is None:
        return f"{name} has no round in common with {other}."
    first = theirs[ours["round"]]
    gap = ours["mean"] - first["mean"]
    place = f"{abs(gap):.2f} {'above' if gap > 0 else 'below'}" if round(gap, 2) else "level with"
    start = f"{name} is {place} {other} in round {ours['round']}."
    if min(ours["runs"], first["runs"]) == 1:
        return f"{start} One run can't tell a difference from chance: set <code>replicates</code>."
    if ours["min"] <= first["max"] and first["min"] <= ours["max"]:
        return f"{start} Their runs overlap, so this does not show that they differ."
    # Of all the equally likely orders of the runs, two put one scenario wholly above the other.
    odds = math.comb(ours["runs"] + first["runs"], ours["runs"]) // 2
    rarity = f"1 time in {odds:,}" if odds <= 10**6 else "less than 1 time in a million"
    verdict = "" if odds >= _CLEAR_ODDS else " That is too often to rule out: add <code>replicates</code>."
    return (
        f"{start} Their runs do not overlap. Runs that differ only in their seeds do that {rarity}.{verdict}"
    )
