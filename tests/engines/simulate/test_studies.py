"""One's own people, events, interviews and replicates, in the engine's program."""

import json
import statistics

import pytest
from aiohttp import web
from support.debates import CONFIG, Page, Workspace, is_turn
from support.standin_model import StandinModel, prompt_of, refusal, schema_of

from podlease.engines.kind import Remains
from podlease.engines.registry import ENGINES
from podlease.engines.runtime.contract import EngineError
from podlease.shared.messages import VERSION

NEWS = [{"round": 2, "text": "Fares are frozen instead."}]
QUESTIONS = ["What would change your mind?", "Whom do you trust?"]


@pytest.fixture
def space(tmp_path):
    return Workspace(tmp_path / "job")


def is_interview(body):
    return "answer" in schema_of(body)["properties"]


def files_in(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


async def test_given_people_are_not_invented_and_their_traits_views_and_follows_count(space):
    ann = {"name": "Ann", "stance": "strongly oppose", "traits": {"car": "none"}, "follows": [3, 9]}
    space.set_people([ann, *(f"P{number}" for number in range(2, 13))])
    async with StandinModel(reply=lambda _: '{"reply_to": 0, "stance": "support", "post": "Hm."}') as model:
        await space.run(model, personas=True, agents=None, rounds=2)
    assert all(map(is_turn, model.requests))
    first, *later = [prompt for body in model.requests if "You are Ann" in (prompt := prompt_of(body))]
    assert "You are Ann, 40, Cook. car: none." in first
    assert "You strongly oppose it." in first
    assert later and not any("You strongly oppose it." in prompt for prompt in later)
    posts = {post["id"]: post for post in space.posts}
    assert (
        posts["r1a1"]["stance"] == "support"
    )  # A starting view is told to the model, which has the last word.
    assert (sorted(posts["r2a1"]["feed"]), len(posts["r2a2"]["feed"])) == (["r1a3", "r1a9"], 6)
    assert "played the people of a table" in space.text("report.html")

    space.set_people(["Ann", *(f"P{number}" for number in range(2, 13))])
    with pytest.raises(EngineError, match="changed: personas"):
        await space.run(model, personas=True, agents=None)


@pytest.mark.parametrize("agents", [2, 3, 5, 12])
async def test_an_invented_panel_starts_from_views_on_both_sides(space, agents):
    async with StandinModel() as model:
        await space.run(model, agents=agents, rounds=1)
    views = [persona["stance"] for persona in space.personas]
    assert sum("support" in view for view in views) == sum("oppose" in view for view in views) > 0


async def test_news_is_read_from_its_round_on_and_may_be_added_only_to_rounds_not_yet_played(space):
    async with StandinModel() as model:
        await space.run(model, rounds=1)
        assert not any("frozen" in prompt_of(body) for body in model.requests)
        model.requests.clear()
        await space.run(model, events=[{"round": 3, "text": "Fares are frozen."}], rounds=4)
        assert ["frozen" in prompt_of(body) for body in model.requests] == [False] * 4 + [True] * 8
        assert "News from round 3: Fares are frozen." in Page(space.text("report.html")).text
        with pytest.raises(EngineError, match="round 2 was played with other `events`"):
            await space.run(model, events=NEWS)


async def test_an_interview_is_private_and_asked_once_unless_the_run_is_extended(space):
    def answer(body):
        return "no" if is_interview(body) and "fears losing" in prompt_of(body) else None

    async with StandinModel(reply=answer) as model:
        await space.run(model, interview=QUESTIONS[:1])
        await space.run(model, interview=QUESTIONS)
        asked = [prompt_of(body) for body in model.requests if is_interview(body)]
        rows, posts = space.lines("interviews.jsonl"), space.posts
        assert len(asked) == 2 * (3 + 3)  # The second agent has three tries.
        assert [(row["question"], row["agent"]) for row in rows] == [
            (q, a) for q in QUESTIONS for a in (1, 2, 3, 4)
        ]
        assert (
            [row["answer"] is None for row in rows]
            == [bool(row["error"]) for row in rows]
            == [0, 1, 0, 0] * 2
        )
        assert [row["stance"] for row in rows[:4]] == [post["stance"] for post in posts[-4:]]
        for prompt in asked:
            assert len({post["agent"] for post in posts if post["text"] in prompt}) == 1
            assert not any(row["answer"] in prompt for row in rows if row["answer"])
        assert all(row["answer"] in space.text("report.html") for row in rows if row["answer"])
        assert (space.summary["failed_answers"], space.summary["calls"]) == (2, model.calls)

        await space.run(model, interview=QUESTIONS, rounds=4)
        assert sum(map(is_interview, model.requests)) == 2 * len(asked)
        await space.run(model, rounds=4)
    assert not (space.output / "interviews.jsonl").exists()


async def test_an_interview_that_the_server_refuses_fails_the_run_and_keeps_the_rounds(space):
    async with StandinModel(reply=lambda body: refusal(400, "no") if is_interview(body) else None) as model:
        with pytest.raises(EngineError, match="refused the interview"):
            await space.run(model, interview=QUESTIONS)
    assert (space.summary["status"], space.summary["rounds"]) == ("failed", 3)
    assert not any(name.startswith("interview") for name in space.checkpoints)


async def test_replicates_share_a_panel_differ_in_seed_and_give_the_mean_and_spread(space, tmp_path, capsys):
    async with StandinModel() as model:
        await space.run(model, replicates=3, events=NEWS, interview=QUESTIONS)
        calls, printed = model.calls, capsys.readouterr().out.split()
        alone = Workspace(tmp_path / "alone")
        await alone.run(model, replicate=3, events=NEWS, interview=QUESTIONS)
    summary, runs = space.summary, [space.json(f"{number}/summary.json") for number in (1, 2, 3)]
    assert [word for word in printed if word.startswith("round=")] == ["round=1", "round=2", "round=3"]
    assert [word for word in printed if word.startswith("progress=")][-1] == "progress=64/64"
    assert all(space.json(f"{number}/personas.json") == space.personas for number in (1, 2, 3))
    assert (
        [run["random_seed"] for run in runs] == [run["random_seed"] for run in summary["runs"]] == [1, 2, 3]
    )
    assert len({space.text(f"{number}/posts.jsonl") for number in (1, 2, 3)}) == 3
    assert files_in(alone.output) == files_in(space.output / "3")
    assert (summary["status"], summary["replicates"], summary["calls"]) == ("completed", 3, calls)
    for at, entry in enumerate(summary["stance_by_round"]):
        means = [run["stance_by_round"][at]["mean"] for run in runs]
        assert (entry["runs"], entry["min"], entry["max"]) == (3, min(means), max(means))
        assert (entry["mean"], entry["sd"]) == pytest.approx((sum(means) / 3, statistics.stdev(means)))
    page = Page(space.text("report.html"))
    assert "over 3 runs" in page.text
    assert all((space.output / link).exists() for link in page.values("href"))


async def test_more_replicates_can_be_added_and_a_rebuild_gives_the_same_files(space, tmp_path):
    config = CONFIG | {"replicates": 2, "events": NEWS, "interview": QUESTIONS}
    async with StandinModel() as model:
        await space.run(model, **config | {"replicates": 1})
        first, before = files_in(space.output), model.calls
        await space.run(model, **config)
    assert model.calls - before == space.json("2/summary.json")["calls"]
    assert files_in(space.output / "1") == first
    assert not (space.output / "posts.jsonl").exists()

    def rebuilt(name, config, outputs, summary):
        ENGINES["simulate"].write_results(
            Remains(config, tmp_path, space.checkpoint, outputs, summary), tmp_path / name
        )
        return files_in(tmp_path / name)

    whole = files_in(space.output)
    assert rebuilt("lost", config, [], {}) == whole
    assert rebuilt("sound", config, list(whole), space.summary) == {}
    assert rebuilt("stale", config, list(whole), json.loads(first["summary.json"])) == whole
    cut_short = json.loads(
        rebuilt("more", config | {"replicates": 3}, list(whole), space.summary)["summary.json"]
    )
    assert (cut_short["status"], cut_short["replicates"], cut_short["replicates_planned"]) == (
        "stopped",
        2,
        3,
    )
    assert [entry["runs"] for entry in cut_short["stance_by_round"]] == [2, 2, 2]


async def test_the_summary_says_how_the_run_was_made_and_which_rounds_a_first_release_made(
    space, monkeypatch
):
    def with_cached_tokens(_):
        text = (
            '{"name": "Al", "job": "Cook", "view": "Hm.", "reply_to": 0, "stance": "oppose", "post": "No."}'
        )
        usage = {"prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 7}}
        return web.json_response({"choices": [{"message": {"content": text}}], "usage": usage})

    async with StandinModel(reply=with_cached_tokens) as model:
        environment = model.environment(space.folder) | {"PODLEASE_MODEL_REVISION": "a" * 40}
        monkeypatch.setattr(model, "environment", lambda _: environment)
        await space.run(model, temperature=0.25, rounds=1)
        summary, path = space.summary, space.checkpoint / "round-00001.json"
        saved = json.loads(path.read_text())
        path.write_text(json.dumps({"format": 1} | {key: saved[key] for key in ("posts", "misses", "usage")}))
        await space.run(model, temperature=0.25)
    assert {body["temperature"] for body in model.requests} == {summary["temperature"]} == {0.25}
    assert summary["sampling"]["top_p"] == model.requests[0]["top_p"]
    assert (summary["model_revision"], summary["podlease_version"]) == ("a" * 40, VERSION)
    assert (summary["cached_tokens"], summary["earlier_versions"]) == (7 * summary["calls"], [])
    (earlier,) = space.summary["earlier_versions"]
    assert (earlier["through_round"], earlier["prompts_version"], space.summary["prompts_version"]) == (
        1,
        1,
        2,
    )
    assert "Up to round 1" in space.text("report.html")
