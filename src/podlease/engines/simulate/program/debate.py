"""A simulation from start to end: resume or draw the panel, play each replicate, write the outputs."""

import asyncio
import hashlib
import json
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podlease.engines.runtime.contract import EngineError, Environment, report_progress, report_round, say
from podlease.engines.runtime.model_client import ModelClient
from podlease.engines.simulate.program import checkpoints
from podlease.engines.simulate.program.briefing import Briefing
from podlease.engines.simulate.program.document import DOCUMENT_PATH, Document
from podlease.engines.simulate.program.interviews import INTERVIEW_TASK, interview
from podlease.engines.simulate.program.outputs import remove_stale_outputs, write_runs
from podlease.engines.simulate.program.personas import PERSONAS_PATH, draw_panel
from podlease.engines.simulate.program.prompting import (
    ASSUMED_CONTEXT,
    Model,
    NoAnswerError,
    Prompter,
    measure_shared,
)
from podlease.engines.simulate.program.records import (
    DEFAULT_TEMPERATURE,
    Miss,
    Panel,
    Persona,
    Post,
    Round,
    Setup,
    Simulation,
    panel_digest,
)
from podlease.engines.simulate.program.slots import open_slots
from podlease.engines.simulate.program.text import one_line
from podlease.engines.simulate.program.turns import Turns

MAX_SILENT_ROUNDS = 3
# The log names this many of the agents.
_NAMED_AGENTS = 50


@dataclass
class _Progress:
    """Counts one step for each invented persona, each turn and each answer to a question."""

    done: int
    total: int

    def advance(self, steps: int = 1) -> None:
        self.done += steps
        report_progress(self.done, self.total)


async def simulate(config: dict[str, Any], environment: Environment) -> None:
    """Runs or resumes a simulation, and writes its outputs however it ends."""
    text, planned = _read_document(), _count(config, "rounds")
    given = _read_personas() if config.get("personas") else None
    setup, panel = _resume(config, text, given, environment)
    runs = checkpoints.load_runs(environment.checkpoint, config, setup, panel or Panel([], [], {}))
    if finished := sum(len(run.rounds) for run in runs):
        say(f"Resuming with {finished} of {planned * len(runs)} rounds finished")
    remove_stale_outputs(environment.output, runs)
    briefing = Briefing(Document(text), setup.goal, runs[0].events, setup.agents)
    status, error = "failed", None
    try:
        await _Study(setup, runs, briefing, environment).play(given)
        status = "completed"
    except asyncio.CancelledError:
        status = "stopped"
        raise
    except (EngineError, ExceptionGroup) as failure:
        # Agents that run at once tend to fail at once, and for one reason.
        first: Exception = failure
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        if not isinstance(first, EngineError):
            raise
        error = str(first)
        raise first from None
    finally:
        write_runs(environment.output, runs, status, error)


