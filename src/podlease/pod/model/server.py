"""Fetches the weights and runs the model server on loopback: `vllm serve`, or else `llama-server`."""

import asyncio
import json
import os
import re
import shutil
import socket
import time
from collections.abc import Callable
from pathlib import Path

import aiohttp

from podlease.pod.activity import footprint
from podlease.pod.journal import Journal
from podlease.pod.model.download_progress import DownloadProgress
from podlease.pod.model.head_start import HeadStart
from podlease.pod.model.llama import llama_command
from podlease.pod.model.second_start import Change, SecondStart
from podlease.pod.model.startup_failures import StartupLog, only_waits
from podlease.pod.process import Child
from podlease.shared.child_reports import read_report
from podlease.shared.input_folder import MODEL_FOLDER
from podlease.shared.messages import ModelOrder, Result
from podlease.shared.reasons import Reason
from podlease.shared.redaction import Mask
from podlease.weights.model_files import choose_gguf, hub_cache, repository_folder, snapshot_files

# These arguments can name another repository, which vLLM must then be free to fetch.
_OTHER_REPOSITORIES = ("--lora", "--tokenizer", "--speculative", "--trust", "--hf-config", "--hf_config")


class EndedError(Exception):
    """Ends the pod's work with a result."""

    def __init__(self, result: Result) -> None:
        self.result = result


