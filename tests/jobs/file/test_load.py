import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from podlease.errors import InputError
from podlease.jobs.file.errors import SECTIONS
from podlease.jobs.file.load import JobFile, load_job_file, read_secrets
from podlease.jobs.spec import JobSpec
from podlease.parsing.yaml_reader import parse_document, with_types
from podlease.settings import OWN_KEYS

FULL = """\
name: 007
tier: Small
model: Qwen/Qwen3-14B@main
vllm_args: --max-model-len 8192 --chat-template 'my template.jinja'
image: vllm/vllm-openai:v0.29.0-cu129
registry: my-credential-id
disk: 100GB
gpu:
  type: [4090, L40S]
  count: 2
  memory: 48 gb
  cuda: 12.10
  compute_capability: 8.9
  bandwidth: 800GB/s
  constraints: (golem.!exp.gap-35.v1.inf.gpu.cuda.cores>=10000)
  fallback: no
cloud: secure
countries: [NO, de, UK]
max_price: $2.50
budget: 10
timeout: 1h30m
wait_for_stock: 0
hold: 90 min
watchdogs: {lease: 10m, swaps: 0, llm_error_rate: 50%}
env: {A: no, B: 007, C: 0.70, D: True, E: null, F: "", G: 1:30}
secrets: [HF_TOKEN]
files: [eval.py, données brutes/]
setup: pip install -r requirements.txt
batch:
  input: prompts.csv
  prompt: "Classify: {text}"
  max_tokens: 64
  extra_body: {top_p: 0.9, stop: [no, "1"], echo: false, user: null}
  schema: {type: object}
"""
DOCS = Path(__file__).parents[3] / "docs" / "reference" / "job-file.md"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, *overrides, name="job.yaml", encoding="utf-8"):
        Path(name).write_bytes(text.encode(encoding))
        return load_job_file(Path(name), overrides)

    return load


def test_values_mean_what_their_author_meant(load):
    spec = load(FULL).spec
    assert (spec.name, spec.tier, spec.cloud, spec.countries) == (
        "007",
        "small",
        "SECURE",
        ["NO", "DE", "GB"],
    )
    assert spec.vllm_args == ["--max-model-len", "8192", "--chat-template", "my template.jinja"]
    gpu = spec.gpu
    assert (gpu.types, gpu.count, gpu.memory_gb, gpu.cuda) == (["4090", "L40S"], 2, 48, "12.10")
    assert (gpu.compute_capability, gpu.bandwidth_gb_s, gpu.fallback) == ("8.9", 800, False)
    assert (spec.disk, spec.max_price, spec.timeout, spec.hold) == (100, 2.5, 5400, 5400)
    assert spec.env == {"A": "no", "B": "007", "C": "0.70", "D": "True", "E": "null", "F": "", "G": "1:30"}
    assert spec.batch.extra_body == {"top_p": 0.9, "stop": ["no", "1"], "echo": False, "user": None}


def test_a_file_saved_on_windows_is_the_same_job(load):
    clean = load(FULL).spec
    for encoding in ("utf-16", "utf-8-sig", "cp1252"):
        assert load(FULL.replace("\n", "\r\n"), encoding=encoding).spec == clean


def test_json_keeps_numbers_as_written(load):
    job = load('{"run": "x",\n\t"gpu": {"cuda": 12.10}, "env": {"T": 0.70}}', name="job.json")
    assert (job.spec.gpu.cuda, job.spec.env, job.where("gpu", "cuda")) == (
        "12.10",
        {"T": "0.70"},
        "job.json:2",
    )


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        ("4090", (["4090"], False, False)),
        ("L40S, RTX 4090", (["L40S", "RTX 4090"], False, False)),
        ("Cheapest", ([], True, False)),
        ("None", ([], False, True)),
        ("", ([], False, False)),
    ],
)
def test_gpu_has_a_short_form(load, gpu, expected):
    found = load(f"run: x\ngpu: {gpu}").spec.gpu
    assert (found.types, found.cheapest, found.none) == expected


def test_keys_in_another_case_keep_their_lines(load):
    job = load("Run: x\nMax-Price: 2\nGPU:\n  Count: 2\nenv: {Mixed_Case: 1}")
    assert (job.spec.max_price, job.spec.gpu.count, job.spec.env) == (2, 2, {"Mixed_Case": "1"})
    assert job.where("gpu", "count") == "job.yaml:4"
    assert job.where("gpu", "type") == "job.yaml:3"
    assert job.where("budget") == "job.yaml"


@pytest.mark.parametrize(
    "text", [FULL, "run: [sleep, 1]\ngpu: none", "simulate: {document_text: 'null', goal: 1}"]
)
def test_a_spec_survives_the_api_and_fits_its_schema(load, text):
    spec = load(text).spec
    schema = JobSpec.model_json_schema()
    Draft202012Validator.check_schema(schema)
    Draft202012Validator(schema).validate(json.loads(spec.model_dump_json()))
    for only_set in (True, False):
        sent = json.dumps(spec.model_dump(mode="json", by_alias=True, exclude_unset=only_set))
        assert JobSpec.model_validate_json(sent) == spec


