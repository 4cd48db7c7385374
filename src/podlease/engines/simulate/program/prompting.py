"""Gets one usable answer from the model: it fits the prompt to the context, sets a schema and retries."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from podlease.engines.runtime.contract import EngineError
from podlease.engines.runtime.model_client import CallError, Completion, ModelClient, RefusedError
from podlease.engines.simulate.program.records import Provenance
from podlease.engines.simulate.program.text import clip, one_line, size, whole_sentences

TRIES = 3
MIN_CONTEXT = 1024
ASSUMED_CONTEXT = 2048
# This holds however large the context is, since the user pays for every agent to read it every round.
MAX_PROMPT_BYTES = 14_000
# A document that is shown whole may be longer, since the server reads it once and keeps it in its cache.
MAX_SHARED_BYTES = 64_000
# This allows for a chat template's own tokens. Some templates add a system prompt.
_TEMPLATE_TOKENS = 96
_MIN_QUOTED_BYTES = 120
_SHORTEST_TEXT = 12
# The `dry_` settings keep a small model from copying its prompt. vLLM ignores them.
_SAMPLING = {"top_p": 0.95, "dry_multiplier": 0.8, "dry_allowed_length": 4}

# Each field of an answer is a text of at most so many characters, or one of a list of values.
Fields = dict[str, int | list[Any]]


@dataclass(frozen=True)
class Room:
    """How much a prompt may quote. With `is_whole`, the document, the goal and the news come on top, uncut."""

    max_bytes: int
    is_whole: bool


@dataclass(frozen=True)
class Question:
    """A prompt, and the fields that its answer must have."""

    # This comes first and is the same for all agents, so the server can reuse its work on it.
    shared: str
    own: str
    fields: Fields

    @property
    def prompt(self) -> str:
        return f"{self.shared}\n\n{self.own}"


class NoAnswerError(Exception):
    """Every try failed. `by_server` is true if the model never got as far as answering."""

    def __init__(self, message: str, *, by_server: bool) -> None:
        super().__init__(message)
        self.by_server = by_server


class _BadAnswerError(Exception):
    """The model answered, but not with the fields that were asked for."""


def shared_tokens_allowed(context: int) -> int:
    """The tokens left for what all prompts share, beside an answer and an agent's persona, memory and feed."""
    return context - min(context // 2, 3000) - _TEMPLATE_TOKENS


@dataclass(frozen=True)
class Model:
    """The model as all the runs of a job use it."""

    client: ModelClient
    context: int
    # A call holds one of these while it is in flight.
    slots: asyncio.Semaphore
    temperature: float
    revision: str | None
    # This is the size of the longest shared part of a prompt, or None if that is too long to show whole.
    shared_tokens: int | None


async def measure_shared(client: ModelClient, context: int, text: str) -> int | None:
    """The `shared_tokens` of a model, for prompts that start with this text."""
    if context < MIN_CONTEXT:
        raise EngineError(
            f"the model's context of {context} tokens is too short: a simulation needs {MIN_CONTEXT}. "
            "Raise --max-model-len in vllm_args"
        )
    if size(text) > MAX_SHARED_BYTES:
        return None
    tokens = await client.count_tokens(text) or size(text)
    return tokens if tokens <= shared_tokens_allowed(context) else None


class Prompter:
    """Asks the model for structured answers, with retries, and counts the calls and tokens."""

    def __init__(self, model: Model) -> None:
        self._model, self._client, self._context = model, model.client, model.context
        self._sampling = {"temperature": model.temperature, **_SAMPLING}
        self._usage: Counter[str] = Counter()
        # A small context must still hold a feed, so everyone in it writes less.
        self.post_characters = max(120, min(400, model.context // 14))
        limits = {"context_tokens": model.context, "max_post_characters": self.post_characters}
        self.provenance = Provenance(model_revision=model.revision, sampling=self._sampling | limits)

    def take_usage(self) -> dict[str, int]:
        """The counts since they were last taken."""
        usage, self._usage = self._usage, Counter()
        return dict(sorted(usage.items()))

    async def ask(
        self,
        compose: Callable[[Room], Question],
        rng: random.Random,
        *,
        is_repeat: Callable[[dict[str, Any]], bool] = lambda _: False,
    ) -> tuple[dict[str, Any], Question]:
        """Returns the answer's fields, and the question that got them.

        `compose(room)` makes the question with about that much quoted material in it. An answer that repeats
        an earlier one is asked for once more, and then kept: the model did say it.
        """
        room = Room(min(MAX_PROMPT_BYTES, self._context * 3), self._model.shared_tokens is not None)
        repeat, problem, by_server, brevity = None, "", True, 1
        async with self._model.slots:
            for _ in range(TRIES):
                question, room = await self._fit(compose, room)
                limits = _limits(question, brevity)
                try:
                    answer = await self._call(question, limits, rng.randrange(2**31))
                    by_server = False
                    if answer.finish_reason == "length":
                        brevity *= 2
                    values = _read(answer, limits)
                except (CallError, _BadAnswerError) as error:
                    self._usage["bad_answers"] += 1
                    problem = clip(one_line(str(error)), 300)
                    if isinstance(error, RefusedError):
                        # The likely cause is a chat template longer than was allowed for.
                        half = min(room.max_bytes, size(question.prompt)) // 2
                        room = Room(max(_MIN_QUOTED_BYTES, half), is_whole=False)
                    continue
                if not is_repeat(values):
                    return values, question
                second_repeat = repeat is not None
                repeat = (values, question)
                if second_repeat:
                    break
        if repeat is None:
            raise NoAnswerError(problem, by_server=by_server)
        self._usage["repeats"] += 1
        return repeat

    async def _fit(self, compose: Callable[[Room], Question], room: Room) -> tuple[Question, Room]:
        while True:
            question = compose(room)
            allowed = self._context - self._answer_tokens(question) - _TEMPLATE_TOKENS
            text = question.prompt
            if room.is_whole:  # Only the agent's own part can be cut.
                text, allowed = question.own, allowed - (self._model.shared_tokens or 0)
            # No token is shorter than a byte, so a short text needs no counting.
            tokens = size(text)
            if tokens > allowed:
                tokens = await self._client.count_tokens(text) or tokens
            if tokens <= allowed or room.max_bytes <= _MIN_QUOTED_BYTES:
                return question, room
            room = Room(max(_MIN_QUOTED_BYTES, int(room.max_bytes * 0.9 * allowed / tokens)), room.is_whole)

    def _answer_tokens(self, question: Question) -> int:
        # A character outside the model's vocabulary takes three tokens.
        longest = sum(3 * kind + 16 if isinstance(kind, int) else 24 for kind in question.fields.values())
        return min(longest, self._context // 4)

    async def _call(self, question: Question, limits: Fields, seed: int) -> Completion:
        schema = {
            "type": "object",
            "properties": {name: _field_schema(kind) for name, kind in limits.items()},
            "required": list(limits),
            "additionalProperties": False,
        }
        self._usage["calls"] += 1
        answer = await self._client.chat(
            [{"role": "user", "content": question.prompt}],
            response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
            max_tokens=self._answer_tokens(question),
            seed=seed,
            **self._sampling,
        )
        self._usage.update(
            prompt_tokens=answer.prompt_tokens,
            cached_tokens=answer.cached_tokens,
            completion_tokens=answer.completion_tokens,
        )
        return answer


def _limits(question: Question, brevity: int) -> Fields:
    return {
        name: max(_SHORTEST_TEXT, kind // brevity) if isinstance(kind, int) else kind
        for name, kind in question.fields.items()
    }


def _field_schema(kind: int | list[Any]) -> dict[str, Any]:
    if isinstance(kind, int):
        return {"type": "string", "minLength": 1, "maxLength": kind}
    return {"type": "string" if isinstance(kind[0], str) else "integer", "enum": kind}


def _read(answer: Completion, limits: Fields) -> dict[str, Any]:
    try:
        given = json.loads(answer.text, strict=False)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        fault = "was cut off" if answer.finish_reason == "length" else "is not a JSON object"
        raise _BadAnswerError(f"the answer {fault}: {answer.text[:80]!r}")
    values: dict[str, Any] = {}
    for name, kind in limits.items():
        value = given.get(name)
        if isinstance(kind, int) and isinstance(value, str) and any(map(str.isalnum, value[:kind])):
            values[name] = _finish(value, kind)
        elif isinstance(kind, list) and type(value) is type(kind[0]) and value in kind:
            values[name] = value
        else:
            raise _BadAnswerError(f"the answer has no usable `{name}`: {value!r}")
    return values


def _finish(text: str, limit: int) -> str:
    """Tidies the end of a text that the schema cut off at its limit, or vLLM a token short of it."""
    if len(text) < limit - limit // 20:
        return one_line(text)
    text = one_line(text[:limit])
    if sentences := whole_sentences(text):
        return sentences
    words = text.rpartition(" ")[0]
    shortened = words if len(words) > limit / 2 else (text[:-1] or text)
    return shortened.rstrip(",;:") + "…"
