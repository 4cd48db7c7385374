"""A quick, scriptable stand-in for an OpenAI-style model server.

In a test's own loop: `async with StandinModel(delay=0.1) as model:`, then `model.url` and `model.requests`.
As a program: `standin_model.py serve MODEL --port N`, which `install_as_vllm` puts in a folder as `vllm`.
The same request always gets the same answer. A token is four bytes of UTF-8, unless `token_bytes` differs.
"""

import argparse
import asyncio
import dataclasses
import inspect
import json
import os
import random
import shlex
import sys
import time
import zlib
from pathlib import Path

from aiohttp import web

WORDS = ["bus", "fare", "town", "tax", "route", "school", "market", "cost", "street", "vote", "shop", "work"]


@dataclasses.dataclass
class Behaviour:
    """Calls are completions and embeddings, counted from 1. Fields may be changed while it serves."""

    delay: float = 0  # seconds for each call
    fail: bool = False  # every call fails
    fail_first: int = 0  # this many calls fail, then it recovers
    fail_after: int | None = None  # calls after this many fail
    fail_on: str | None = None  # calls whose prompt holds this text fail
    fail_status: int = 500
    hang_after: int | None = None  # calls after this many are never answered
    gate: str | None = None  # no call is answered until this file exists
    text: str | None = None  # the answer to every completion
    context: int = 16384
    token_bytes: int = 4
    flavour: str = "vllm"  # or "llama": how it tells its context length and takes /tokenize
    # Only as a program:
    start_delay: float = 0
    die_at_start: str | None = None  # prints this line and exits 1
    die_after: int | None = None  # exits 1 on the call after this many
    faulty_starts: int | None = None  # only the first so many starts misbehave; later ones keep `delay`


def satisfy(schema, rng, root=None):
    """A value that the JSON schema accepts."""
    root = root or schema
    if "$ref" in schema:
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = target[key]
        return satisfy(target, rng, root)
    if "const" in schema:
        return schema["const"]
    if "enum" in schema:
        return rng.choice(schema["enum"])
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return satisfy(options[0], rng, root)
    kind = schema.get("type", "object")
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            return {key: satisfy(part, rng, root) for key, part in schema.get("properties", {}).items()}
        case "array":
            count = schema.get("minItems", min(1, schema.get("maxItems", 1)))
            return [satisfy(schema.get("items", {}), rng, root) for _ in range(count)]
        case "string":
            text = " ".join(rng.choices(WORDS, k=8)).capitalize() + "."
            return text.ljust(schema.get("minLength", 0), "x")[: schema.get("maxLength")]
        case "integer" | "number":
            low = schema.get("minimum", min(0, schema.get("maximum", 0)))
            high = schema.get("maximum", low + 9)
            return rng.randint(low, high) if isinstance(low, int) and isinstance(high, int) else low
        case "boolean":
            return rng.random() < 0.5
    return None


def schema_of(body):
    return ((body.get("response_format") or {}).get("json_schema") or {}).get("schema")


def prompt_of(body):
    if "messages" in body:
        return "\n".join(str(message.get("content")) for message in body["messages"])
    return str(body.get("prompt", body.get("input", "")))


def refusal(status, message):
    return web.json_response({"error": {"message": message, "type": "error", "code": status}}, status=status)


