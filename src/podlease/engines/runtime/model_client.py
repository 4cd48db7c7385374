"""A client of the pod's model server, vLLM or llama-server, that knows whose fault a failure is."""

import asyncio
import json
import math
import os
import random
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from podlease.engines.runtime.contract import EngineError, Environment, say
from podlease.shared.messages import USER_AGENT
from podlease.shared.server_death import SERVER_DIED_HEADER

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
PATIENCE_VARIABLE = "PODLEASE_MODEL_PATIENCE"
# Longer than the controller's breaker needs to swap the pod, so that a bad host does not fail the job.
PATIENCE_SECONDS = 90.0
_TRIES_BEFORE_BLAME = 4
# Chat templates differ in the name of the switch, and ignore the one they don't know.
_NO_THINKING = {"enable_thinking": False, "thinking": False}


class CallError(EngineError):
    """This one request failed, and sending it again will not help. Other requests may succeed."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message if status is None else f"HTTP {status}: {message}")
        self.status = status
        self.message = message


class RefusedError(CallError):
    """The server refused the request (4xx): a prompt too long, say, or an unknown model."""


class ServerDownError(EngineError):
    """The server has answered nothing usable for too long. No request is to blame: stop, and record none."""


class ServerDiedError(EngineError):
    """The server died with this request in flight. The pod starts it again, and holds calls meanwhile."""


class _PassingError(CallError):
    """A failure that another try may mend."""


@dataclass(frozen=True)
class Completion:
    """The text, finish reason and token counts of one chat completion."""

    text: str
    finish_reason: str | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0

    @classmethod
    def of(cls, response: dict[str, Any]) -> "Completion":
        """Read the first choice of a chat or text completion."""
        try:
            choice, usage = response["choices"][0], response.get("usage") or {}
            text = choice["message"].get("content") if "message" in choice else choice["text"]
            return cls(
                str(text or ""),
                choice.get("finish_reason"),
                int(usage.get("prompt_tokens") or 0),
                int(usage.get("completion_tokens") or 0),
                cached_tokens(response),
            )
        except (LookupError, TypeError, AttributeError, ValueError):
            raise CallError(None, f"the answer is not a completion: {str(response)[:200]}") from None


def cached_tokens(response: dict[str, Any]) -> int:
    """The prompt's tokens that the server found in its cache, or 0 if it does not say."""
    usage = response.get("usage") or {}
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return int(details.get("cached_tokens") or 0)


