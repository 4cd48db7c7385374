"""Lays a prompt out: first what every agent reads, and then what is the agent's own."""

from collections.abc import Sequence
from dataclasses import dataclass

from podlease.engines.simulate.program.document import Document
from podlease.engines.simulate.program.prompting import Fields, Question, Room
from podlease.engines.simulate.program.records import Event
from podlease.engines.simulate.program.text import clip, quotes, size

# A prompt says a stance in these words.
LEANINGS = {
    "strongly oppose": "You strongly oppose it.",
    "oppose": "You oppose it.",
    "undecided": "You are undecided.",
    "support": "You support it.",
    "strongly support": "You strongly support it.",
}


@dataclass(frozen=True)
class Briefing:
    """What every agent reads: the document, the question under debate and the news."""

    document: Document
    goal: str
    events: Sequence[Event]
    agents: int

    def whole(self, task: str, number: int) -> str:
        """The shared part of the prompts of round `number`, with nothing cut. The panel is drawn in round 0."""
        return f"{self.document.text}\n\n{_debate(self.goal, self._news(number), task)}"

    def question(
        self, room: Room, task: str, own: str, fields: Fields, *, number: int, agent: int, about: str = ""
    ) -> Question:
        """An agent's prompt. Of a document that is too long, it gets passages on the goal and on `about`."""
        if room.is_whole:
            return Question(self.whole(task, number), own, fields)
        goal = clip(self.goal, room.max_bytes // 6)
        # Where not all the news fits, the latest is kept.
        news = quotes(self._news(number)[::-1], room.max_bytes // 6)[::-1]
        left = max(room.max_bytes // 8, room.max_bytes - size(goal + own + "".join(news)))
        excerpt = self.document.excerpt(
            min(room.max_bytes * 3 // 4, left),
            about=f"{goal} {about}",
            reading=number * self.agents + agent - 1,
        )
        return Question(_debate(goal, news, task), f"From the document:\n{excerpt}\n\n{own}", fields)

    def _news(self, number: int) -> list[str]:
        return [event.text for event in self.events if event.round <= number]


def _debate(goal: str, news: Sequence[str], task: str) -> str:
    return "\n\n".join([f"People are debating: {goal}", *(f"News: {text}" for text in news), task])
