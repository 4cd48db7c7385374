"""podlease's settings, from the environment and a `.env` file in the current folder."""

import base64
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import platformdirs
from dotenv.parser import parse_stream
from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from podlease.errors import InputError
from podlease.parsing.encoding import read_text
from podlease.parsing.locations import parse_prefixes
from podlease.parsing.ssh import parse_command, parse_hosts

MAX_ENV_BYTES = 2**20
_OTHERS = ("runpod_", "vast_", "minio_", "temporal_", "hf_")
_BUCKET = ("minio_endpoint", "minio_access_key", "minio_secret_key", "minio_bucket")
_LIMITS = {"max_pods": "a whole number from 1 up", "max_usd_per_hour": "a number above 0, such as 12.50"}


class Settings(BaseSettings):
    """What is not given by name comes from the process's environment. `load_settings` reads `.env` too."""

    model_config = SettingsConfigDict(frozen=True, hide_input_in_errors=True, str_strip_whitespace=True)

    home: Path = Field(default_factory=lambda: platformdirs.user_data_path("podlease"))
    cache: Path = Field(default_factory=lambda: platformdirs.user_cache_path("podlease"))
    provider: str = "local"
    database_url: str = Field("", repr=False)
    url: str | None = None
    token: str | None = Field(None, repr=False)
    secret_key: str | None = Field(None, repr=False)
    pod_prefix: str = "fishcloud-sim"
    runpod_api_key: str | None = Field(None, repr=False)
    runpod_api_url: str = "https://api.runpod.io/v2"
    runpod_proxy_url: str = "https://{pod_id}-{port}.proxy.runpod.net"
    vast_api_key: str | None = Field(None, repr=False)
    vast_url: str = "https://console.vast.ai"
    ssh_hosts: str | None = None
    ssh_command: str = "ssh"
    ssh_dir: str = "~/.podlease"
    minio_secure: bool | None = None  # before minio_endpoint, whose validator reads it
    minio_endpoint: str | None = None
    minio_access_key: str | None = Field(None, repr=False)
    minio_secret_key: str | None = Field(None, repr=False)
    minio_bucket: str | None = None
    allowed_prefixes: str | None = None
    allow_users: str | None = None
    temporal_address: str | None = None
    temporal_namespace: str = "default"
    temporal_api_key: str | None = Field(None, repr=False)
    temporal_tls: bool | None = None
    temporal_tls_server_ca_cert_path: Path | None = None
    temporal_tls_client_cert_path: Path | None = None
    temporal_tls_client_key_path: Path | None = None
    max_pods: int | None = Field(None, ge=1, le=10**6)
    max_usd_per_hour: float | None = Field(None, gt=0, allow_inf_nan=False)
    webhook_url: str | None = Field(None, repr=False)  # chat services put their key in it
    webhook_secret: str | None = Field(None, repr=False)
    hf_endpoint: str = "https://huggingface.co"
    hf_token: str | None = Field(None, repr=False)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # The library's own source would read `home` from HOME and `token` from TOKEN.
        return init_settings, InitSettingsSource(settings_cls, _values(os.environ))

    @field_validator("home", "cache")
    @classmethod
    def _folder(cls, path: Path) -> Path:
        path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's raises for an unknown user)
        if os.path.isfile(path):  # noqa: PTH113 (Path's raises where a parent can't be read)
            raise ValueError(f"{path} is a file. Name a folder")
        return path

    @field_validator("provider")
    @classmethod
    def _provider(cls, name: str) -> str:
        return name.lower()

    @field_validator("database_url")
    @classmethod
    def _database(cls, url: str, info: ValidationInfo) -> str:
        if not url:
            return f"sqlite:///{info.data.get('home', Path()) / 'podlease.db'}"
        url = re.sub(r"^postgres(?:ql)?://", "postgresql+psycopg://", url)
        if not re.match(r"(?:sqlite|postgresql)(?:\+\w+)?://", url):
            raise ValueError("expected postgresql://user:password@host/database, or sqlite:///path")
        return url

    @field_validator("url", "runpod_api_url", "vast_url", "hf_endpoint")
    @classmethod
    def _address(cls, url: str | None) -> str | None:
        return url if url is None else _http_url(url)

    @field_validator("webhook_url")
    @classmethod
    def _webhook(cls, url: str | None) -> str | None:
        if url is not None:
            _http_url(url.replace("?", "/"))  # this one may have a query, and keeps its last slash
        return url

    @field_validator("webhook_secret")
    @classmethod
    def _signing_secrets(cls, written: str | None) -> str | None:
        webhook_keys(written)
        return written

    @field_validator("runpod_proxy_url")
    @classmethod
    def _proxy(cls, template: str) -> str:
        example = template.replace("{pod_id}", "pod").replace("{port}", "5000")
        if "{" in example or "}" in example:
            raise ValueError("only {pod_id} and {port} can stand in braces")
        _http_url(example)
        return template.rstrip("/")

    @field_validator("minio_endpoint")
    @classmethod
    def _endpoint(cls, endpoint: str | None, info: ValidationInfo) -> str | None:
        if endpoint is None:
            return None
        secure = info.data.get("minio_secure")
        if "://" not in endpoint:
            endpoint = f"{'http' if secure is False else 'https'}://{endpoint}"
        elif secure and endpoint.lower().startswith("http://"):
            raise ValueError("starts with http://, but MINIO_SECURE is true. Change one of them")
        return _http_url(endpoint)

    @field_validator(
        "token", "runpod_api_key", "vast_api_key", "minio_access_key", "temporal_api_key", "hf_token"
    )
    @classmethod
    def _fits_a_header(cls, key: str | None) -> str | None:
        if key and not re.fullmatch(r"[!-~]+", key):
            raise ValueError("has a space, a curly quote or another character that no key has. Copy it again")
        return key

    @field_validator("allowed_prefixes")
    @classmethod
    def _prefixes(cls, written: str | None) -> str | None:
        parse_prefixes(written or "")
        return written

    @field_validator("ssh_hosts", "ssh_command")
    @classmethod
    def _ssh(cls, written: str | None, info: ValidationInfo) -> str | None:
        (parse_hosts if info.field_name == "ssh_hosts" else parse_command)(written or "")
        return written

    @field_validator("ssh_dir")
    @classmethod
    def _host_folder(cls, path: str) -> str:
        # A pod's folder becomes part of its PATH, in which a colon is the separator.
        if not path or ":" in path or not path.isprintable():
            raise ValueError("expected a folder on the hosts, such as /scratch/me/podlease, without a colon")
        return path.rstrip("/") or "/"

    @field_validator("pod_prefix")
    @classmethod
    def _prefix(cls, prefix: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", prefix):
            raise ValueError("expected up to 64 letters, digits, dots, hyphens and underscores")
        return prefix

    @field_validator("temporal_address")
    @classmethod
    def _host_and_port(cls, address: str | None) -> str | None:
        if address and not re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}", address):
            raise ValueError("expected host:port, such as localhost:7233")
        return address

    @model_validator(mode="after")
    def _whole_bucket(self) -> Self:
        missing = [variable(name) for name in _BUCKET if not getattr(self, name)]
        if 0 < len(missing) < len(_BUCKET):
            given = [variable(name) for name in _BUCKET if getattr(self, name)]
            raise ValueError(
                f"A bucket also needs {', '.join(missing)}. To work without one, unset {', '.join(given)}"
            )
        return self


