"""One agent's turn: what it reads, what it remembers, and what it posts."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from podlease.engines.simulate.program.briefing import LEANINGS, Briefing
from podlease.engines.simulate.program.prompting import Fields, Prompter, Question, Room
from podlease.engines.simulate.program.records import STANCES, Persona, Post, Simulation
from podlease.engines.simulate.program.text import alike, clip, quotes

FEED_POSTS = 6
FEED_ROUNDS = 3
MEMORY_POSTS = 3
_TASK = "You are one of them. Your stance may change."


def introduce(persona: Persona, max_bytes: int) -> str:
    return f"You are {clip(persona.description, max_bytes // 4)}\n"


def memory(own: Sequence[Post], max_bytes: int) -> str:
    """Reminds an agent of its last posts, and of how its stance has moved."""
    if not own:
        return ""
    stances = [stance for stance, _ in groupby(post.stance for post in own)][-4:]
    said = quotes([post.text for post in reversed(own[-MEMORY_POSTS:])], max_bytes // 6)
    lines = "".join(f"- {quote}\n" for quote in reversed(said))
    return f"You said before:\n{lines}Your stance was: {', then '.join(stances)}.\n\n"


class Turns:
    """The turns of a simulation's next round. What they all look up is worked out once."""

    def __init__(self, simulation: Simulation, briefing: Briefing, prompter: Prompter) -> None:
        self.number = len(simulation.rounds) + 1
        self._setup, self._briefing, self._prompter = simulation.setup, briefing, prompter
        self._names = {persona.id: persona.name for persona in simulation.panel.personas}
        self._history = simulation.posts_by_agent()
        recent = (post for finished in simulation.rounds[-FEED_ROUNDS:] for post in finished.posts)
        self._latest_by = {post.agent: post for post in recent}
        self._latest = list(self._latest_by.values())
        authors = {post.id: post.agent for post in simulation.posts}
        self._replies_to: defaultdict[int, list[Post]] = defaultdict(list)
        for post in self._latest:
            if post.reply_to is not None:
                self._replies_to[authors[post.reply_to]].append(post)

    def feed(self, persona: Persona) -> list[Post]:
        """The latest post of some of the others: replies to the agent, then a draw from those it follows.

        An agent that follows nobody draws from everyone.
        """
        rng, replies = self._setup.rng("feed", self.number, persona.id), self._replies_to[persona.id]
        replies = rng.sample(replies, min(len(replies), FEED_POSTS // 2))
        heard = self._latest
        if persona.follows:
            heard = [self._latest_by[agent] for agent in persona.follows if agent in self._latest_by]
        drawn = rng.sample(heard, min(len(heard), FEED_POSTS + 1))  # One of them may be the agent's own.
        others = [post for post in drawn if post.agent != persona.id and post not in replies]
        return (replies + others)[:FEED_POSTS]

    async def take(self, persona: Persona) -> Post:
        """Asks the model for a persona's post. Raises NoAnswerError if it gives none."""
        number, own, feed = self.number, self._history[persona.id], self.feed(persona)
        longest, replies = self._prompter.post_characters, self._replies_to[persona.id]
        texts = [f"{self._names[p.agent]}{', to you' if p in replies else ''}: {p.text}" for p in feed]
        leaning = f"{LEANINGS[persona.stance]} " if persona.stance and not own else ""

        def compose(room: Room) -> Question:
            who, heard = introduce(persona, room.max_bytes), quotes(texts, room.max_bytes // 3)
            fields: Fields = {"stance": list(STANCES), "post": longest}
            others = reply = ""
            if heard:
                others = (
                    "Others said:\n" + "".join(f"{n}. {text}\n" for n, text in enumerate(heard, 1)) + "\n"
                )
                reply = '"reply_to" (the number you answer, or 0), '
                fields = {"reply_to": list(range(len(heard) + 1)), **fields}
            # The persona and the answer's form come last. Any earlier, and a small model copies its feed.
            request = (
                f"{memory(own, room.max_bytes)}{others}{who}{leaning}"
                f'Answer in JSON: {reply}"stance" (support or oppose, perhaps strongly, or undecided) and "post" '
                f"(a new argument, under {longest // 9} words, in the debate's language). "
                'Speak as "I", in whole sentences: how would it change your life?'
            )
            about = " ".join([who, *heard[:1]])
            return self._briefing.question(
                room, _TASK, request, fields, number=number, agent=persona.id, about=about
            )

        seen = [*feed, *own[-MEMORY_POSTS:]]
        values, question = await self._prompter.ask(
            compose,
            self._setup.rng("turn", number, persona.id),
            is_repeat=lambda answer: any(alike(answer["post"], post.text) for post in seen),
        )
        choices = question.fields.get("reply_to")
        shown = [post.id for post in feed[: len(choices) - 1]] if isinstance(choices, list) else []
        reply_to = shown[values["reply_to"] - 1] if values.get("reply_to") else None
        return Post(
            f"r{number}a{persona.id}", number, persona.id, reply_to, values["post"], values["stance"], shown
        )
