import os
import re
from pathlib import Path

import pytest

from podlease.errors import InputError
from podlease.settings import Settings, environment, load_settings, variable

DOCS = Path(__file__).parents[1] / "docs" / "reference" / "settings.md"
BUCKET = "MINIO_ACCESS_KEY=access\nMINIO_SECRET_KEY=hidden\nMINIO_BUCKET=b\n"


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("HF_", "XDG_", "PODLEASE_", "RUNPOD_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


def load(text, encoding="utf-8"):
    Path(".env").write_bytes(text.encode(encoding))
    return load_settings()


def test_with_no_settings_nothing_is_rented_and_all_stays_under_home(tmp_path, monkeypatch):
    for name in ("TOKEN", "URL", "PROVIDER"):
        monkeypatch.setenv(name, "another program's")
    Path(".env").mkdir()
    settings = load_settings()
    assert (settings.provider, settings.url, settings.token, settings.minio_endpoint) == (
        "local",
        None,
        None,
        None,
    )
    assert settings.home.name == "podlease"
    assert settings.home.is_relative_to(tmp_path)
    assert settings.database_url == f"sqlite:///{settings.home}/podlease.db"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_dotenv_is_read_however_it_was_saved(tmp_path, encoding):
    text = "PODLEASE_HOME=~/é\r\n\r\n# note\r\nexport RUNPOD_API_KEY = 'a${b}c' \r\nnot ours\r\nOTHER=007\r\n"
    settings = load(text, encoding)
    assert (settings.home, settings.runpod_api_key) == (tmp_path / "é", "a${b}c")
    assert environment()["OTHER"] == "007"
    assert "OTHER" not in os.environ


def test_the_environment_wins_over_dotenv_even_when_empty(monkeypatch):
    monkeypatch.setenv("PODLEASE_PROVIDER", " Local ")
    monkeypatch.setenv("PODLEASE_URL", "")
    settings = load("PODLEASE_PROVIDER=runpod\nPODLEASE_URL=http://127.0.0.1:9")
    assert (settings.provider, settings.url) == ("local", None)


def test_settings_given_by_name_win_over_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PODLEASE_HOME", "elsewhere")
    monkeypatch.setenv("PODLEASE_POD_PREFIX", "mine")
    settings = Settings(home=tmp_path)
    assert (settings.database_url, settings.pod_prefix) == (f"sqlite:///{tmp_path}/podlease.db", "mine")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("MINIO_ENDPOINT=localhost:9", "https://localhost:9"),
        ("MINIO_ENDPOINT=localhost:9\nMINIO_SECURE=False", "http://localhost:9"),
        ("MINIO_ENDPOINT=http://localhost:9/", "http://localhost:9"),
        ("MINIO_ENDPOINT=https://localhost:9\nMINIO_SECURE=no", "https://localhost:9"),
    ],
)
def test_the_buckets_endpoint_needs_no_scheme(lines, expected):
    assert load(BUCKET + lines).minio_endpoint == expected


@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgresql+psycopg"])
def test_postgres_urls_get_the_installed_driver(scheme):
    assert load(f"PODLEASE_DATABASE_URL={scheme}://u:p@h/d").database_url == "postgresql+psycopg://u:p@h/d"


def test_the_hub_token_falls_back_on_a_login(tmp_path):
    (tmp_path / ".cache/huggingface").mkdir(parents=True)
    (tmp_path / ".cache/huggingface/token").write_text("saved\n")
    assert load("").hf_token == "saved"
    assert load("HF_TOKEN=given").hf_token == "given"
    assert load("HF_HOME=~/other").hf_token is None


def test_no_key_shows_in_a_repr():
    names = ("RUNPOD_API_KEY", "PODLEASE_TOKEN", "PODLEASE_SECRET_KEY", "HF_TOKEN", "TEMPORAL_API_KEY")
    lines = "MINIO_ENDPOINT=localhost:9\nPODLEASE_DATABASE_URL=postgres://u:hidden@h/d\n"
    assert "hidden" not in repr(load(BUCKET + lines + "".join(f"{name}=hidden\n" for name in names)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("MINIO_ENDPOINT=localhost:9\nMINIO_BUCKET=b", "also needs MINIO_ACCESS_KEY, MINIO_SECRET_KEY."),
        (BUCKET + "MINIO_ENDPOINT=http://localhost:9\nMINIO_SECURE=1", ".env:4: MINIO_ENDPOINT: starts with"),
        ("MINIO_SECURE=maybe", "MINIO_SECURE: expected true or false"),
        ("A=1\n\nRUNPOD_API_KEY='hidden", ".env:3: can't read this line"),
        ("RUNPOD_API_KEY: hidden", "Write RUNPOD_API_KEY=value"),
        ("RUNPOD_API_KEY=“hidden”", "curly quote"),
        ("PODLEASE_DATABASE_URL=mysql://u:hidden@h/d", "expected postgresql://"),
        ("PODLEASE_URL=localhost:9", "PODLEASE_URL: expected an address"),
        ("RUNPOD_API_URL=http://localhost:port", "RUNPOD_API_URL: expected an address"),
        ("RUNPOD_PROXY_URL=http://localhost:9/{pod}", "only {pod_id} and {port}"),
        ("PODLEASE_POD_PREFIX=my pods", "PODLEASE_POD_PREFIX: expected"),
        ("PODLEASE_HOME=.env", "is a file"),
        ("TEMPORAL_ADDRESS=http://localhost", "expected host:port"),
        ("PODLEASE_WEBHOOK_SECRET=whsec_hiddenAA", "expected 24 bytes or more in base64"),
        ("PODLEASE_WEBHOOK_SECRET='a hidden phrase, “not” base64'", "expected 24 bytes or more in base64"),
    ],
)
def test_a_bad_setting_is_named_without_its_value(text, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        load(text)
    assert "hidden" not in str(caught.value)


def test_the_manual_names_every_setting():
    assert [name for name in Settings.model_fields if f"`{variable(name)}`" not in DOCS.read_text()] == []
