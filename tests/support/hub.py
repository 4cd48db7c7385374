"""A loopback stand-in for the Hugging Face Hub. It lists large models and serves configs, never weights.

with StandInHub() as hub:
    hub.add("acme/huge", config, {"model.safetensors": 10**12}, gated=True)
    ...  # point HF_ENDPOINT at hub.url
"""

import hashlib
import json
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

QWEN = "Qwen/Qwen3-14B"
QWEN_CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 40,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "max_window_layers": 40,
    "sliding_window": None,
    "use_sliding_window": False,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
}


def shards(total, count, name="model", suffix="safetensors"):
    return {f"{name}-{n:05}-of-{count:05}.{suffix}": total // count for n in range(1, count + 1)}


# 14,768,307,200 parameters of two bytes. The total is the model's; the split into shards is even here.
QWEN_FILES = {**shards(29_536_614_400, 8), "tokenizer.json": 11_422_654, "config.json": 728}


@dataclass(frozen=True)
class Model:
    config: dict | None
    files: dict
    commit: str
    gated: bool
    private: bool


class StandInHub:
    token = "hf_standin"  # opens every gated and private model

    def __init__(self):
        self.models = {}
        self.requests = []
        self.sizes_in_listing = True  # some mirrors give them only in the tree
        self.outage = None  # a status with which to answer everything
        self.add(QWEN, QWEN_CONFIG, QWEN_FILES)

    def add(self, name, config, files, *, gated=False, private=False):
        """Returns the model's commit."""
        commit = hashlib.sha1(name.encode()).hexdigest()
        self.models[name] = Model(config, files, commit, gated, private)
        return commit

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def answer(self, target, authorization):
        """A status, headers and a JSON body."""
        self.requests.append(target)
        if self.outage:
            return self.outage, {}, {"error": "unavailable"}
        url = urlsplit(target)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(?:revision|tree)/([^/]+))?", url.path)
        file = re.fullmatch(r"(/cached)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", url.path)
        if not (listing or file):
            return 404, {}, {"error": "no such route"}
        name, revision = listing.groups() if listing else file.group(2, 3)
        model, allowed = self.models.get(name), authorization == f"Bearer {self.token}"
        if model is None or (model.private and not allowed):
            return _refusal(404 if allowed else 401, "RepoNotFound")
        if unquote(revision or "main") not in ("main", model.commit):
            return _refusal(404, "RevisionNotFound")
        if listing and "/tree/" in url.path:
            return 200, {}, [{"type": "file", "path": path, "size": n} for path, n in model.files.items()]
        if listing:
            sized = self.sizes_in_listing and "blobs=true" in url.query.lower()
            files = [{"rfilename": path} | ({"size": n} if sized else {}) for path, n in model.files.items()]
            return 200, {}, {"id": name, "sha": model.commit, "gated": model.gated, "siblings": files}
        if model.gated and not allowed:
            return _refusal(403 if authorization else 401, "GatedRepo")
        if file[4] != "config.json" or model.config is None:
            return _refusal(404, "EntryNotFound")
        if not file[1]:  # the Hub redirects to its cache
            return 307, {"Location": f"/cached{url.path}"}, {}
        return 200, {"X-Repo-Commit": model.commit}, model.config


def _refusal(status, code):
    return status, {"X-Error-Code": code}, {"error": code}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, document = self.server.hub.answer(self.path, self.headers.get("Authorization"))
        body = json.dumps(document).encode()
        self.send_response(status)
        for name, value in {
            **headers,
            "Content-Type": "application/json",
            "Content-Length": len(body),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass
