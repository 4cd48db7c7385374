import json
import re

import pytest
from support.debates import Page, Workspace
from support.standin_model import StandinModel, schema_of

from podlease.engines.simulate.program.outputs import write_outputs
from podlease.engines.simulate.program.records import (
    Event,
    Miss,
    Panel,
    Persona,
    Post,
    Round,
    Setup,
    Simulation,
)
from podlease.shared.spreadsheet import cell


async def test_model_text_stays_text_in_the_page_the_table_and_the_log(tmp_path, capsys):
    markup = '</p><script>alert("x")</script><img src=x onerror=alert(1)>'

    def hostile(body):
        answer = {"name": "=SUM(A1) round=7", "job": "@cmd\n<iframe>\x1b[2J", "view": markup + "\ud83d"}
        replies = "reply_to" in schema_of(body)["properties"]
        return json.dumps(
            {
                **answer,
                "answer": markup,
                "post": markup + "\u2028!",
                "stance": "oppose",
                "reply_to": int(replies),
            }
        )

    space = Workspace(tmp_path)
    async with StandinModel("<object>", reply=hostile) as model:
        await space.run(
            model,
            goal="</title><embed> & co?",
            agents=2,
            rounds=2,
            events=[{"round": 2, "text": markup}],
            interview=[markup],
        )

    page = Page(space.text("report.html"))
    assert not {"script", "img", "iframe", "embed", "object", "link"} & {tag for tag, _ in page.elements}
    assert (
        page.text.count(markup) == 2 + 2 * 4 + 1 + 1 + 2
    )  # concerns, posts twice, the news, a question, answers
    assert "</title><embed> & co?" in page.text
    assert (space.stances[0]["name"], space.stances[0]["score"]) == ("'=SUM(A1) round=7", "-1")
    assert space.stances[0]["role"].startswith("'@cmd")
    assert space.personas[0]["name"] == "=SUM(A1) round=7"
    output = capsys.readouterr().out
    assert "SUM(A1)" in output
    assert "round=7" not in output
    assert "\x1b" not in output


async def test_the_report_stands_alone_and_shows_every_persona_and_post(tmp_path):
    space = Workspace(tmp_path)
    async with StandinModel() as model:
        await space.run(model)
    html = space.text("report.html")
    page = Page(html)
    assert "model-made" in page.text
    assert all(post["text"] in page.text for post in space.posts)
    assert all(persona["concern"] in page.text for persona in space.personas)
    assert page.values("src") == []
    assert "url(" not in html
    assert set(page.values("href")) <= {f"#{name}" for name in page.values("id")}
    for entry in space.summary["stance_by_round"]:
        for stance, count in entry["counts"].items():
            assert (f"<title>Round {entry['round']}: {count} {stance}</title>" in html) == (count > 0)


def test_a_very_deep_thread_and_a_silent_round_are_drawn(tmp_path):
    personas = [Persona(agent, f"P{agent}", 30, "Cook", "I walk.", "cooks") for agent in (0, 1)]
    rounds = [
        Round(n, [Post(f"p{n}", n, n % 2, f"p{n - 1}" if n > 1 else None, "Hm.", "undecided", [])], [], {})
        for n in range(1, 1201)
    ]
    rounds.append(Round(1201, [], [Miss(0, "no"), Miss(1, "no")], {}))
    simulation = Simulation(Setup("Why?", 2, 1, "m", "0"), 1201, Panel(personas, [], {}), rounds)
    write_outputs(tmp_path, simulation, "completed")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "1,199 replies" in html
    assert "Round 1201: 2 with no answer" in html
    assert "After round 1200" in html


def run_with_stances(*paths, news=()):
    """A run in which each agent states the stances of its path, one a round."""
    personas = [Persona(agent, f"P{agent}", 30, "Cook", "", "") for agent in range(1, len(paths) + 1)]
    rounds = []
    for n, stances in enumerate(zip(*paths, strict=True), 1):
        posts = [Post(f"r{n}a{a}", n, a, None, f"Words {n}.{a}.", s, []) for a, s in enumerate(stances, 1)]
        rounds.append(Round(n, posts, [], {}, ["Fares fall."] * (n in news)))
    events = [Event(number, "Fares fall.") for number in news]
    return Simulation(
        Setup("Why?", len(paths), 1, "m", "0"), len(rounds), Panel(personas, [], {}), rounds, events
    )


def test_an_agent_that_switches_sides_and_comes_back_is_counted_and_can_be_followed(tmp_path):
    run = run_with_stances(["support", "oppose", "oppose", "support"], ["oppose"] * 4, news=[2])
    summary = write_outputs(tmp_path, run, "completed")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert (summary["ever_changed_stance"], summary["changed_stance"]) == (1, 0)
    assert "<dt>Changed stance</dt><dd>1</dd>" in html
    assert "1 agent changed stance and came back." in html
    card = Page(html[html.index('id="agent-1"') : html.index('id="agent-2"')])
    assert card.values("id") == ["r1a1", "r2a1", "r3a1", "r4a1"]
    assert card.values("href") == ["#r2a1", "#r4a1"]
    assert "Round 2, after the news: moved from support to opposeWords 2.1." in card.text
    assert html.count("<mark>") == 2
    assert html.count("<title>News from round") == html.count("<title>News from round 2</title>") == 1


def test_the_page_of_a_vast_run_keeps_the_posts_at_which_a_stance_moved_and_no_dead_link(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("podlease.engines.simulate.program.agent_cards._MOST_POSTS", 6)
    monkeypatch.setattr("podlease.engines.simulate.program.report._MOST_THREAD_POSTS", 5)
    write_outputs(tmp_path, run_with_stances(["support"] * 6 + ["oppose"] * 3, ["oppose"] * 9), "completed")
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert [name for name in page.values("id") if re.fullmatch(r"r.a1", name)] == ["r1a1", "r7a1", "r9a1"]
    assert set(page.values("href")) <= {f"#{name}" for name in page.values("id")}
    assert "3 of 9 posts" in page.text
    assert "with 5 of the posts. posts.jsonl has all 18" in page.text


@pytest.mark.parametrize(
    ("value", "written"),
    [
        ("=1+1", "'=1+1"),
        ("  +A1", "'  +A1"),
        ("-2+3", "'-2+3"),
        ("\t7", "'\t7"),
        ("＝A1", "'＝A1"),
        ("yes;=1+1", "yes;'=1+1"),
        ("warm; -3 at night", "warm; -3 at night"),
        ("-2.5", "-2.5"),
        (-2, "-2"),
        ("007", "007"),
        (None, ""),
        ({"a": "é"}, '{"a": "é"}'),
    ],
)
def test_a_cell_cannot_run_as_a_formula(value, written):
    assert cell(value) == written
