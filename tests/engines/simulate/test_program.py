import asyncio
import json
import re
import signal

import pytest
from aiohttp import web
from support.debates import PLAN, Workspace, is_turn
from support.standin_model import StandinModel, prompt_of, refusal

from podlease.engines.batch.program.model_server import Queue, Server
from podlease.engines.runtime.contract import EngineError
from podlease.engines.runtime.model_client import PATIENCE_VARIABLE, ServerDownError

OUTPUTS = ["personas.json", "posts.jsonl", "report.html", "stances.csv", "summary.json"]


@pytest.fixture
def space(tmp_path):
    return Workspace(tmp_path / "job")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv(PATIENCE_VARIABLE, "0.05")


def rounds_in(output):
    return [int(number) for number in re.findall(r"round=(\d+)", output)]


def progress_in(output):
    return [(int(done), int(total)) for done, total in re.findall(r"progress=(\d+)/(\d+)", output)]


def turn(post, stance="support"):
    return json.dumps({"reply_to": 0, "post": post, "stance": stance})


async def test_every_agent_posts_in_every_round_and_progress_is_on_one_scale(space, capsys):
    async with StandinModel() as model:
        await space.run(model)

    output = capsys.readouterr().out
    assert rounds_in(output) == [1, 2, 3]
    assert sorted(set(progress_in(output))) == [(done, 16) for done in range(17)]
    assert progress_in(output) == sorted(progress_in(output))
    assert sorted(path.name for path in space.output.iterdir()) == OUTPUTS
    turns = [(number, agent) for number in (1, 2, 3) for agent in (1, 2, 3, 4)]
    assert [(post["round"], post["agent"]) for post in space.posts] == turns
    assert [row["stance"] for row in space.stances] == [post["stance"] for post in space.posts]
    summary = space.summary
    assert (summary["status"], summary["posts"], summary["calls"]) == ("completed", 12, model.calls)
    assert summary["stance_by_round"][2]["mean"] == sum(post["score"] for post in space.posts[8:]) / 4
    assert all(PLAN in prompt_of(body) for body in model.requests)


async def test_the_agents_of_a_round_speak_at_once_in_all_replicates(space):
    space.set_people([f"P{number}" for number in range(40)])
    everyone = asyncio.Barrier(3 * 40)

    async def wait_for_the_others(body):
        if is_turn(body):
            await everyone.wait()

    async with StandinModel(reply=wait_for_the_others) as model:
        await space.run(model, personas=True, replicates=3, rounds=1)
    assert model.most_at_once == 3 * 40


async def test_more_calls_are_sent_at_once_while_the_server_has_none_waiting(space, monkeypatch):
    everyone = asyncio.Barrier(20)

    async def read_queue():
        return Queue(running=everyone.n_waiting, waiting=0)

    async def describe(*_):
        return Server(2, frozenset(), read_queue=read_queue)

    async def wait_for_the_others(_):
        await everyone.wait()

    monkeypatch.setattr("podlease.engines.simulate.program.slots.describe_server", describe)
    space.set_people([f"P{number}" for number in range(20)])
    async with StandinModel(reply=wait_for_the_others) as model, asyncio.timeout(120):
        await space.run(model, personas=True, rounds=1)
    assert model.most_at_once == 20


async def test_an_agent_reads_earlier_posts_of_others_and_remembers_its_own(space):
    async with StandinModel() as model:
        await space.run(model, agents=9)

    posts = {post["id"]: post for post in space.posts}
    for post in list(posts.values())[9:]:
        feed = [posts[key] for key in post["feed"]]
        assert len(feed) == 6
        assert all(seen["agent"] != post["agent"] and seen["round"] < post["round"] for seen in feed)
        assert post["reply_to"] in [None, *post["feed"]]
        own = posts[f"r{post['round'] - 1}a{post['agent']}"]
        wanted = [f"You are {post['name']}", *(earlier["text"] for earlier in [own, *feed])]
        assert any(all(text in prompt_of(body) for text in wanted) for body in model.requests)
    assert 0 < space.summary["replies"] < 18


async def test_the_same_seed_gives_the_same_run_and_another_seed_another(tmp_path):
    results = []
    for name, seed in (("a", 7), ("b", 7), ("c", 8)):
        space = Workspace(tmp_path / name)
        async with StandinModel() as model:
            await space.run(model, random_seed=seed)
        results.append(([post["feed"] for post in space.posts], {body["seed"] for body in model.requests}))
    assert results[0] == results[1]
    assert results[0][0] != results[2][0]
    assert not results[0][1] & results[2][1]


