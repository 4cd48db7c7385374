"""The report's card for each agent: who it is, and its posts in order, with those where its stance moved."""

from collections.abc import Sequence
from html import escape
from itertools import groupby

from podlease.engines.simulate.program.page import chip, isolated, plural, tone
from podlease.engines.simulate.program.records import Persona, Post, Simulation, moves
from podlease.engines.simulate.program.text import clip

# The cards of a run hold this many posts together, which keeps its page quick to open.
_MOST_POSTS = 12_000
# In a run of no more posts than this, the cards are open.
_OPEN_POSTS = 30
# A larger panel's cards are folded away in groups of this size, which a browser lays out only when opened.
_GROUP_AGENTS = 50
_MOST_STRIPES, _MOST_NAMED, _TRAIT_BYTES = 50, 8, 400


def avatar(persona: Persona) -> str:
    initials = "".join(word[0] for word in persona.name.split() if word[0].isalpha())[:2].upper()
    hue = persona.id * 137 % 360
    return f'<span class="avatar" style="--hue:{hue}" aria-hidden="true">{isolated(initials)}</span>'


def agent_cards(simulation: Simulation) -> str:
    personas = simulation.panel.personas
    if not personas:
        return ""
    cards, parts = _Cards(simulation), []
    for start in range(0, len(personas), _GROUP_AGENTS):
        group = personas[start : start + _GROUP_AGENTS]
        html = "".join(map(cards.card, group))
        if len(personas) > _GROUP_AGENTS:
            ends = f"{isolated(group[0].name)} to {isolated(group[-1].name)}"
            label = f"Personas {start + 1:,} to {start + len(group):,}: {ends}"
            html = f"<details><summary>{label}</summary>{html}</details>"
        parts.append(html)
    return f"<section><h2>Personas</h2>{''.join(parts)}</section>"


class _Cards:
    """Draws the cards of one run."""

    def __init__(self, simulation: Simulation) -> None:
        self._rounds, self._history = simulation.rounds, simulation.posts_by_agent()
        self._names = {persona.id: persona.name for persona in simulation.panel.personas}
        self._authors = {post.id: post.agent for post in simulation.posts}

    def card(self, persona: Persona) -> str:
        about = ", ".join(isolated(str(part)) for part in (persona.role, persona.age) if part)
        concern = f'<p dir="auto">{escape(persona.concern)}</p>' if persona.concern else ""
        return (
            f'<article class="card persona" id="agent-{persona.id}"><div class="who">{avatar(persona)}<div>'
            f'<h3>{isolated(persona.name)}</h3><p class="quiet">{about}</p></div></div>'
            f"{concern}{self._background(persona)}{self._journey(persona)}</article>\n"
        )

    def _background(self, persona: Persona) -> str:
        sentences = [f"Asked for as someone who {escape(persona.angle)}."] if persona.angle else []
        if persona.stance:
            sentences.append(f"Starting view: {escape(persona.stance)}.")
        if traits := "; ".join(f"{name}: {value}" for name, value in persona.traits.items()):
            sentences.append(f"{isolated(clip(traits, _TRAIT_BYTES))}.")
        if persona.follows:
            named = ", ".join(map(self._link, persona.follows[:_MOST_NAMED]))
            others = len(persona.follows) - _MOST_NAMED
            sentences.append(f"Follows {named}{f' and {others:,} more' if others > 0 else ''}.")
        return f'<p class="quiet">{" ".join(sentences)}</p>' if sentences else ""

    def _journey(self, persona: Persona) -> str:
        if not (own := self._history[persona.id]):
            return ""
        moved = moves(own)
        # Where not all fit, the first post, the last, and those at which the stance moved go before the rest.
        by_worth = sorted(own, key=lambda post: (post not in (own[0], own[-1]), post.id not in moved))
        shown = sorted(by_worth[: _MOST_POSTS // len(self._names)], key=lambda post: post.round)
        turning = [post for post in shown if post.id in moved][:_MOST_NAMED]
        path = [chip(own[0].stance)]
        path += (f'<a href="#{escape(post.id)}">{chip(post.stance)}</a>' for post in turning)
        if len(turning) < len(moved):
            path.append(f"… {chip(own[-1].stance)}")
        label = f"Follow {isolated(persona.name)} through {plural(len(self._rounds), 'round')}"
        if len(shown) < len(own):
            label += f" ({len(shown):,} of {len(own):,} posts; posts.jsonl has them all)"
        steps = "".join(self._step(post, moved.get(post.id)) for post in shown)
        return (
            f'{self._strip(own)}<p class="path">{"→".join(path)}</p>'
            f"<details{' open' if len(self._authors) <= _OPEN_POSTS else ''}><summary>{label}</summary>"
            f'<ol class="steps">{steps}</ol></details>'
        )

    def _step(self, post: Post, before: str | None) -> str:
        said = post.stance if before is None else f"<mark>moved from {before} to {post.stance}</mark>"
        news = ", after the news" if self._rounds[post.round - 1].news else ""
        reply = f", replying to {self._link(self._authors[post.reply_to])}" if post.reply_to else ""
        return (
            f'<li id="{escape(post.id)}" class="{tone(post.stance)}">Round {post.round}{news}: {said}{reply}'
            f'<p dir="auto">{escape(post.text)}</p></li>'
        )

    def _strip(self, own: Sequence[Post]) -> str:
        """The agent's stance from the first round to the last. Of a long run it shows evenly spaced rounds."""
        stated, count = {post.round: post.stance for post in own}, len(self._rounds)
        numbers = range(1, count + 1, -(-count // _MOST_STRIPES))
        stripes = "".join(
            f'<i class="{tone(stance)}" style="flex:{len(list(run))}"></i>'
            for stance, run in groupby(numbers, stated.get)
        )
        return f'<div class="strip" aria-hidden="true">{stripes}</div>'

    def _link(self, agent: int) -> str:
        return f'<a href="#agent-{agent}">{isolated(self._names[agent])}</a>'
