"""Draws a panel of distinct people from the document."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from podlease.engines.runtime.contract import EngineError
from podlease.engines.simulate.program.briefing import LEANINGS, Briefing
from podlease.engines.simulate.program.prompting import Fields, NoAnswerError, Prompter, Question, Room
from podlease.engines.simulate.program.records import Miss, Panel, Persona, Setup
from podlease.engines.simulate.program.text import alike
from podlease.shared.input_folder import INPUT_FOLDER

PERSONAS_PATH = f"{INPUT_FOLDER}/personas.json"
# Left to itself a model writes the same person again and again, so each is asked for from another angle.
# Each angle has a starting view that suits it, in an order that keeps a panel of any size near balance.
ANGLES = (
    ("stands to gain from it", "support"),
    ("fears losing money because of it", "oppose"),
    ("would have to make it work day to day", "undecided"),
    ("has seen something like it fail", "strongly oppose"),
    ("has campaigned for a change like it", "strongly support"),
    ("looks after someone it affects", "support"),
    ("feels left out by it", "oppose"),
    ("has barely heard of it", "undecided"),
    ("thinks that it does not go far enough", "strongly support"),
    ("depends on things as they are now", "strongly oppose"),
    ("studies such things for a living", "support"),
    ("runs a business that it touches", "oppose"),
)
_INITIALS = "ABCDEFGHJKLMNPRSTVW"
_PASSES = 3
# A concern is compared with this many others, so that the work stays in proportion to the panel.
_COMPARED = 48
_TASK = "You are a new character in this debate, and write in its language."


async def draw_panel(
    setup: Setup, briefing: Briefing, prompter: Prompter, on_drawn: Callable[[int], None]
) -> Panel:
    """Has the model invent the personas.

    It asks for all at once, then again for those that failed or came out like another.
    """
    panel: dict[int, Persona] = {}
    lookalikes: dict[int, Persona] = {}
    errors: dict[int, str] = {}
    names: set[str] = set()
    concerns: deque[str] = deque(maxlen=_COMPARED)

    async def draw(agent: int, attempt: int) -> Persona | None:
        persona = None
        try:
            persona = await _draw(setup, briefing, prompter, agent, attempt)
        except NoAnswerError as error:
            errors[agent] = str(error)
        on_drawn(1 if attempt == 0 else 0)
        return persona

    agents = range(1, setup.agents + 1)
    for attempt in range(_PASSES):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(draw(agent, attempt)) for agent in agents if agent not in panel]
        for persona in filter(None, (task.result() for task in tasks)):
            if persona.name.casefold() in names or any(alike(persona.concern, each) for each in concerns):
                lookalikes[persona.id] = persona
            else:
                panel[persona.id] = persona
                names.add(persona.name.casefold())
                concerns.append(persona.concern)
    if not panel:
        raise EngineError(f"the model gave no usable persona, so try a larger one. Last fault: {errors[1]}")
    kept = [persona for agent, persona in sorted(lookalikes.items()) if agent not in panel]
    for persona in kept:
        taken = persona.name.casefold() in names
        names.add(persona.name.casefold())
        panel[persona.id] = replace(persona, name=f"{persona.name} ({persona.id})") if taken else persona
    misses = [Miss(agent, errors[agent]) for agent in agents if agent not in panel]
    usage = {**prompter.take_usage(), "lookalike_personas": len(kept)}
    return Panel([panel[agent] for agent in sorted(panel)], misses, usage, prompter.provenance)


async def _draw(setup: Setup, briefing: Briefing, prompter: Prompter, agent: int, attempt: int) -> Persona:
    rng = setup.rng("persona", agent, attempt)
    angle, stance = ANGLES[(agent - 1) % len(ANGLES)]
    age = rng.randint(19, 74)
    initial = setup.rng("initials", attempt).sample(_INITIALS, len(_INITIALS))[agent % len(_INITIALS)]
    own = (
        f"{LEANINGS[stance]} You are aged {age}, and someone who {angle}. Introduce yourself in JSON: "
        f'"name" (starting with {initial}), "job", and "view" (one short sentence on why, speaking as "I").'
    )
    fields: Fields = {"name": 30, "job": 40, "view": prompter.post_characters * 3 // 4}

    def compose(room: Room) -> Question:
        return briefing.question(room, _TASK, own, fields, number=0, agent=agent)

    values, _ = await prompter.ask(compose, rng)
    return Persona(agent, values["name"], age, values["job"], values["view"], angle, stance)