def variable(attribute: str) -> str:
    """The environment variable behind an attribute of `Settings`."""
    return attribute.upper() if attribute.startswith(_OTHERS) else f"PODLEASE_{attribute.upper()}"


def webhook_keys(secrets: str | None) -> list[bytes]:
    """The keys in PODLEASE_WEBHOOK_SECRET, which holds two secrets while one takes the other's place."""
    try:
        keys = [
            base64.b64decode(each.removeprefix("whsec_"), validate=True) for each in (secrets or "").split()
        ]
    except ValueError:
        keys = [b""]
    if any(len(key) < 24 for key in keys):
        raise ValueError(
            "expected 24 bytes or more in base64, as from `echo whsec_$(openssl rand -base64 32)`"
        )
    return keys


# A job may never send these to a pod: every secret setting, except those that are the user's to share.
OWN_KEYS = tuple(
    variable(name)
    for name, field in Settings.model_fields.items()
    if not field.repr and name not in ("hf_token", "webhook_url")
)
# podlease and the providers set variables with these prefixes on a pod, so a job may not.
RESERVED_PREFIXES = ("PODLEASE_", "RUNPOD_")


def load_settings() -> Settings:
    environ = environment()
    values = _values(environ)
    if "hf_token" not in values:
        values["hf_token"] = _login_token(environ)
    try:
        return Settings(**values)
    except ValidationError as error:
        problems = []
        for detail in error.errors():
            message = detail["msg"].removeprefix("Value error, ")
            if detail["type"] == "bool_parsing":
                message = "expected true or false"
            elif detail["loc"] and detail["loc"][0] in _LIMITS:
                message = f"expected {_LIMITS[str(detail['loc'][0])]}. For no limit, unset it"
            if detail["loc"]:
                name = variable(str(detail["loc"][0]))
                line = None if name in os.environ else _dotenv().get(name, (None, ""))[0]
                message = f".env:{line}: {name}: {message}" if line else f"{name}: {message}"
            problems.append(f"{message}.")
        raise InputError("\n".join(problems)) from None


def environment() -> dict[str, str]:
    """The process's environment, over `.env`."""
    return {name: value for name, (_, value) in _dotenv().items()} | dict(os.environ)


def _values(environ: Mapping[str, str]) -> dict[str, Any]:
    found = {name: environ.get(variable(name), "").strip() for name in Settings.model_fields}
    return {name: value for name, value in found.items() if value}


def _dotenv() -> dict[str, tuple[int, str]]:
    """Each variable's line and value. `$` is not expanded, since keys and passwords contain it."""
    path = Path(".env")
    if not os.path.isfile(path):  # noqa: PTH113 (a folder of that name is somebody's virtual environment)
        return {}
    ours = re.compile("|".join(rf"\b{variable(name)}\b" for name in Settings.model_fields))
    found = {}
    for binding in parse_stream(io.StringIO(read_text(path, limit=MAX_ENV_BYTES))):
        written = binding.original.string
        line = binding.original.line + written.count("\n", 0, len(written) - len(written.lstrip()))
        if binding.key and binding.value is not None:
            found[binding.key] = (line, binding.value)
        # Other programs share this file, and may have syntax of their own.
        elif (binding.error or binding.key) and (named := ours.search(written)):
            raise InputError(
                f".env:{line}: can't read this line. Write {named[0]}=value, closing any quotes."
            )
    return found


def _login_token(environ: Mapping[str, str]) -> str | None:
    """The token that `hf auth login` saved."""
    home = environ.get("HF_HOME") or f"{environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    path = os.path.expanduser(environ.get("HF_TOKEN_PATH") or f"{home}/token")  # noqa: PTH111
    try:
        return read_text(path, limit=4096).strip() or None
    except InputError:
        return None


def _http_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or re.search(r"[\s?#]", url):
        raise ValueError("expected an address such as https://host or http://host:port")
    return url.rstrip("/")