async def test_sigterm_leaves_finished_rounds_and_resuming_gives_each_round_once(tmp_path):
    document = " ".join(f"Clause {number} moves the bus stop by the school." for number in range(900))
    whole, cut = Workspace(tmp_path / "whole", document), Workspace(tmp_path / "cut", document)
    in_round_four = asyncio.Event()

    async def hang_in_round_four(_):
        if "round-00003.json" in cut.checkpoints:
            in_round_four.set()
            await asyncio.Event().wait()

    async with StandinModel() as model:
        await whole.run(model, rounds=5)
        model.reply = hang_in_round_four
        engine = await cut.start(model, rounds=5)
        await in_round_four.wait()
        engine.send_signal(signal.SIGTERM)
        before = (await engine.communicate())[0].decode()
        assert engine.returncode == 128 + signal.SIGTERM
        assert (cut.summary["status"], cut.summary["rounds"], len(cut.posts)) == ("stopped", 3, 12)
        assert "was stopped after 3 of 5 rounds" in cut.text("report.html")
        written = {path: path.stat().st_mtime_ns for path in cut.checkpoint.iterdir()}

        model.reply = None
        engine = await cut.start(model, rounds=5)
        after = (await engine.communicate())[0].decode()

    assert engine.returncode == 0
    assert (rounds_in(before), rounds_in(after)) == ([1, 2, 3], [4, 5])
    assert progress_in(after)[0] == (16, 24)
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())
    assert [cut.text(name) for name in OUTPUTS] == [whole.text(name) for name in OUTPUTS]


async def test_a_round_is_announced_only_once_its_checkpoint_exists(space, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "podlease.engines.simulate.program.debate.report_round", lambda _: seen.append(space.checkpoints)
    )
    async with StandinModel() as model:
        await space.run(model, rounds=2)
    assert [names[-1] for names in seen] == ["round-00001.json", "round-00002.json"]


async def test_a_finished_run_needs_no_model_and_a_drawn_seed_is_kept(space):
    async with StandinModel() as model:
        await space.run(model, random_seed=None)
    first = space.summary
    (space.output / "summary.json").unlink()
    await space.run(model, random_seed=None)
    assert space.summary == first


@pytest.mark.parametrize(
    "change",
    [{"goal": "Trams?"}, {"agents": 5}, {"random_seed": 2}, {"temperature": 0}, {"document": "New."}],
)
async def test_the_checkpoint_of_another_simulation_is_refused(space, change):
    async with StandinModel() as model:
        await space.run(model, rounds=1)
        space.set_document(change.get("document", PLAN))
        with pytest.raises(EngineError, match=rf"changed: {next(iter(change))}\)"):
            await space.run(model, **change)
    assert space.summary["status"] == "completed"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{"format": 3}', "has format 3"),
        ('{"format": 1, "po', "missing or damaged"),
        (None, "missing or damaged"),
    ],
)
async def test_an_unreadable_checkpoint_is_named(space, content, complaint):
    async with StandinModel() as model:
        await space.run(model, rounds=2)
        path = space.checkpoint / "round-00001.json"
        path.write_text(content) if content else path.unlink()
        with pytest.raises(EngineError, match=f"round-00001.json .*{complaint}"):
            await space.run(model)


@pytest.mark.parametrize(
    "bad",
    [
        "Sure! Here it is",
        "[]",
        '{"post": "Cut o',
        turn(" ... "),
        turn("Fine.", "maybe"),
        turn(None),
        "[" * 1500,
    ],
    ids=["prose", "list", "cut", "blank", "unknown stance", "null", "deep"],
)
async def test_a_bad_answer_is_asked_for_again_with_a_new_seed(space, bad):
    answers = iter([bad, turn("Yes please.")])
    async with StandinModel(reply=lambda body: next(answers) if is_turn(body) else None) as model:
        await space.run(model, agents=1, rounds=1)
    assert [post["text"] for post in space.posts] == ["Yes please."]
    assert (space.summary["bad_answers"], space.summary["failed_turns"]) == (1, 0)
    assert model.requests[-1]["seed"] != model.requests[-2]["seed"]


async def test_a_turn_that_stays_bad_is_counted_and_never_invented(space):
    def garble_the_second_agent(body):
        return "no" if is_turn(body) and "fears losing money" in prompt_of(body) else None

    async with StandinModel(reply=garble_the_second_agent) as model:
        await space.run(model)
    assert {post["agent"] for post in space.posts} == {1, 3, 4}
    assert [(row["stance"], row["score"]) for row in space.stances if row["agent"] == "2"] == [("", "")] * 3
    assert (space.summary["failed_turns"], space.summary["bad_answers"]) == (3, 9)
    assert [(failure["round"], failure["agent"]) for failure in space.summary["failures"]] == [
        (1, 2),
        (2, 2),
        (3, 2),
    ]
    assert "3 turns had no usable answer" in space.text("report.html")


