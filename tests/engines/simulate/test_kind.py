"""The settings of a simulation before anything is rented: its people, its estimate and its resumption."""

import gzip
import json
import tarfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from podlease.engines.registry import ENGINES
from podlease.errors import InputError
from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.pack import pack_inputs
from podlease.jobs.inputs.pinned import FetchedInput
from podlease.jobs.inputs.upload import pack_upload

ENGINE, TIER = ENGINES["simulate"], {"max_rounds": 5, "target_agents": 10}
BASE = {"document_text": "Buses are dear. " * 200, "goal": "Free?"}
TABLE = """\
Name,Age,Role,Stance,Follows,Car
"Smith, Ann",34.0,Nurse,Strongly-Oppose,Bo; Cy,none
Bo,35-44,,+1,"Smith, Ann",
Cy,NA,,NA,"Bo, Cy",two
"""


def job(folder, **fields):
    return JobFile.of({"simulate": BASE | fields}, folder)


def people(folder, name="people.csv", text=None, **fields):
    if text is not None:
        (folder / name).write_text(text, encoding="utf-8")
    pack_inputs(job(folder, personas=name, **fields), folder / "inputs.tar")
    with tarfile.open(folder / "inputs.tar") as archive:
        return json.load(archive.extractfile(".podlease/personas.json"))


def config(**fields):
    return ENGINE.config(job(".", **fields).spec.simulate, TIER)


def test_a_table_gives_people_with_traits_starting_views_and_follows(tmp_path):
    found = people(tmp_path, text=TABLE)
    assert [
        [each[key] for key in ("id", "name", "age", "stance", "follows", "traits")] for each in found
    ] == [
        [1, "Smith, Ann", 34, "strongly oppose", [2, 3], {"Car": "none"}],
        [2, "Bo", "35-44", "support", [1], {}],
        [3, "Cy", None, None, [2], {"Car": "two"}],
    ]
    assert people(tmp_path, "personas.json", json.dumps(found)) == found
    assert [each["follows"] for each in people(tmp_path, agents=2)] == [[2], [1]]


def test_a_row_of_units_or_totals_gets_a_note(tmp_path):
    (tmp_path / "people.csv").write_text("name,age\n,-\nAnn,34\nBo,35-44\nTotal,34\n")
    packed = pack_inputs(job(tmp_path, personas="people.csv"), tmp_path / "inputs.tar")
    (note,) = [each for each in packed.notes if "totals" in each]
    assert "Person 1" in note and "Total." in note and "Ann" not in note and "Bo" not in note


def test_the_formats_of_a_batch_give_the_same_people(tmp_path):
    rows = [
        {"id": "R-7", "age": 50, "stance": -1, "follows": "R-9"},
        {"id": "R-9", "age": 9, "stance": 0, "follows": None},
    ]
    text = "id;age;stance;follows\nR-7;50;-1;R-9\nR-9;9;0;\n"
    (tmp_path / "p.csv.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "p.parquet")
    book = openpyxl.Workbook()
    for cells in (["Survey of riders"], [], list(rows[0]), *(list(row.values()) for row in rows)):
        book.active.append(cells)
    book.save(tmp_path / "p.xlsx")
    expected = people(tmp_path, "p.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    assert [(each["name"], each["follows"], each["traits"]) for each in expected] == [
        ("Person 1", [2], {"id": "R-7"}),
        ("Person 2", [], {"id": "R-9"}),
    ]
    assert all(people(tmp_path, name) == expected for name in ("p.csv.gz", "p.parquet", "p.xlsx"))


def test_a_first_releases_panel_keeps_its_ids_and_angles(tmp_path):
    old = [
        {"id": n, "name": f"P{n}", "age": 30, "role": "Cook", "concern": "Hm.", "angle": "cooks"}
        for n in (1, 3)
    ]
    found = people(tmp_path, "personas.json", json.dumps(old, indent=2))
    assert found == [each | {"stance": None, "follows": [], "traits": {}} for each in old]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("name,stance\nAnn,4\n", "line 2: `4` is no stance"),
        (
            "name,follows\nAnna,\nBo,Ana\n",
            "line 3: `follows` has `Ana`, who is not in the table. Did you mean `Anna`",
        ),
        ("name,follows\nAnn,\nAnn,\nBo,Ann\n", "fits 2 people"),
        ("who,town\nAnn,Ely\n", "none of the columns name, age.*'who', 'town'"),
        ("name,age\n", "no people"),
        ("name\n" + "Ann\n" * 1001, "more than 1,000 people"),
        ("name,story\nAnn," + "x" * 20_000, "line 2: this person takes more than"),
    ],
    ids=["stance", "stranger", "namesakes", "columns", "empty", "many", "long"],
)
def test_a_fault_in_the_table_is_named_with_its_line(tmp_path, text, complaint):
    with pytest.raises(InputError, match=f"people.csv.*{complaint}"):
        people(tmp_path, text=text)


