"""Renders the report.html of one run."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

from podlease.engines.simulate.program import page
from podlease.engines.simulate.program.agent_cards import agent_cards, avatar
from podlease.engines.simulate.program.page import chip, isolated, plural
from podlease.engines.simulate.program.plot import stance_plot
from podlease.engines.simulate.program.records import STANCES, Post, Round, Simulation

# Threads are shown open, longest first, until this many posts are on the page.
_OPEN_POSTS = 30
# These limits keep the page of a large run quick to open. The other outputs have everything.
_MOST_THREAD_POSTS, _MOST_ANSWERS = 500, 2000
_OPEN_ANSWERS = 12


def render(simulation: Simulation, summary: dict[str, Any]) -> str:
    counted = {"Personas": "agents", "Rounds": "rounds", "Posts": "posts"}
    counted["Changed stance"] = "ever_changed_stance"
    header = [
        f'<p class="lede">{_outcome(simulation.rounds)} {_returns(summary)}</p>',
        page.disclaimer(summary),
        page.warnings(_warnings(summary)),
        page.figures({label: summary[key] for label, key in counted.items()}),
    ]
    body = [_stances(simulation, summary), agent_cards(simulation), _interviews(simulation)]
    body += [_threads(simulation), page.footer(summary)]
    return page.page("Simulated debate", simulation.setup.goal, "\n".join(header), "\n".join(body))


def _outcome(rounds: Sequence[Round]) -> str:
    def split(finished: Round) -> str:
        scores = [post.score for post in finished.posts]
        support, oppose = sum(score > 0 for score in scores), sum(score < 0 for score in scores)
        return f"{support}&nbsp;in support, {oppose}&nbsp;opposed, {scores.count(0)}&nbsp;undecided"

    heard = [finished for finished in rounds if finished.posts]
    if not heard:
        return "Nobody has posted."
    last = f"After round {heard[-1].number}: <strong>{split(heard[-1])}</strong>."
    return last if len(heard) == 1 else f"{last} In round {heard[0].number} it was {split(heard[0])}."


def _returns(summary: dict[str, Any]) -> str:
    count = summary["ever_changed_stance"] - summary["changed_stance"]
    return f"{plural(count, 'agent')} changed stance and came back." if count else ""


def _warnings(summary: dict[str, Any]) -> Iterator[str]:
    if summary["status"] != "completed":
        ended = page.ENDINGS[summary["status"]]
        reason = f": {isolated(summary['error'])}" if summary["error"] else "."
        yield f"The run {ended} after {summary['rounds']} of {summary['rounds_planned']} rounds{reason}"
    if 0 < summary["agents"] < summary["agents_planned"]:
        yield f"The model gave only {summary['agents']} of {summary['agents_planned']} personas."
    if summary["failed_turns"]:
        yield f"{plural(summary['failed_turns'], 'turn')} had no usable answer, and so no post."
    if summary["earlier_versions"]:
        yield (
            f"Up to round {summary['earlier_versions'][-1]['through_round']}, the run was made with other "
            "versions or sampling settings, which summary.json gives."
        )


def _stances(simulation: Simulation, summary: dict[str, Any]) -> str:
    if not simulation.rounds:
        return ""
    missed = any(finished.misses for finished in simulation.rounds)
    legend = "".join(chip(stance) for stance in [*STANCES, *([None] if missed else [])])
    rows = (
        [finished.number, *finished.counts.values(), len(finished.misses), page.signed(finished.mean)]
        for finished in simulation.rounds
    )
    return f"""<section><h2>Stance by round</h2><figure class="card">