class ModelServer:
    """The process that serves the job's model."""

    def __init__(
        self,
        model: ModelOrder,
        env: dict[str, str],
        folder: Path,
        journal: Journal,
        mask: Mask,
        headway: Callable[[], None],
    ) -> None:
        self._model, self._env, self._folder = model, env, folder
        self._journal, self._mask, self._headway = journal, mask, headway
        self._log = StartupLog()
        self._command: list[str] = []
        self.child = Child(mask, self._heard)
        self._head_start = HeadStart(self.child, folder.parent / "vllm-arguments.json")
        self._second_start = SecondStart(model.vllm_args, env)
        self._server_env = env
        self._moved_at = time.monotonic()
        self.ready = False
        # This is the commit of the weights, once they are here.
        self.commit = model.commit
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port: int = free.getsockname()[1]

    async def fetch(self) -> None:
        """Get the weights, and choose the command that will serve them."""
        model, path = self._model, self._env.get("PATH")
        maker = os.environ.get("PODLEASE_POD_MODEL_MAKER")
        if vllm := shutil.which("vllm", path=path):
            self._server_env = {"VLLM_NO_USAGE_STATS": "1", **self._env}
            if not any(word.startswith(_OTHER_REPOSITORIES) for word in model.vllm_args):
                self._server_env.setdefault("HF_HUB_OFFLINE", "1")
            snapshots = hub_cache(self._env) / repository_folder(model.name) / "snapshots"
            await self._head_start.begin(vllm, snapshots, self._server_env, self._folder)
            weights = await self._weights()
            self.commit = self.commit or _commit_in(weights)
            served = weights if (weights / "config.json").exists() else _gguf(weights) or weights
            self._command = [vllm, "serve", str(served), *model.vllm_args, "--served-model-name", model.name]
            self._command += ["--host", "127.0.0.1", "--port", str(self.port)]
            return
        if maker is not None:
            program, gguf = await self._prepare_locally(json.loads(maker))
        elif (found := shutil.which("llama-server", path=path)) and (file := _gguf(await self._weights())):
            program, gguf = found, str(file)
        else:
            problem = "The image has no `vllm` on its PATH, nor `llama-server` with a GGUF model to serve."
            raise EndedError(
                Result(Reason.MODEL_FAILED, f"{problem} Use an image with vLLM, or `model: none`.")
            )
        self.commit = self.commit or _commit_in(Path(gguf))
        self._command, left_out = llama_command(
            program, gguf, name=model.name, port=self.port, vllm_args=model.vllm_args
        )
        if left_out:
            self._journal.notice(f"llama-server stands in for vLLM here, without: {' '.join(left_out)}")

    async def start(self) -> None:
        """Start the server and wait until it is healthy. Raises EndedError if it exits first."""
        while change := await self._try_start():
            await self.child.kill()
            self._journal.notice(change.notice)
            self._command += change.args
            self._server_env = {**self._server_env, **change.env}

    async def _try_start(self) -> Change | None:
        """Start the server once. Returns None when it is healthy, or else what to change for another try."""
        if not self._head_start.release(self._command[1:]):
            self._log = StartupLog()
            await self.child.start(self._command, self._server_env, self._folder)
        self._moved_at = time.monotonic()
        assert self.child.process is not None
        seen, seen_at = None, time.monotonic()
        while self.child.running:
            if await self._healthy():
                self.ready = True
                return None
            if time.monotonic() - seen_at >= 1:
                before, seen = seen, await asyncio.to_thread(footprint, self.child.process.pid)
                seen_at = time.monotonic()
                if before not in (None, seen):
                    self._moved()
                if change := self._second_start.after_silence(seen_at - self._moved_at):
                    return change
            await asyncio.sleep(0.05)
        code = await self.child.wait()
        if self._head_start.never_ran():
            return Change("The early start of vLLM failed, so it starts in the usual way.")
        if change := self._second_start.after_exit():
            return change
        raise EndedError(self._log.failure(code, self.child.last_lines()))

    async def check_health(self) -> None:
        """Raise EndedError if the server has broken down.

        vLLM outlives its core by some seconds, and fails every call meanwhile.
        """
        if await self._healthy() is False:
            message = f"The model server broke down:{self.child.last_lines(6)}"
            raise EndedError(Result(Reason.LLM_ERRORS, message, owner="host"))

    async def _healthy(self) -> bool | None:
        """Whether the server is healthy, or None if it is too busy to say."""
        url, timeout = f"http://127.0.0.1:{self.port}/health", aiohttp.ClientTimeout(total=5)
        try:
            async with aiohttp.request("GET", url, timeout=timeout) as answer:
                return answer.status == 200
        except TimeoutError:
            return None
        except aiohttp.ClientError:
            return False

    async def death(self) -> Result:
        """Wait for the server to exit, and give the result that follows from that."""
        code = await self.child.wait()
        message = f"The model server died with exit code {code}:{self.child.last_lines(6)}"
        return Result(Reason.LLM_ERRORS, message, owner="host")

    async def _weights(self) -> Path:
        from podlease.weights.fetch import WeightsError, fetch_weights

        if self._model.in_files:
            return self._folder / MODEL_FOLDER
        progress = DownloadProgress(self._journal, self._headway)
        try:
            return await fetch_weights(
                self._model,
                {**self._env, "PYTHONPATH": os.environ["PYTHONPATH"]},
                notice=lambda text: self._journal.notice(self._mask(text)),
                headway=progress.received,
                expect=progress.expect,
            )
        except WeightsError as error:
            reason = Reason.MODEL_FAILED if error.owner == "job" else Reason.BAD_HOST
            raise EndedError(Result(reason, str(error), owner=error.owner)) from error

    async def _prepare_locally(self, template: list[str]) -> tuple[str, str]:
        """Run the local provider's command that makes a model ready. Returns llama-server and the GGUF."""
        model, reported = self._model, dict[str, str]()
        name = f"{model.name}@{model.revision}" if model.revision else model.name
        command = [name if word == "{model}" else word for word in template]
        if model.in_files:
            # A converted model is cached under its source folder's name, so the next job finds it.
            source = self._folder.parent / str(model.commit)
            source.unlink(missing_ok=True)
            source.symlink_to(await self._weights())
            command += ["--source", str(source)]
        elif model.mirror:
            command += ["--source", str(await self._weights())]
        elif model.mirror_note:
            self._journal.notice(f"Taking the weights from Hugging Face: {model.mirror_note}")

        def heard(text: str) -> None:
            self._headway()
            for line in text.splitlines():
                reported.update(read_report(line))
                if "say" in reported:
                    self._journal.notice(reported.pop("say"))

        maker = Child(self._mask, heard)
        try:
            await maker.start(command, self._env, self._folder.parent)
            await maker.wait()
        finally:
            await maker.kill()
        if "gguf" not in reported:
            problem = reported.get("error") or f"The model could not be made ready:{maker.last_lines()}"
            if reported.get("owner") == "host":
                raise EndedError(Result(Reason.BAD_HOST, problem, owner="host"))
            raise EndedError(Result(Reason.MODEL_FAILED, problem))
        return reported["llama_server"], reported["gguf"]

    def _moved(self) -> None:
        self._moved_at = time.monotonic()
        self._headway()

    def _heard(self, text: str) -> None:
        if not self.ready and not only_waits(text):  # An idle server's chatter is no headway.
            self._moved()
            self._log.read(text)
            self._second_start.read(text)
        if text:
            self._journal.log("model", text)


def _commit_in(path: Path) -> str | None:
    """The commit of a path in a cache of models, which keeps each under `snapshots/COMMIT`."""
    found = re.search(r"/snapshots/([0-9a-f]{40})(?:/|$)", path.as_posix())
    return found[1] if found else None


def _gguf(folder: Path) -> Path | None:
    parts = choose_gguf(snapshot_files(folder))
    return folder / parts[0] if parts else None