class StandinModel:
    """`reply(body)`, plain or async, may give an answer's text, a `web.Response`, or None for the usual.

    The usual answer satisfies the request's schema, or else is "echo: " and the last message.
    """

    def __init__(self, name="standin", *, reply=None, record=True, host="127.0.0.1", port=0, **behaviour):
        self.name, self.reply, self.record = name, reply, record
        self.host, self.port = host, port
        self.behaviour = Behaviour(**behaviour)
        self.requests = []
        self.calls = self.running = self.most_at_once = self.overflows = 0

    async def __aenter__(self):
        app = web.Application(client_max_size=2**28)
        app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/v1/models", self._models),
                web.get("/props", self._props),
                web.post("/tokenize", self._tokenize),
                web.post("/v1/{route:chat/completions|completions|embeddings}", self._call),
            ]
        )
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]
        self.root = f"http://{self.host}:{self.port}"
        self.url = f"{self.root}/v1"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def environment(self, folder):
        """The engine contract's variables, with `output` and `checkpoint` under the folder."""
        return {
            "PODLEASE_OUTPUT_DIR": str(folder / "output"),
            "PODLEASE_CHECKPOINT_DIR": str(folder / "checkpoint"),
            "OPENAI_BASE_URL": self.url,
            "OPENAI_API_KEY": "standin-key",
            "PODLEASE_MODEL": self.name,
        }

    def tokens(self, text):
        return -(-len(text.encode(errors="replace")) // self.behaviour.token_bytes)

    async def _health(self, _):
        return web.json_response({"status": "ok"})

    async def _models(self, _):
        entry = {"id": self.name, "object": "model", "created": 0, "owned_by": self.behaviour.flavour}
        if self.behaviour.flavour == "vllm":
            entry["max_model_len"] = self.behaviour.context
        return web.json_response({"object": "list", "data": [entry]})

    async def _props(self, _):
        if self.behaviour.flavour != "llama":
            return refusal(404, "Not Found")
        return web.json_response({"default_generation_settings": {"n_ctx": self.behaviour.context}})

    async def _tokenize(self, request):
        key = {"vllm": "prompt", "llama": "content"}.get(self.behaviour.flavour)
        if key is None:
            return refusal(404, "Not Found")
        count = self.tokens((await request.json()).get(key, ""))
        return web.json_response({"count": count, "tokens": [1] * count})

    async def _call(self, request):
        body = await request.json()
        self.calls += 1
        if self.record:
            self.requests.append(body)
        self.running += 1
        self.most_at_once = max(self.most_at_once, self.running)
        try:
            failure = await self._misbehave(self.calls, prompt_of(body))
            return failure if failure is not None else await self._answer(request, body)
        finally:
            self.running -= 1

    async def _misbehave(self, number, prompt):
        how = self.behaviour
        if how.die_after is not None and number > how.die_after:
            print("EngineDeadError: the stand-in was told to die", flush=True)
            os._exit(1)
        if how.hang_after is not None and number > how.hang_after:
            await asyncio.Event().wait()
        while how.gate is not None and not Path(how.gate).exists():
            await asyncio.sleep(0.1)
        if how.delay:
            await asyncio.sleep(how.delay)
        if (
            how.fail
            or number <= how.fail_first
            or (how.fail_after is not None and number > how.fail_after)
            or (how.fail_on is not None and how.fail_on in prompt)
        ):
            return refusal(how.fail_status, "the stand-in was told to fail")
        return None

    async def _answer(self, request, body):
        route, prompt = request.match_info["route"], prompt_of(body)
        used = self.tokens(prompt) + 4 * len(body.get("messages", ()))
        limit = body.get("max_tokens") or body.get("max_completion_tokens")
        if used + (limit or 0) > self.behaviour.context:
            self.overflows += 1
            return refusal(400, f"This model's maximum context length is {self.behaviour.context} tokens.")
        text = self.reply(body) if self.reply else self.behaviour.text
        if inspect.isawaitable(text):
            text = await text
        if isinstance(text, web.StreamResponse):
            return text
        head = {"id": f"standin-{self.calls}", "created": 0, "model": body.get("model", self.name)}
        if route == "embeddings":
            inputs = body["input"] if isinstance(body["input"], list) else [body["input"]]
            data = [
                {"object": "embedding", "index": index, "embedding": [float(len(str(item))), 0.5, -0.5]}
                for index, item in enumerate(inputs)
            ]
            usage = {"prompt_tokens": used, "total_tokens": used}
            return web.json_response({**head, "object": "list", "data": data, "usage": usage})
        if text is None and (schema := schema_of(body)) is not None:
            seed = zlib.crc32(json.dumps(body, sort_keys=True).encode())
            text = json.dumps(satisfy(schema, random.Random(seed)))
        elif text is None:
            text = f"echo: {body['messages'][-1]['content'] if body.get('messages') else prompt}"
        finish = "stop"
        if limit and self.tokens(text) > limit:
            text, finish = (
                text.encode()[: limit * self.behaviour.token_bytes].decode(errors="ignore"),
                "length",
            )
        made = self.tokens(text)
        usage = {"prompt_tokens": used, "completion_tokens": made, "total_tokens": used + made}
        chat = route == "chat/completions"
        head["object"] = "chat.completion" if chat else "text_completion"
        if body.get("stream"):
            return await self._stream(request, body, head, text, finish, usage)
        said = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
        choices = [{"index": 0, **said, "finish_reason": finish}]
        return web.json_response({**head, "choices": choices, "usage": usage})

    async def _stream(self, request, body, head, text, finish, usage):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        chat = head["object"] == "chat.completion"
        head = {**head, "object": "chat.completion.chunk"} if chat else head
        chunks = []
        for piece in [*(text[start : start + 8] for start in range(0, len(text), 8)), ""]:
            said = {"delta": {"content": piece}} if chat else {"text": piece}
            chunks.append({"choices": [{"index": 0, **said, "finish_reason": None if piece else finish}]})
        if (body.get("stream_options") or {}).get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
        for chunk in chunks:
            await response.write(f"data: {json.dumps(head | chunk)}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
        await response.write_eof()
        return response


def install_as_vllm(folder, **behaviour):
    """Write `folder/vllm`, and give its path. Put the folder first on PATH. See `Behaviour`, and `starts`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "behaviour.json").write_text(json.dumps(dataclasses.asdict(Behaviour(**behaviour))))
    program = folder / "vllm"
    command = shlex.join([sys.executable, str(Path(__file__).resolve()), "--standin-folder", str(folder)])
    program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    program.chmod(0o755)
    return program


def starts(folder):
    """Each start of the `vllm` in that folder so far, as {"pid", "argv", "env"}."""
    log = Path(folder) / "starts.jsonl"
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


async def _serve(arguments, behaviour):
    name = arguments.served_model_name[0] if arguments.served_model_name else arguments.model
    async with StandinModel(
        name, record=False, host=arguments.host, port=arguments.port, **behaviour
    ) as model:
        print(f"Application startup complete: {model.url}", flush=True)
        await asyncio.Event().wait()


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--standin-folder", type=Path)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--served-model-name", nargs="+")
    arguments, _ = parser.parse_known_args()
    how = Behaviour()
    if folder := arguments.standin_folder:
        how = Behaviour(**json.loads((folder / "behaviour.json").read_text()))
        if how.faulty_starts is not None and len(starts(folder)) >= how.faulty_starts:
            how = Behaviour(delay=how.delay, context=how.context)
        with (folder / "starts.jsonl").open("a") as log:
            log.write(json.dumps({"pid": os.getpid(), "argv": sys.argv[3:], "env": dict(os.environ)}) + "\n")
    time.sleep(how.start_delay)
    if how.die_at_start is not None:
        sys.exit(how.die_at_start)
    asyncio.run(_serve(arguments, dataclasses.asdict(how)))


if __name__ == "__main__":
    main()
