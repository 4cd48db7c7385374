"""Puts a question to every agent in private, after the last round."""

import asyncio
from collections.abc import Callable

from podlease.engines.runtime.contract import EngineError
from podlease.engines.simulate.program.briefing import Briefing
from podlease.engines.simulate.program.prompting import Fields, NoAnswerError, Prompter, Question, Room
from podlease.engines.simulate.program.records import Answer, Interview, Persona, Simulation
from podlease.engines.simulate.program.text import clip
from podlease.engines.simulate.program.turns import introduce, memory

INTERVIEW_TASK = (
    "The debate is over. You are the person below, in a private interview that no other will see. "
    'Reply in JSON, in the question\'s language: "answer" (speaking as "I", in whole sentences).'
)


async def interview(
    simulation: Simulation,
    question: str,
    briefing: Briefing,
    prompter: Prompter,
    on_answer: Callable[[], None],
) -> Interview:
    """Each agent answers from its persona and its own posts. It sees no feed, and no other answer."""
    history, number, errors = simulation.posts_by_agent(), len(simulation.rounds), list[NoAnswerError]()

    async def ask(persona: Persona) -> Answer:
        def compose(room: Room) -> Question:
            who = memory(history[persona.id], room.max_bytes) + introduce(persona, room.max_bytes)
            own = f"{who}\nThe interviewer asks: {clip(question, room.max_bytes // 3)}"
            fields: Fields = {"answer": prompter.post_characters}
            return briefing.question(
                room, INTERVIEW_TASK, own, fields, number=number, agent=persona.id, about=own
            )

        try:
            values, _ = await prompter.ask(compose, simulation.setup.rng("interview", question, persona.id))
            answer = Answer(persona.id, values["answer"])
        except NoAnswerError as error:
            errors.append(error)
            answer = Answer(persona.id, None, str(error))
        on_answer()
        return answer

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(ask(persona)) for persona in simulation.panel.personas]
    if len(errors) == len(tasks) and all(error.by_server for error in errors):
        raise EngineError(f"the server refused the interview, though the rounds are kept: {errors[-1]}")
    return Interview(question, [task.result() for task in tasks], prompter.take_usage())