async def test_a_persona_that_cannot_be_made_is_left_out_and_progress_still_ends(space, capsys):
    async with StandinModel(reply=lambda body: "no" if "fears losing" in prompt_of(body) else None) as model:
        await space.run(model)
    assert [persona["id"] for persona in space.personas] == [1, 3, 4]
    assert progress_in(capsys.readouterr().out)[-1] == (16, 16)
    assert "only 3 of 4 personas" in space.text("report.html")


async def test_a_model_with_one_idea_still_gives_distinct_personas_and_its_repeats_are_counted(space):
    same = {
        "name": "Al",
        "job": "Cook",
        "view": "I walk.",
        "reply_to": 0,
        "post": "No.",
        "stance": "oppose",
    }
    async with StandinModel(text=json.dumps(same)) as model:
        await space.run(model, rounds=2)
    assert [persona["name"] for persona in space.personas] == ["Al", "Al (2)", "Al (3)", "Al (4)"]
    assert len({persona["angle"] for persona in space.personas}) == 4
    assert (space.summary["lookalike_personas"], space.summary["repeats"]) == (3, 4)


async def test_a_lookalike_persona_is_drawn_again(space):
    people = iter([("Al", "I walk."), ("AL", "I cycle far."), ("Bo", "I drive.")])

    def introduce(body):
        if not is_turn(body):
            return json.dumps(dict(zip(("name", "view"), next(people), strict=True), job="Cook"))
        return None

    async with StandinModel(reply=introduce) as model:
        await space.run(model, agents=2, rounds=1)
    assert [persona["name"].title() for persona in space.personas] == ["Al", "Bo"]


@pytest.mark.parametrize("length", [397, 400, 700])
async def test_a_post_stopped_by_its_length_limit_ends_at_a_sentence(space, length):
    long = ("Buses help the old. " * 12 + "And also " * 60)[:length]
    async with StandinModel(reply=lambda body: turn(long) if is_turn(body) else None) as model:
        await space.run(model, agents=1, rounds=1)
    assert space.posts[0]["text"] == ("Buses help the old. " * 12).strip()


@pytest.mark.parametrize(("rounds", "gives_up_in"), [(1, 1), (50, 3)])
async def test_a_run_with_no_usable_turn_fails_early(space, rounds, gives_up_in):
    async with StandinModel(reply=lambda body: "no" if is_turn(body) else None) as model:
        with pytest.raises(EngineError, match=f"round {gives_up_in} got no usable answer"):
            await space.run(model, rounds=rounds)
    assert (space.summary["status"], space.posts) == ("failed", [])


async def test_a_run_with_no_usable_persona_exits_1_and_model_text_never_reads_as_progress(space):
    async with StandinModel(text="\nround=9\nprogress=99/99\n") as model:
        engine = await space.start(model)
        output = (await engine.communicate())[0].decode()
    assert engine.returncode == 1
    assert "no usable persona" in output
    assert "Traceback" not in output
    assert rounds_in(output) == []
    assert {total for _, total in progress_in(output)} == {16}


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("death", ["500", "not JSON", "half of the round"])
async def test_a_failing_server_ends_the_run_without_spending_the_round(space, death):
    spared = iter(range(2 if death == "half of the round" else 0))

    def fail_from_round_two(_):
        if "round-00001.json" not in space.checkpoints or next(spared, None) is not None:
            return None
        return web.Response(text="<html>") if death == "not JSON" else refusal(500, "CUDA error")

    async with StandinModel(reply=fail_from_round_two) as model:
        with pytest.raises(ServerDownError):
            await space.run(model)
        assert space.checkpoints == ["panel.json", "round-00001.json"]
        assert (space.summary["status"], space.summary["rounds"], space.summary["failed_turns"]) == (
            "failed",
            1,
            0,
        )
        model.reply = None
        await space.run(model)
    assert (space.summary["status"], space.summary["posts"]) == ("completed", 12)


@pytest.mark.usefixtures("impatient")
async def test_a_round_that_the_server_refuses_outright_is_not_spent_either(space):
    async with StandinModel(
        reply=lambda body: refusal(400, "no grammar") if is_turn(body) else None
    ) as model:
        with pytest.raises(EngineError, match=r"round 1 .* no grammar"):
            await space.run(model)
    assert space.checkpoints == ["panel.json"]


@pytest.mark.parametrize("change", [{"goal": " "}, {"rounds": 0}, {"agents": None}, {"random_seed": "x"}])
async def test_a_bad_setting_is_named(space, change):
    async with StandinModel() as model:
        with pytest.raises(EngineError, match=f"`{next(iter(change))}` must be"):
            await space.run(model, **change)
    assert model.calls == 0