def test_a_server_checks_the_people_again_and_fetches_those_at_a_location(tmp_path):
    (tmp_path / "people.csv").write_text(TABLE)
    (tmp_path / "plan.md").write_text("A plan.")
    local, remote = (
        job(tmp_path, document_text=None, document="plan.md", personas=name)
        for name in ("people.csv", "job:7/people.csv")
    )
    packed = pack_inputs(local, tmp_path / "local.tar")
    assert pack_upload(local.spec, tmp_path / "local.tar", tmp_path / "again.tar").sha256 == packed.sha256
    pack_inputs(remote, tmp_path / "remote.tar")
    fetched = FetchedInput({"job:7/people.csv": tmp_path / "people.csv"})
    on_server = pack_upload(remote.spec, tmp_path / "remote.tar", tmp_path / "whole.tar", fetched=fetched)
    assert (on_server.sha256, on_server.sample.rows) == (packed.sha256, 3)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"events": [{"round": 3, "text": "Hm"}], "rounds": 2}, "nobody would read the event of round 3"),
        ({"events": [{"round": 6, "text": "Hm"}]}, "as the run has 5"),
        ({"events": [{"round": 0, "text": "Hm"}]}, "round must be from 1"),
        ({"events": ["Fares rise"]}, "an event has `round` and `text`"),
        ({"interview": [" "]}, "interview: is empty"),
        ({"replicates": 0}, "replicates: must be from 1 to 100"),
        ({"temperature": 3}, "temperature: must be from 0 to 2"),
    ],
)
def test_a_bad_setting_is_refused(fields, complaint):
    with pytest.raises(InputError, match=complaint):
        config(**fields)


@pytest.mark.parametrize(
    ("change", "conflicts"),
    [
        ({"rounds": 9, "replicates": 4, "interview": "Why?", "temperature": 0.8}, []),
        ({"rounds": 9, "events": {"round": 6, "text": "Hm"}}, []),
        ({"rounds": 9, "events": {"round": 5, "text": "Hm"}}, ["events"]),
        ({"temperature": 0}, ["temperature"]),
        ({"personas": "people.csv", "agents": 10}, ["personas"]),
    ],
)
def test_a_resumed_job_may_add_to_a_run_but_not_change_what_was_played(change, conflicts):
    first_release = {"goal": "Free?", "rounds": 5, "agents": 10, "random_seed": None}
    assert ENGINE.resume_conflicts(first_release, config(**change)) == conflicts


def test_the_estimate_and_the_floor_on_speed_count_people_replicates_questions_and_news(tmp_path):
    (tmp_path / "people.csv").write_text(TABLE)

    def workload(**fields):
        sample = pack_inputs(job(tmp_path, **fields), tmp_path / "inputs.tar").sample
        return ENGINE.workload(config(**fields), sample, 16384)

    assert workload().requests == 10 * (1 + 5)
    assert workload(replicates=3, interview=["A?", "B?"]).requests == 10 * (1 + 3 * (5 + 2))
    given = workload(personas="people.csv", replicates=2)
    assert (given.requests, given.at_once) == (3 * 2 * 5, 6)
    news = workload(personas="people.csv", replicates=2, events={"round": 1, "text": "x" * 1000})
    assert news.prompt_bytes - given.prompt_bytes == pytest.approx(1000)
    floor = ENGINE.watchdog_defaults("small", config(agents=64, replicates=10))
    assert floor == {"rounds_per_minute": pytest.approx(0.03)}