def test_the_schema_allows_what_people_type_and_forbids_what_is_refused():
    validator = Draft202012Validator(JobSpec.model_json_schema())
    validator.validate(with_types(parse_document(FULL.replace("E: null, ", ""), "job").data))
    for job in (
        {},
        {"run": "x", "batch": {"input": "a"}},
        {"run": "x", "timeout": -1},
        {"run": "x", "tier": "huge"},
        {"run": "x", "gpu": {"types": ["L4"]}},
        {"simulate": {"goal": "g"}},
        {"simulate": {"goal": "g", "document": "a", "document_text": "b"}},
    ):
        assert not validator.is_valid(job)
        with pytest.raises(InputError):
            JobFile.of(job, ".")


def test_no_value_in_any_field_gives_a_traceback():
    values = [
        None,
        True,
        -1,
        1e308,
        float("nan"),
        10**5000,
        "",
        "\0",
        "\ud800",
        [],
        [[]],
        [None],
        {},
        {1: {}},
        b"x",
    ]
    bases = {"simulate": {"goal": "g", "document": "d"}, "batch": {"input": "i"}}
    schema = Draft202012Validator(JobSpec.model_json_schema())
    refused = 0
    for section, model in SECTIONS.items():
        for key in model.file_keys():
            for value in values:
                job = {section[0]: bases.get(section[0], {}) | {key: value}} if section else {key: value}
                if not job.keys() & {"run", *bases}:
                    job["run"] = "x"
                try:
                    spec = JobFile.of(job, ".").spec
                except InputError:
                    refused += 1
                else:
                    assert JobSpec.model_validate_json(spec.model_dump_json()) == spec
                    assert schema.is_valid(json.loads(json.dumps(job))), job
    assert refused > 500


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("run: x\ntimout: 5m", "job.yaml:2: unknown key `timout`. Did you mean `timeout`?"),
        ("run: x\ngpu:\n  memroy: 4", "job.yaml:3: unknown key `memroy` under `gpu`. Did you mean `memory`?"),
        ("run: x\nrounds: 3", "`rounds` belongs indented under `simulate`"),
        ("command: x", "Did you mean `run`?"),
        ("run: x\ntier: smal", "job.yaml:2: tier: expected small, medium or large, found `smal`. Did you"),
        ("run: x\nbudget: 1\nBudget: 2", "job.yaml:3: `Budget` repeats `budget` (job.yaml:2)"),
        ("name: x", "job.yaml: the job has no engine"),
        ("run: x\nbatch: {input: a}", "job.yaml:2: batch: a job has one engine"),
        ("# nothing\n", "job.yaml is empty"),
        ("- run: x", "expected `key: value` lines, found a list"),
        ("name: a\nsimulate:\n  document: a", "job.yaml:2: simulate: `goal` is missing"),
        ("batch: a.csv", "job.yaml:1: batch: expected `key: value` lines"),
        ("model: none\nbatch: {input: a}", "job.yaml:1: model: `batch` needs a model"),
        ("run: x\nmodel: my model", "expected a Hub id"),
        ("run: x\nvllm_args: --a", "job.yaml:2: vllm_args: has no effect"),
        ("run: x\nwatchdogs: {llm_window: 5s}", "watchdogs.llm_window: has no effect"),
        ("run: x\nwatchdogs: {slow_window: 5s}", "no effect without `rounds_per_minute`"),
        ("run: x\ngpu:\n  type: none\n  memory: 4", "job.yaml:4: gpu.memory: has no effect"),
        ("batch: {input: a}\nsetup: x\npods: 8\ndebug: 5m", "job.yaml:4: debug: `rerun` mends one pod"),
        ("endpoint: {idle: 5m}\npods: 2", "job.yaml:2: pods: an `endpoint` has one pod"),
        ("run: x\ngpu: [cheapest, L4]", "stand alone"),
        ("run: x\ngpu: {cuda: 89}", "such as 12.8"),
        ("run: x\ngpu: {memory: 48000}", "must be from 0.1 to 2,048 GB"),
        ("run: x\ntier: small\nvllm_args: -tp 2", "take 2 GPUs, but the job has 1"),
        ("run: x\ntier: small\nvllm_args: --port=1", "leave out --port"),
        ("run: x\ntier: small\nvllm_args: --a 'b", "not closed"),
        ("run: x\nbudget: -1", "job.yaml:2: budget: must be from"),
        ("run: x\nbudget: .nan", "job.yaml:2: budget: expected an amount"),
        ("run: x\ntimeout: 0", "timeout: must be from"),
        ('run: "a\\0b"', "NUL"),
        ("run: x\ncountries:\n- DE\n- Germany", "job.yaml:4: countries: expected a country's two-letter"),
        ("run: x\nenv:\n  PODLEASE_OUTPUT_DIR: a", "job.yaml:3: env: names that start with PODLEASE_"),
        ("run: x\nsecrets: [RUNPOD_POD_ID]", "set by the pod"),
        ("run: x\ntier: small\nsecrets: [OPENAI_API_KEY]", "job.yaml:3: secrets: OPENAI_API_KEY is set by"),
        ("run: x\nenv: {A: 1}\nsecrets: [A]", "under `env` too"),
    ],
)
def test_bad_input_names_the_file_the_line_and_the_fix(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text)


def test_all_problems_come_at_once_in_the_files_order(load):
    with pytest.raises(InputError) as caught:
        load("colour: red\nrun: x\ntimeout: soon\ntier: huge")
    assert re.findall(r"^job\.yaml:(\d)", str(caught.value), re.MULTILINE) == ["1", "3", "4"]


def test_set_overrides_any_field(load):
    job = load(
        "gpu: L40S\nbatch: {input: a.csv, max_tokens: 1}\nbudget: 5",
        "gpu.count=2",
        "gpu.cuda=12.10",
        "batch.prompt={text}: a=b # c",
        "batch.extra_body.top_p=0.5",
        "env.LIST=[007]",
        "countries=[NO, SE]",
        "max-price=$1",
        "budget=",
    )
    spec = job.spec
    assert (spec.gpu.types, spec.gpu.count, spec.gpu.cuda) == (["L40S"], 2, "12.10")
    assert (spec.batch.prompt, spec.batch.max_tokens) == ("{text}: a=b # c", 1)
    assert (spec.batch.extra_body, spec.env) == ({"top_p": 0.5}, {"LIST": "[007]"})
    assert (spec.countries, spec.max_price, spec.budget) == (["NO", "SE"], 1, None)
    assert (job.where("gpu", "count"), job.where("gpu", "type")) == ("--set", "job.yaml:1")
    assert load("run: x", "run=[ -f a ] && b").spec.run == "[ -f a ] && b"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("budget", "expected KEY=VALUE"),
        ("budgt=1", "--set: unknown key `budgt`. Did you mean `budget`"),
        ("timeout=soon", "--set: timeout: expected a duration"),
        ("run.x=1", "`run` has no keys"),
        ("files=[a", "--set files:1: not valid YAML"),
    ],
)
def test_a_bad_override_is_blamed_on_set(load, override, message):
    with pytest.raises(InputError, match=message):
        load("run: x\ntimeout: 5m", override)


def test_secrets_come_from_the_environment(load):
    job = load("run: x\nsecrets:\n- OPENAI_API_KEY\n- B")
    assert read_secrets(job, {"OPENAI_API_KEY": "1", "B": "2", "C": "3"}) == {"OPENAI_API_KEY": "1", "B": "2"}
    with pytest.raises(InputError, match=r"(?s):3: secrets: OPENAI_API_KEY is empty.*:4: .*Did you mean b\?"):
        read_secrets(job, {"OPENAI_API_KEY": "", "b": "2"})


@pytest.mark.parametrize("own", OWN_KEYS)
def test_podleases_own_keys_never_go_to_a_pod(load, own):
    value = "made-up-key-0123456789"
    environ = {own: value, "ALIAS": f"Bearer {value}"}
    for line in (f"secrets: [{own}]", f"env: {{{own}: a}}", "secrets: [ALIAS]", f"env: {{A: {value}}}"):
        with pytest.raises(InputError, match=f"job.yaml:2: .*{own}.*own keys") as caught:
            read_secrets(load(f"run: x\n{line}"), environ)
        assert value not in str(caught.value)


def test_a_short_key_inside_other_text_is_a_coincidence(load):
    assert read_secrets(load("run: x\nenv: {A: 'http://minio:9000'}"), {"MINIO_ACCESS_KEY": "minio"}) == {}


@pytest.mark.parametrize("line", ["secrets: [A={0}]", "secrets: {{A: {0}}}", "secrets: [{0}]", "env: A={0}"])
def test_a_secret_written_in_the_wrong_place_is_not_repeated(load, line):
    value = "xx_" + "MadeUpValue" * 3
    with pytest.raises(InputError) as caught:
        read_secrets(load("run: x\n" + line.format(value)), {})
    assert "MadeUp" not in str(caught.value)


def test_the_manual_names_every_key_and_its_examples_load(load):
    manual = DOCS.read_text()
    assert [key for model in SECTIONS.values() for key in model.file_keys() if f"`{key}`" not in manual] == []
    examples = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    assert {load(example).spec.engine for example in examples} == {"run", "simulate", "batch", "endpoint"}
