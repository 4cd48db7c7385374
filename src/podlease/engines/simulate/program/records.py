"""What a simulation is made of. Checkpoints hold these records, and every output is derived from them."""

import hashlib
import json
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise

from podlease.shared.messages import VERSION

STANCES = {"strongly oppose": -2, "oppose": -1, "undecided": 0, "support": 1, "strongly support": 2}
DEFAULT_TEMPERATURE = 0.8
# Raise this with any change to what a prompt says, since runs of different versions can't be compared.
PROMPTS_VERSION = 2


@dataclass(frozen=True)
class Setup:
    """The settings that must not change on resuming.

    Rounds, replicates, questions and later events may be added, so that a run can be extended.
    """

    goal: str
    agents: int
    random_seed: int
    model: str
    document_sha256: str
    temperature: float = DEFAULT_TEMPERATURE
    # This is None where the model invents the panel.
    personas_sha256: str | None = None

    def rng(self, *purpose: object) -> random.Random:
        """Randomness that depends on neither the order in which answers arrive nor where a run resumed."""
        return random.Random(hashlib.sha256(repr((self.random_seed, *purpose)).encode()).digest())


@dataclass(frozen=True)
class Persona:
    """A simulated person. The job file and the outputs call one an agent, and refer to it by `id`."""

    id: int
    name: str
    # A table may give a band, such as "35-44". What a table leaves out is None or empty.
    age: int | str | None
    role: str
    concern: str
    angle: str
    # This is the view that the persona starts from.
    stance: str | None = None
    follows: list[int] = field(default_factory=list)
    traits: dict[str, str] = field(default_factory=dict)

    @property
    def description(self) -> str:
        """Who the persona is, as its prompts say it."""
        parts = (self.name, self.age, self.role, self.angle and f"who {self.angle}")
        sentences = [", ".join(str(part) for part in parts if part) + ".", self.concern]
        sentences += [f"{name}: {value}." for name, value in self.traits.items()]
        return " ".join(filter(None, sentences))


@dataclass(frozen=True)
class Event:
    """News that every agent reads, from that round on."""

    round: int
    text: str


@dataclass(frozen=True)
class Provenance:
    """What made a part of a run. A run that was resumed after an upgrade has more than one."""

    podlease_version: str = VERSION
    prompts_version: int = PROMPTS_VERSION
    model_revision: str | None = None
    sampling: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Post:
    """What one persona said in one round. `feed` lists the posts that it was shown."""

    id: str
    round: int
    agent: int
    reply_to: str | None
    text: str
    stance: str
    feed: list[str]

    @property
    def score(self) -> int:
        return STANCES[self.stance]


@dataclass(frozen=True)
class Miss:
    """A persona or a turn for which the model gave nothing usable."""

    agent: int
    error: str


@dataclass(frozen=True)
class Panel:
    """The personas of a simulation, and the tokens spent on drawing them."""

    personas: list[Persona]
    misses: list[Miss]
    usage: dict[str, int]
    provenance: Provenance = field(default_factory=Provenance)


@dataclass(frozen=True)
class Round:
    """One finished round, in which each persona had one turn."""

    number: int
    posts: list[Post]
    misses: list[Miss]
    usage: dict[str, int]
    # These are the texts of the events that the agents first read in this round.
    news: list[str] = field(default_factory=list)
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def counts(self) -> dict[str, int]:
        stated = Counter(post.stance for post in self.posts)
        return {stance: stated[stance] for stance in STANCES}

    @property
    def mean(self) -> float | None:
        return sum(post.score for post in self.posts) / len(self.posts) if self.posts else None


@dataclass(frozen=True)
class Answer:
    """What one persona said in private. Without a usable answer, it has the `error` instead."""

    agent: int
    text: str | None
    error: str | None = None


@dataclass(frozen=True)
class Interview:
    """One question, put to every persona after the last round."""

    question: str
    answers: list[Answer]
    usage: dict[str, int]


@dataclass
class Simulation:
    """One run of a simulation, as far as it has got. Its `setup` has the seed of its own replicate."""

    setup: Setup
    planned_rounds: int
    panel: Panel
    rounds: list[Round] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)
    # These are the finished ones, by their questions.
    interviews: dict[str, Interview] = field(default_factory=dict)
    replicate: int = 1

    @property
    def is_complete(self) -> bool:
        return len(self.rounds) == self.planned_rounds and len(self.interviews) == len(self.questions)

    def news_of(self, number: int) -> list[str]:
        """The texts of the events that start in that round."""
        return [event.text for event in self.events if event.round == number]

    @property
    def posts(self) -> list[Post]:
        return [post for finished in self.rounds for post in finished.posts]

    def posts_by_agent(self) -> dict[int, list[Post]]:
        found: dict[int, list[Post]] = {persona.id: [] for persona in self.panel.personas}
        for post in self.posts:
            found[post.agent].append(post)
        return found


def moves(own: Sequence[Post]) -> dict[str, str]:
    """Of one agent's posts in order, the id of each at which its stance moved, with the stance before."""
    return {post.id: before.stance for before, post in pairwise(own) if post.stance != before.stance}


def panel_digest(personas: Sequence[Persona]) -> str:
    """A digest by which two runs can be seen to have had the same people."""
    return hashlib.sha256(json.dumps([asdict(persona) for persona in personas]).encode()).hexdigest()
