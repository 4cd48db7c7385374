"""A server's and a worker's own log: one JSON object a line, with the job's id, and no secret."""

import contextlib
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote, urlsplit

from podlease.providers.registry import provider_keys
from podlease.settings import Settings
from podlease.shared.redaction import Mask, mask_tokens

# These name every request, and a presigned address is a key.
_CHATTY = ("httpx", "httpcore", "botocore", "boto3", "urllib3", "alembic", "temporalio")
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}

_job_id: ContextVar[int | None] = ContextVar("job_id", default=None)
_secrets = Counter[str]()


def configure_logging(level: int = logging.INFO) -> None:
    """Send all of the process's logging, and its warnings, to stderr as JSON lines."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(level=level, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in _CHATTY:
        logging.getLogger(name).setLevel(max(level, logging.WARNING))


@contextlib.contextmanager
def about_job(job_id: int) -> Iterator[None]:
    """What is logged inside, by this task and those it starts, carries the job's id."""
    token = _job_id.set(job_id)
    try:
        yield
    finally:
        _job_id.reset(token)


@contextlib.contextmanager
def hiding(values: Iterable[str | None]) -> Iterator[None]:
    """Mask these values in every line, for the time being."""
    hidden = {value for value in values if value}
    hidden |= {repr(value)[1:-1] for value in hidden}  # as an exception's text would show it
    _secrets.update(hidden)
    try:
        yield
    finally:
        for value in hidden:
            _secrets[value] -= 1
            if not _secrets[value]:
                del _secrets[value]


def keys_of(settings: Settings) -> list[str | None]:
    keys = [settings.token, settings.secret_key, settings.minio_secret_key, *provider_keys(settings).values()]
    with contextlib.suppress(ValueError):
        # With its delimiters, since a password such as `podlease` is also a word of the log.
        if password := urlsplit(settings.database_url).password:
            keys += [f":{password}@", f":{unquote(password)}@"]
    keys += (settings.webhook_secret or "").split()
    return [*keys, settings.temporal_api_key, settings.hf_token, settings.webhook_url]


class JsonLines(logging.Formatter):
    """Formats a log record as one line of JSON, with secrets masked."""

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _masked(record.getMessage()),
            "job_id": _job_id.get(),
        }
        for name, value in vars(record).items():
            if name not in _STANDARD and isinstance(value, str | int | float):
                line[name] = _masked(value) if isinstance(value, str) else value
        if record.exc_info:
            line["error"] = _masked(self.formatException(record.exc_info))
        return json.dumps({name: value for name, value in line.items() if value is not None})


def _masked(text: str) -> str:
    return mask_tokens(Mask(_secrets)(text))