<figcaption>{legend}</figcaption>
<div class="axes">{stance_plot(simulation.rounds, len(simulation.panel.personas))}</div>
{page.news_list(page.played_events(summary))}
<details><summary>As a table</summary>{page.table(["round", *STANCES, "no answer", "mean"], rows)}</details>
</figure></section>"""


def _interviews(simulation: Simulation) -> str:
    people = {persona.id: persona for persona in simulation.panel.personas}
    last_stance = {post.agent: post.stance for post in simulation.posts}
    cards = []
    for interview in filter(None, map(simulation.interviews.get, simulation.questions)):
        shown, count = interview.answers[: _MOST_ANSWERS // len(simulation.questions)], len(interview.answers)
        answers = "".join(
            f'<div class="answer"><p class="byline"><a class="name" href="#agent-{answer.agent}">'
            f"{isolated(people[answer.agent].name)}</a>{chip(last_stance.get(answer.agent))}</p>"
            + (
                '<p class="quiet">The model gave no usable answer.</p></div>\n'
                if answer.text is None
                else f'<p dir="auto">{escape(answer.text)}</p></div>\n'
            )
            for answer in shown
        )
        label = plural(count, "answer")
        if len(shown) < count:
            label = f"The first {len(shown):,} of {label}. interviews.jsonl has them all"
        cards.append(
            f'<article class="card thread"><h3 dir="auto">{escape(interview.question)}</h3>'
            f"<details{' open' if count <= _OPEN_ANSWERS else ''}><summary>{label}</summary>{answers}"
            "</details></article>\n"
        )
    note = '<p class="quiet intro">Each agent was asked in private, after the last round.</p>'
    return f"<section><h2>Interviews</h2>{note}{''.join(cards)}</section>" if cards else ""


def _threads(simulation: Simulation) -> str:
    people = {persona.id: persona for persona in simulation.panel.personas}
    posts = {post.id: post for post in simulation.posts}
    thread_of: dict[str, list[Post]] = {}
    for post in posts.values():
        thread_of[post.id] = thread_of[post.reply_to] if post.reply_to else []
        thread_of[post.id].append(post)
    threads = [thread_of[post.id] for post in posts.values() if post.reply_to is None]

    def post_html(post: Post) -> str:
        author, answers = people[post.agent], ""
        if post.reply_to:
            other = people[posts[post.reply_to].agent]
            answers = f', <a href="#thread-{escape(post.reply_to)}">replying to {isolated(other.name)}</a>'
        return (
            f'<div class="post" id="thread-{escape(post.id)}">{avatar(author)}<div><p class="byline">'
            f'<a class="name" href="#agent-{author.id}">{isolated(author.name)}</a>{chip(post.stance)}'
            f'<span class="quiet">round {post.round}{answers}</span></p>'
            f'<p dir="auto">{escape(post.text)}</p></div></div>\n'
        )

    cards, shown = [], 0
    for thread in sorted(threads, key=len, reverse=True):
        if shown == _MOST_THREAD_POSTS:
            break
        first, *replies = thread[: _MOST_THREAD_POSTS - shown]
        shown += 1 + len(replies)
        count = f"{len(thread) - 1:,} {'reply' if len(thread) == 2 else 'replies'}"
        count = count if len(replies) == len(thread) - 1 else f"The first {len(replies):,} of {count}"
        below = (
            f"<details{' open' if shown <= _OPEN_POSTS else ''}>"
            f"<summary>{count}</summary>"
            f'<div class="replies">{"".join(map(post_html, replies))}</div></details>'
        )
        cards.append(f'<article class="card thread">{post_html(first)}{below if replies else ""}</article>\n')
    body, rest = "".join(cards[:_OPEN_POSTS]), cards[_OPEN_POSTS:]
    if rest:
        body += f"<details><summary>{plural(len(rest), 'more thread')}</summary>{''.join(rest)}</details>"
    if shown < len(posts):
        note = (
            f"These are the longest threads, with {shown:,} of the posts. posts.jsonl has all {len(posts):,}."
        )
        body = f'<p class="quiet intro">{note}</p>{body}'
    return f"<section><h2>Threads</h2>{body}</section>" if cards else ""
