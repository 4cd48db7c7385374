import json
import re

import pytest
from support.debates import Workspace, is_turn
from support.standin_model import StandinModel, prompt_of, refusal, schema_of

from podlease.engines.runtime.contract import EngineError
from podlease.engines.simulate.program.document import Document


def chapters(count, filler="The council met and nothing was decided. "):
    return "\n\n".join(f"Chapter{number}. {filler * 10}" for number in range(count))


@pytest.mark.parametrize("flavour", ["vllm", "llama", "silent"])
@pytest.mark.parametrize(("words", "token_bytes"), [("The fare rises. ", 4), ("町はバスを無料にする🚌", 1)])
async def test_prompts_fit_however_long_the_document_the_goal_and_the_run(
    tmp_path, flavour, words, token_bytes
):
    def say_as_much_as_fits(body):
        answer = {"reply_to": 0, "stance": "support"}
        for name, field in schema_of(body)["properties"].items():
            if "maxLength" in field:
                answer[name] = f"{body['seed'] % 9973}{words * 50}"[: field["maxLength"]]
        return json.dumps(answer, ensure_ascii=False)

    space = Workspace(tmp_path, words * 3000)
    context = 2048 if flavour == "silent" else 1024
    async with StandinModel(
        reply=say_as_much_as_fits, flavour=flavour, context=context, token_bytes=token_bytes
    ) as model:
        await space.run(
            model,
            goal=words * 500,
            agents=3,
            rounds=5,
            events=[{"round": 2, "text": words * 100}] * 3,
            interview=[words * 100],
        )
    assert model.overflows == 0
    assert (len(space.posts), space.summary["failed_answers"]) == (15, 0)
    assert all(post["feed"] for post in space.posts[3:])


async def test_a_large_context_is_used(tmp_path):
    document = chapters(20)
    async with StandinModel() as model:
        await Workspace(tmp_path, document).run(model, agents=2, rounds=2)
    assert all(document.strip() in prompt_of(body) for body in model.requests)


async def test_a_prompt_that_is_refused_all_the_same_is_shortened(tmp_path):
    space = Workspace(tmp_path, chapters(200))
    async with StandinModel(
        reply=lambda body: refusal(400, "too long") if len(prompt_of(body)) > 4000 else None
    ) as model:
        await space.run(model, agents=2, rounds=2)
    assert len(space.posts) == 4


async def test_a_context_too_short_to_work_in_is_refused(tmp_path):
    async with StandinModel(context=512) as model:
        with pytest.raises(EngineError, match="Raise --max-model-len"):
            await Workspace(tmp_path).run(model)
    assert model.calls == 0


async def test_a_long_document_is_read_all_over_and_the_part_on_the_goal_by_everyone(tmp_path):
    clause = "The ferry timetable is abolished."
    space = Workspace(tmp_path, chapters(100).replace("Chapter77.", f"Chapter77. {clause}"))
    async with StandinModel(context=2048) as model:
        await space.run(model, goal="Keep the ferry timetable?", agents=6, rounds=4)
    prompts = [prompt_of(body) for body in model.requests if is_turn(body)]
    read = {int(number) for prompt in prompts for number in re.findall(r"Chapter(\d+)", prompt)}
    assert {number // 10 for number in read} == set(range(10))
    assert len(read) > 80
    assert all(clause in prompt for prompt in prompts)


def test_passages_are_matched_in_a_script_without_spaces():
    document = Document(
        "議会は何も決めなかった。" * 900 + "渡船の時刻表を廃止する。" + "議会は散会した。" * 900
    )
    excerpt = document.excerpt(1300, about="渡船を残すべきか", reading=0)
    assert "渡船の時刻表を廃止する。" in excerpt
    assert len(excerpt.encode()) <= 1300


@pytest.mark.parametrize(("context", "count"), [(2048, 6), (16384, 100)])
async def test_a_document_that_fits_leads_every_prompt_with_the_goal_and_the_news(tmp_path, context, count):
    document, events = chapters(count).strip(), [{"round": 1, "text": "Fares are frozen."}]
    async with StandinModel(context=context) as model:
        await Workspace(tmp_path, document).run(model, agents=8, events=events)
    prompts = [prompt_of(body) for body in model.requests if is_turn(body)]
    shared = prompts[0].rpartition("\n\nYou are ")[0]
    assert all(prompt.startswith(shared) for prompt in prompts)
    assert shared.startswith(document)
    assert all(text in shared for text in ("Should buses be free?", "Fares are frozen."))
    assert model.overflows == 0