class _Study:
    """Plays the runs of one panel side by side, so that even a small panel keeps the server busy."""

    def __init__(
        self, setup: Setup, runs: list[Simulation], briefing: Briefing, environment: Environment
    ) -> None:
        self._setup, self._runs, self._briefing, self._environment = setup, runs, briefing, environment
        self._reported = min(len(run.rounds) for run in runs)
        is_invented = setup.personas_sha256 is None
        done = sum(len(run.rounds) + len(run.interviews) for run in runs)
        done += is_invented and bool(runs[0].panel.personas)
        total = is_invented + sum(run.planned_rounds + len(run.questions) for run in runs)
        self._progress = _Progress(setup.agents * done, setup.agents * total)

    async def play(self, given: list[Persona] | None) -> None:
        self._progress.advance(0)
        if all(run.is_complete for run in self._runs):
            return
        async with ModelClient(self._environment) as client:
            context, shared_tokens = await self._measure(client)
            async with open_slots(self._environment) as slots:
                revision = self._environment.model_revision
                model = Model(client, context, slots, self._setup.temperature, revision, shared_tokens)
                if not self._runs[0].panel.personas:
                    await self._make_panel(given, Prompter(model))
                async with asyncio.TaskGroup() as group:
                    for run in self._runs:
                        group.create_task(self._play_run(run, model))

    async def _measure(self, client: ModelClient) -> tuple[int, int | None]:
        """The model's context, and the tokens of the longest part that prompts share if that fits."""
        if (context := await client.context_length()) is None:
            context = ASSUMED_CONTEXT
            say(f"The model server does not tell its context length: assuming {context} tokens")
        longest = self._briefing.whole(INTERVIEW_TASK, self._runs[0].planned_rounds)
        if (tokens := await measure_shared(client, context, longest)) is None:
            say("The document is too long to show whole, so each agent reads passages of it")
        return context, tokens

    async def _make_panel(self, given: list[Persona] | None, prompter: Prompter) -> None:
        if given is None:
            panel = await draw_panel(self._setup, self._briefing, prompter, self._progress.advance)
        else:
            panel = Panel(given, [], {}, prompter.provenance)
        checkpoints.save_panel(self._environment.checkpoint, self._setup, panel)
        for run in self._runs:
            run.panel = panel
        for persona in panel.personas[:_NAMED_AGENTS]:
            known = [str(part) for part in (persona.name, persona.age, persona.role) if part]
            say(f"Agent {persona.id}: {', '.join(known)}")
        for miss in panel.misses:
            say(f"Agent {miss.agent} is left out: {miss.error}")

    async def _play_run(self, run: Simulation, model: Model) -> None:
        while len(run.rounds) < run.planned_rounds:
            finished = await self._play_round(run, Prompter(model))
            checkpoints.save_round(self._environment.checkpoint, finished, run.replicate)
            run.rounds.append(finished)
            self._report_round()
            stances = [f"{count} {stance}" for stance, count in finished.counts.items() if count]
            missed = [f"{len(finished.misses)} with no usable answer"] if finished.misses else []
            which = f" in replicate {run.replicate}, round {finished.number}" if len(self._runs) > 1 else ""
            say(f"Stances{which}: {', '.join(stances + missed)}")
        async with asyncio.TaskGroup() as group:
            for question in run.questions:
                if question not in run.interviews:
                    group.create_task(self._interview(run, question, Prompter(model)))

    def _report_round(self) -> None:
        """Announces a round once every replicate has finished it."""
        number = min(len(run.rounds) for run in self._runs)
        if number > self._reported:
            self._reported = number
            if number < self._runs[0].planned_rounds and number.bit_count() == 1:
                # A lost pod then leaves a report too. Doubling the gap keeps the bytes copied linear.
                write_runs(self._environment.output, self._runs, "running")
            report_round(number)

    async def _play_round(self, run: Simulation, prompter: Prompter) -> Round:
        turns = Turns(run, self._briefing, prompter)

        async def turn(persona: Persona) -> Post | NoAnswerError:
            outcome: Post | NoAnswerError
            try:
                outcome = await turns.take(persona)
            except NoAnswerError as error:
                outcome = error
            self._progress.advance()
            return outcome

        self._skip_absent(run)
        async with asyncio.TaskGroup() as group:
            tasks = {persona.id: group.create_task(turn(persona)) for persona in run.panel.personas}
        outcomes = {agent: task.result() for agent, task in tasks.items()}
        posts = [outcome for outcome in outcomes.values() if isinstance(outcome, Post)]
        errors = {agent: outcome for agent, outcome in outcomes.items() if isinstance(outcome, NoAnswerError)}
        number = turns.number
        if not posts and _hopeless(run, list(errors.values())):
            raise EngineError(f"round {number} got no usable answer. Last fault: {errors[max(errors)]}")
        misses = [Miss(agent, str(error)) for agent, error in errors.items()]
        return Round(number, posts, misses, prompter.take_usage(), run.news_of(number), prompter.provenance)

    async def _interview(self, run: Simulation, question: str, prompter: Prompter) -> None:
        self._skip_absent(run)
        finished = await interview(run, question, self._briefing, prompter, self._progress.advance)
        checkpoints.save_interview(self._environment.checkpoint, run, finished)
        run.interviews[question] = finished

    def _skip_absent(self, run: Simulation) -> None:
        """Counts the steps of the personas that could not be made, so that progress still reaches its end."""
        if run.panel.misses:
            self._progress.advance(len(run.panel.misses))


def _hopeless(simulation: Simulation, errors: list[NoAnswerError]) -> bool:
    """Whether a round in which nobody posted ends the run. With few agents, one can be mere bad luck."""
    last_heard = max((finished.number for finished in simulation.rounds if finished.posts), default=0)
    number = len(simulation.rounds) + 1
    return (
        all(error.by_server for error in errors)
        or number - last_heard >= MAX_SILENT_ROUNDS
        or (last_heard == 0 and number == simulation.planned_rounds)
    )


def _resume(
    config: dict[str, Any], text: str, given: list[Persona] | None, environment: Environment
) -> tuple[Setup, Panel | None]:
    saved, panel = checkpoints.load_panel(environment.checkpoint) or (None, None)
    goal, seed = config.get("goal"), config.get("random_seed")
    if not isinstance(goal, str) or not one_line(goal):
        raise EngineError("`goal` must be the question that the agents debate")
    if seed is None:
        seed = saved.random_seed if saved else secrets.randbelow(2**31)
    if not isinstance(seed, int):
        raise EngineError(f"`random_seed` must be a whole number, not {seed!r}")
    setup = Setup(
        one_line(goal),
        _count(config, "agents") if given is None else len(given),
        seed,
        environment.model,
        hashlib.sha256(text.encode()).hexdigest(),
        config.get("temperature", DEFAULT_TEMPERATURE),
        None if given is None else panel_digest(given),
    )
    if saved:
        checkpoints.check_same(saved, setup)
    return setup, panel


def _count(config: dict[str, Any], key: str) -> int:
    value = config.get(key)
    if type(value) is not int or value < 1:
        raise EngineError(f"`{key}` must be a whole number of at least 1, not {value!r}")
    return value


def _read_document() -> str:
    try:
        text = Path(DOCUMENT_PATH).read_text(encoding="utf-8-sig")
    except (FileNotFoundError, UnicodeDecodeError):
        raise EngineError(
            f"{DOCUMENT_PATH} is missing or not UTF-8. `podlease run` puts the document there"
        ) from None
    if not text.strip():
        raise EngineError("the document is empty")
    return text


def _read_personas() -> list[Persona]:
    try:
        return [Persona(**persona) for persona in json.loads(Path(PERSONAS_PATH).read_bytes())]
    except (FileNotFoundError, ValueError, TypeError):
        raise EngineError(
            f"{PERSONAS_PATH} is missing or damaged. `podlease run` puts the `personas` there"
        ) from None