class ModelClient:
    """An HTTP client of the model server, for use with `async with`.

    The caller bounds how many calls run at once. A call that the server's death cut off is sent again,
    unless the caller asks with `report_deaths` for a ServerDiedError.
    """

    def __init__(
        self, environment: Environment, *, patience: float | None = None, report_deaths: bool = False
    ) -> None:
        self._report_deaths = report_deaths
        self.model = environment.model
        self._root = environment.base_url.rstrip("/").removesuffix("/v1")
        self._headers = {"User-Agent": USER_AGENT, "Authorization": f"Bearer {environment.api_key or 'none'}"}
        self._patience = _patience() if patience is None else patience
        self._takes_template_switches: bool | None = None
        self._warned_at = -math.inf

    async def __aenter__(self) -> Self:
        import aiohttp  # It is slow to load, and the controller needs only this module's types.

        self._http = aiohttp.ClientSession(
            headers=self._headers,
            connector=aiohttp.TCPConnector(limit=0),
            # An answer may take hours. The stuck watchdog ends the wait once the server makes no tokens.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def chat(self, messages: list[dict[str, Any]], **fields: Any) -> Completion:
        return Completion.of(await self.post(CHAT, {"messages": messages, **fields}))

    async def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """Send a request, such as one to "/v1/embeddings". Raises CallError or ServerDownError.

        `model` defaults to the served one. A chat has thinking turned off, unless the body speaks of it.
        """
        body = {"model": self.model, **body}
        switches = body.get("chat_template_kwargs") or {}
        if (
            path not in (CHAT, RESPONSES)
            or self._takes_template_switches is False
            or not isinstance(switches, dict)
            or _NO_THINKING.keys() & switches.keys()
            or body.keys() & {"reasoning_effort", "reasoning"}
        ):
            return await self._insist(path, body)
        try:
            response = await self._insist(path, {**body, "chat_template_kwargs": _NO_THINKING | switches})
        except RefusedError:
            if self._takes_template_switches:
                raise
            # vLLM refuses template switches altogether for a model with a Mistral tokenizer.
            response = await self._insist(path, body)
            self._takes_template_switches = False
        else:
            self._takes_template_switches = True
        return response

    async def context_length(self) -> int | None:
        """The tokens that one request may hold, prompt and answer together. None if the server won't say."""
        try:
            for entry in (await self._insist("/v1/models", None)).get("data") or []:
                if entry.get("id") == self.model and entry.get("max_model_len"):
                    return int(entry["max_model_len"])
            return int((await self._insist("/props", None))["default_generation_settings"]["n_ctx"])
        except (CallError, LookupError, TypeError, ValueError):
            return None

    async def count_tokens(self, text: str) -> int | None:
        """The length of a text by the model's own tokenizer. None if the server won't say."""
        try:
            # vLLM reads `prompt` and llama-server `content`.
            body = {"model": self.model, "prompt": text, "content": text}
            return len((await self._insist("/tokenize", body))["tokens"]) or None
        except (CallError, LookupError, TypeError):
            return None

    async def wait_until_serving(self) -> None:
        """Returns once the server has survived a harmless call. The pod limits how often it may die."""
        while True:
            with suppress(ServerDiedError):
                await self._serves_others()
                return

    async def _insist(self, path: str, body: dict[str, Any] | None) -> dict[str, Any]:
        first_failure = math.inf
        tries = 0
        while True:
            try:
                return await self._send(path, body)
            except _PassingError as failure:
                tries += 1
                now = time.monotonic()
                first_failure = min(first_failure, now)
                if tries >= _TRIES_BEFORE_BLAME:
                    if failure.status not in (429, 503) and await self._serves_others():
                        # The server may only just have come back, so the request gets the last word.
                        return await self._last_try(path, body)
                    if now - first_failure >= self._patience:
                        raise ServerDownError(
                            f"the model server has been failing for {now - first_failure:.0f} s: {failure}"
                        ) from None
                if now - self._warned_at > 30:
                    self._warned_at = now
                    say(f"A model call failed and will be tried again: {failure}")
            # From 0.25 s to 5 s by default: often enough for the breaker to see ten calls a minute.
            pause = self._patience * min(2 ** min(tries, 8) / 720, 1 / 18)
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def _last_try(self, path: str, body: dict[str, Any] | None) -> dict[str, Any]:
        try:
            return await self._send(path, body)
        except _PassingError as failure:
            raise CallError(failure.status, failure.message) from None

    async def _serves_others(self) -> bool:
        """Tell a request that trips the server from a server that fails everyone."""
        try:
            # Several times, so that a server which fails most calls does not pass by luck.
            for _ in range(3):
                await self._probe()
        except CallError:
            return False
        return True

    async def _probe(self) -> None:
        """Sends a harmless request, on the first route that the model serves."""
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        for path, body in ((CHAT, chat), ("/v1/embeddings", {"input": "Hi"})):
            with suppress(RefusedError):
                await self._send(path, {"model": self.model, **body})
                return
        await self._send("/v1/rerank", {"model": self.model, "query": "Hi", "documents": ["Hi"]})

    async def _send(self, path: str, body: dict[str, Any] | None) -> dict[str, Any]:
        import aiohttp

        try:
            method = "GET" if body is None else "POST"
            async with self._http.request(method, self._root + path, json=body) as response:
                status, content = response.status, await response.read()
                died = SERVER_DIED_HEADER in response.headers
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _PassingError(None, str(error) or type(error).__name__) from None
        if died:
            if self._report_deaths:
                raise ServerDiedError("the model server died")
            return await self._send(path, body)
        text = content.decode(errors="replace")
        try:
            document = json.loads(text)
        except ValueError:
            document = None
        if status < 300 and isinstance(document, dict):
            return document
        # 501 is how llama-server refuses a route that it was not started for.
        refused = (400 <= status < 500 and status not in (408, 429)) or status == 501
        raise (RefusedError if refused else _PassingError)(status, _complaint(document, text))


def _complaint(document: object, text: str) -> str:
    if isinstance(document, dict):
        document = document.get("error") or document
    if isinstance(document, dict):
        document = document.get("message")
    return (document if isinstance(document, str) else text)[:1000]


def _patience() -> float:
    text = os.environ.get(PATIENCE_VARIABLE)
    try:
        seconds = float(text) if text else PATIENCE_SECONDS
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise EngineError(f"{PATIENCE_VARIABLE} must be a number of seconds, such as 90, not {text!r}")
    return seconds
