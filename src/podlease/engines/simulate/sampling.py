"""What a simulation will ask of its model, for the estimate."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from podlease.engines.simulate.program.prompting import (
    MAX_PROMPT_BYTES,
    MAX_SHARED_BYTES,
    shared_tokens_allowed,
)
from podlease.engines.simulate.program.records import Persona
from podlease.engines.simulate.program.text import size
from podlease.engines.simulate.program.turns import FEED_POSTS, MEMORY_POSTS
from podlease.engines.workload import InputSample, Workload, excerpt

# These are usual sizes: of a post, of an invented persona, of the instructions, and of an answer with its JSON.
_POST_BYTES, _PERSONA_BYTES, _TASK_BYTES, _ANSWER_TOKENS = 300, 300, 350, 90
_BYTES_A_TOKEN = 4


def sample_document(data: bytes, people: Sequence[Persona] | None) -> InputSample:
    """The sample's rows are the user's own `people`, if there are any."""
    text = data.decode(errors="replace")
    return InputSample(
        rows=len(people) if people else 1,
        row_bytes=fmean(size(person.description) for person in people) if people else 0,
        prompt_bytes=len(data),
        texts=[excerpt(text, tenth / 10) for tenth in range(10)],
    )


def debate_workload(config: Mapping[str, Any], sample: InputSample, context: int | None) -> Workload:
    """Each agent is asked for its persona unless that is given, and in each replicate once a round and question."""
    is_given, rounds, replicates = bool(config.get("personas")), config["rounds"], config.get("replicates", 1)
    agents, questions = sample.rows if is_given else config["agents"], len(config.get("interview", ()))
    steps = replicates * (rounds + questions) + (not is_given)
    requests, room = agents * steps, min(MAX_PROMPT_BYTES, 3 * (context or MAX_PROMPT_BYTES))
    # The first round has no posts to quote, and an interview has no feed.
    feeds = min(FEED_POSTS, agents - 1) * (rounds - 1)
    memories = (
        sum(min(MEMORY_POSTS, earlier) for earlier in range(rounds)) + min(MEMORY_POSTS, rounds) * questions
    )
    quoted = min(room / 2, _POST_BYTES * replicates * (feeds + memories) / steps)
    own = quoted + min(room / 4, sample.row_bytes or _PERSONA_BYTES)
    events = config.get("events", ())
    news = (
        sum(size(each["text"]) * (rounds + questions + 1 - each["round"]) for each in events)
        * replicates
        / steps
    )
    shared = sample.prompt_bytes + size(config["goal"]) + news + _TASK_BYTES
    fitting = MAX_SHARED_BYTES if context is None else _BYTES_A_TOKEN * shared_tokens_allowed(context)
    if shared <= min(fitting, MAX_SHARED_BYTES):
        prompt = shared + own
    else:  # Each agent reads other passages, so little is shared.
        prompt, shared = min(shared, room * 3 / 4, room - own) + own + _TASK_BYTES, _TASK_BYTES
    return Workload(
        units=requests,
        unit="turn",
        requests=requests,
        prompt_bytes=prompt,
        messages=1,
        cached_share=shared / prompt * (1 - 1 / requests),
        answer_guess=_ANSWER_TOKENS,
        answer_limit=2 * _ANSWER_TOKENS,
        at_once=agents * replicates,
    )
