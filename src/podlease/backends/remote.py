"""Jobs that a server runs, reached through its HTTP API."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Collection, Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import httpx
from pydantic import TypeAdapter

from podlease.backends.destination import BucketFolder, destination
from podlease.backends.http import Connection, RefusedError, connect
from podlease.backends.packing import pack_in_home
from podlease.backends.rerun import remember_origin
from podlease.errors import InputError, NetworkError, NotFoundError, PodleaseError, ReleaseUnconfirmedError
from podlease.jobs.file.load import JobFile, read_secrets
from podlease.jobs.inputs.model_folder import with_local_model
from podlease.jobs.inputs.pack import Inputs
from podlease.jobs.inputs.pinned import reads_locations
from podlease.jobs.spec import LEAST_BUDGET_USD, MOST_BUDGET_USD
from podlease.jobs.tiers import ModelRouting
from podlease.jobs.views import Artifact, Event, Job
from podlease.market.ranking import Ranking
from podlease.parsing.locations import Location, is_location
from podlease.service.schemas import (
    Cleanup,
    Deletion,
    JobPage,
    Offers,
    PlanView,
    Problem,
    Published,
    ReapReport,
    ServerFacts,
    Stranger,
    Upload,
    keys_in_pointer,
)
from podlease.settings import Settings, environment
from podlease.shared.formatting import binary_size
from podlease.shared.messages import CommandOutput
from podlease.shared.streams import Action, Relay, Reply, frame
from podlease.storage.export import Exported
from podlease.storage.folder import read_file
from podlease.world import World

if TYPE_CHECKING:
    from podlease.lifecycle.planning.plan import Plan
    from podlease.service.reports import By, Costs

_POLL_SECONDS = 0.3
_CANCEL_SECONDS = 60
_MOST_DIGESTS = 20_000
# The server checks and repacks a whole upload before it answers.
_LONG = httpx.Timeout(1800, connect=15)
_JSON = {"Content-Type": "application/json"}
_JOB, _EVENTS = TypeAdapter(Job), TypeAdapter(list[Event])
_OUTPUT: TypeAdapter[CommandOutput | Problem] = TypeAdapter(CommandOutput | Problem)


@contextlib.asynccontextmanager
async def open_remote(settings: Settings, world: World | None = None) -> AsyncIterator["RemoteBackend"]:
    world = world or World()
    async with connect(settings, world) as server:
        with contextlib.ExitStack() as stack:
            yield RemoteBackend(server, settings, world, stack)


class RemoteBackend:
    """The `Backend` that asks a server."""

    def __init__(
        self, server: Connection, settings: Settings, world: World, stack: contextlib.ExitStack
    ) -> None:
        self._server, self._settings, self._world, self._stack = server, settings, world, stack
        self.home = settings.home
        self._just_submitted: Job | None = None
        self._uploads: dict[Path, str] = {}

    async def plan(
        self,
        job_file: JobFile,
        *,
        provider: str | None = None,
        resume: int | None = None,
        changed: bool = False,
        reuse: int | None = None,
        out: Path | None = None,
        detach: bool = False,
    ) -> "Plan":
        from podlease.lifecycle.planning.plan import Plan

        job_file = with_local_model(job_file)
        body, facts = self._body(job_file), await self._facts(provider)
        if out is not None and isinstance(folder := destination(out), BucketFolder):
            await self._about_bucket("/destinations/check", to=str(folder))
        sent = await self._input_names(earlier) if (earlier := resume or reuse) else []
        inputs, packed = pack_in_home(job_file, self.home, self._stack, [out], sent)
        if inputs.size > facts.max_upload_bytes:
            raise InputError(
                f"The job's files come to {binary_size(inputs.size)}; the server's limit is "
                f"{binary_size(facts.max_upload_bytes)}. Download large data in `setup` instead."
            )
        # Only the server can pack an input at a location, size a sweep's local models, or match rows to answers.
        if reuse is not None or reads_locations(job_file) or any(each.model for each, _ in inputs.members):
            body |= await self._upload_all(inputs, packed)
        else:
            body |= {"inputs_size": inputs.size, "inputs_sha256": inputs.sha256}
        if inputs.model is not None:
            body["inputs_model"] = inputs.model.model_dump(mode="json")
        resuming = _resuming(resume, changed, inputs)
        if resume is not None:
            resuming["inputs_digests"] = inputs.digests
        # Where the digests don't fit in a request, the resume is checked on submitting, from the upload.
        fits = len(inputs.paths) <= _MOST_DIGESTS and len(json.dumps(body | resuming)) <= facts.max_body_bytes
        if fits and not inputs.members:
            body |= resuming
        if facts.estimates and inputs.sample is not None:
            body["inputs_sample"] = inputs.sample.model_dump(mode="json")
        if reuse is not None:
            body["reuse"] = reuse
        if provider is not None:
            body["provider"] = provider
        view = self._server.parse(TypeAdapter(PlanView), await self._post("/plans", job_file, body))
        return Plan(
            view.provider,
            view.brief,
            view.ranking.ranking(),
            inputs,
            view.notes,
            resume,
            packed,
            warnings=view.warnings,
            suggestions=view.suggestions,
            changed=changed,
        )

    async def _input_names(self, job_id: int) -> list[str]:
        try:
            return await self._server.get(TypeAdapter(list[str]), f"/jobs/{job_id}/inputs")
        except NotFoundError:  # An older server has no such route. An unknown job is reported by the plan.
            return []

    async def submit(self, job_file: JobFile, plan: "Plan") -> int:
        plan.require_offer()
        body = self._body(with_local_model(job_file)) | _resuming(
            plan.resumed_from, plan.changed, plan.inputs
        )
        # The server plans again, perhaps at higher prices, so the figure that was shown goes as the budget.
        if LEAST_BUDGET_USD <= plan.worst_case_usd <= MOST_BUDGET_USD:
            body["budget"] = plan.worst_case_usd
        body |= await self._upload_all(plan.inputs, plan.packed)
        body["provider"] = plan.provider
        if plan.definition.reused_from is not None:
            body["reuse"] = plan.definition.reused_from
        key = {"Idempotency-Key": self._world.token()}
        try:
            job = self._server.parse(_JOB, await self._post("/jobs", job_file, body, key))
        except asyncio.CancelledError:
            # The server may have taken the job. The same key finds it, or makes one that ends at once.
            self._server.patience = _CANCEL_SECONDS
            with contextlib.suppress(InputError):
                await self._stop(self._server.parse(_JOB, await self._post("/jobs", job_file, body, key)).id)
            raise
        except NetworkError as error:
            error.add_note("The job may have been taken all the same: see `podlease jobs`.")
            raise
        self._just_submitted = job
        remember_origin(self._settings.home, self.default_dir(job.id), job_file)
        return job.id

    async def drive(self, job_id: int, *, detach: bool = False) -> None:
        """Wait for the job's end. A cancel cancels the job, and a second leaves the release to the server."""
        try:
            if not detach:
                await self._ended(job_id)
            while detach and _starts_serving(await self.job(job_id)):
                await asyncio.sleep(_POLL_SECONDS)
        except asyncio.CancelledError:
            await self._stop(job_id)
            raise
        except NetworkError as error:
            error.add_note(f"`podlease attach {job_id}` follows job {job_id} again.")
            raise

    async def job(self, job_id: int) -> Job:
        # With no wait between `submit` and `drive`, an interrupt can't fall where it would cancel nothing.
        known, self._just_submitted = self._just_submitted, None
        return known if known and known.id == job_id else await self._server.get(_JOB, f"/jobs/{job_id}")

    async def refresh(self, job_id: int) -> None:
        """Do nothing, since the server's reaper records what becomes of its jobs."""

    async def jobs(
        self, *, statuses: Sequence[str] = (), name: str = "", before: int | None = None, limit: int = 50
    ) -> list[Job]:
        found: list[Job] = []
        while len(found) < limit:
            query = {"status": list(statuses), "before": before, "limit": min(limit - len(found), 1000)}
            page = await self._server.get(TypeAdapter(JobPage), "/jobs", q=name or None, **query)
            # A server of release 0.1.0 ignores `q`.
            found += [job for job in page.jobs if name.strip().casefold() in job.name.casefold()]
            if (before := page.next_before) is None:
                break
        return found

    async def events(
        self, job_id: int, after: int = 0, *, kinds: Collection[str] | None = None
    ) -> list[Event]:
        return await self._server.get(_EVENTS, f"/jobs/{job_id}/history", after=after, kind=list(kinds or ()))

    async def log_error(self, job_id: int) -> list[str]:
        return await self._server.get(TypeAdapter(list[str]), f"/jobs/{job_id}/logs/error")

    async def cancel(self, job_id: int) -> None:
        await self._server.call("POST", f"/jobs/{job_id}/cancel")
        await self._ended(job_id)

    async def exec(self, job_id: int, command: str | list[str]) -> AsyncIterator[CommandOutput]:
        await self.job(job_id)  # This waits for a server that is away, since the command is sent only once.
        content = json.dumps({"command": command})
        async with self._server.open("POST", f"/jobs/{job_id}/exec", content=content, headers=_JSON) as got:
            async for line in got.aiter_lines():
                output = self._server.parse(_OUTPUT, line)
                if isinstance(output, Problem):
                    raise output.error()
                yield output

    @contextlib.asynccontextmanager
    async def pod_link(self, job_id: int) -> AsyncIterator[Relay]:
        async def relay(name: str, action: Action, body: bytes) -> bytes:
            path = f"/jobs/{job_id}/streams/{name}/{action}"
            try:
                async with self._server.open("POST", path, content=body) as response:
                    return await response.aread()
            except NotFoundError:
                if action != "open":
                    raise
                return frame(Reply(too_old=True))  # A server of release 0.1.0 has no such route.

        await self.job(job_id)
        yield relay

    async def rebuild_results(self, job_id: int) -> Job:
        try:
            answer = await self._server.call("POST", f"/jobs/{job_id}/rebuild", timeout=_LONG)
        except NotFoundError:  # A server of release 0.1.0 has no such route.
            return await self.job(job_id)
        return self._server.parse(_JOB, answer)

    async def checkpoint(self, job_id: int) -> list[Artifact]:
        return await self._server.get(TypeAdapter(list[Artifact]), f"/jobs/{job_id}/checkpoint")

    async def read(
        self, job_id: int, artifact: Artifact, offset: int, *, checkpoint: bool = False
    ) -> AsyncIterator[bytes]:
        path = f"/jobs/{job_id}/{'checkpoint' if checkpoint else 'artifacts'}/{quote(artifact.path)}"
        try:
            async with self._server.open("GET", path, headers={"Range": f"bytes={offset}-"}) as response:
                unwanted = offset if response.status_code == 200 else 0  # A proxy may drop the header.
                async for piece in response.aiter_bytes():
                    yield piece[unwanted:]
                    unwanted = max(0, unwanted - len(piece))
        except NetworkError:
            await self._facts(None)  # Once the server is back, the caller goes on from where it got to.
            raise

    async def publish(self, job_id: int, folder: Location, *, replace: bool, checkpoint: bool) -> Exported:
        answer = await self._about_bucket(
            f"/jobs/{job_id}/publish", to=str(folder), replace=replace, checkpoint=checkpoint
        )
        left = self._server.parse(TypeAdapter(Published), answer)
        return Exported(
            in_the_way=left.in_the_way, failed={path: PodleaseError(why) for path, why in left.failed.items()}
        )

    async def remove(self, job_ids: Sequence[int], *, dry_run: bool) -> Cleanup:
        async def ask(job_id: int, *, dry_run: bool) -> Cleanup:
            query = {"dry_run": dry_run}
            answer = await self._server.call("DELETE", f"/jobs/{job_id}", params=query, timeout=_LONG)
            return self._server.parse(TypeAdapter(Cleanup), answer)

        # A job may need an older job's files, so the newest goes first. The dry run finds any that is refused.
        newest_first = sorted(job_ids, reverse=True)
        answers = [await ask(job_id, dry_run=True) for job_id in newest_first]
        if not dry_run:
            answers = [await ask(job_id, dry_run=False) for job_id in newest_first]
        jobs = [job for answer in reversed(answers) for job in answer.jobs]
        return Cleanup(jobs=jobs, freed_bytes=sum(job.freed_bytes for job in jobs), dry_run=dry_run)

    async def prune(self, older_than: float, *, dry_run: bool) -> Cleanup:
        query = {"older_than": older_than, "dry_run": dry_run}
        answer = await self._server.call("POST", "/prune", params=query, timeout=_LONG)
        return self._server.parse(TypeAdapter(Cleanup), answer)

    def out_dir(self, job: Job, chosen: Path | None) -> Path:
        return destination(chosen or self.default_dir(job.id))

    def default_dir(self, job_id: int) -> Path:
        # Each server counts its jobs from 1.
        server = re.sub(r"[^\w.]+", "-", self._server.url.partition("://")[2].rpartition("@")[2])
        return self._settings.home / "artifacts" / f"at-{server}" / str(job_id)

    async def offers(
        self, provider: str | None, where: str | None, count: int, countries: Sequence[str]
    ) -> Ranking:
        await self._facts(provider)
        query = {"where": where, "count": count, "country": list(countries), "provider": provider}
        return (await self._server.get(TypeAdapter(Offers), "/offers", **query)).ranking()

    async def costs(self, by: "By", since: date | None, until: date | None) -> "Costs":
        from podlease.service.reports import Costs  # It is slow to import, and no other command needs it.

        return await self._server.get(TypeAdapter(Costs), "/costs", by=by, since=since, until=until)

    async def reap(self, provider: str | None, *, dry_run: bool) -> ReapReport:
        query = {"dry_run": dry_run} | ({"provider": provider} if provider else {})
        try:
            answer = await self._server.call("POST", "/reap", params=query, timeout=_LONG)
        except NotFoundError:
            raise InputError(
                f"The server at {self._server.url} is too old to be asked to reap, so nothing was checked. "
                "Run `podlease reap` where the server runs, without PODLEASE_URL."
            ) from None
        return self._server.parse(TypeAdapter(ReapReport), answer)

    async def delete_stranger(self, pod: Stranger) -> None:
        query = {"provider": pod.provider, "pod_id": pod.pod_id}
        answer = await self._server.call("POST", "/reap/strangers", params=query, timeout=_LONG)
        if not (deletion := self._server.parse(TypeAdapter(Deletion), answer)).confirmed:
            raise ReleaseUnconfirmedError(deletion.problem)

    async def routings(self) -> list[ModelRouting]:
        return await self._server.get(TypeAdapter(list[ModelRouting]), "/tiers")

    async def set_routing(self, routing: ModelRouting) -> None:
        await self._server.call("PUT", f"/tiers/{routing.tier}", body=routing.model_dump_json, headers=_JSON)

    async def delete_routing(self, tier: str) -> None:
        if not tier.isalnum():  # A name such as `..` would lead to another route.
            raise InputError(f"There is no tier {tier!r}.")
        await self._server.call("DELETE", f"/tiers/{quote(tier)}")

    async def _upload_all(self, inputs: Inputs, packed: Path | None) -> dict[str, Any]:
        """Send the job's archives, and give the keys of a request that name them."""
        if inputs.members:
            distinct = {each.sha256: (each, path) for each, path in inputs.members if each.sha256}
            uploads: dict[str | None, str] = {
                key: await self._upload(*each) for key, each in distinct.items()
            }
            return {"member_uploads": [uploads.get(each.sha256) for each, _ in inputs.members]}
        if inputs.sha256 is None:
            return {}
        assert packed is not None
        return {"upload": await self._upload(inputs, packed)}

    async def _about_bucket(self, path: str, **body: object) -> bytes:
        return await self._server.call(
            "POST", path, body=lambda: json.dumps(body), headers=_JSON, timeout=_LONG
        )

    async def _facts(self, provider: str | None) -> ServerFacts:
        """The server's facts. Raises `InputError` if the user named a provider that the server lacks."""
        facts = await self._server.get(TypeAdapter(ServerFacts), "/server")
        if provider is not None and not _is_among(provider, facts.provider):
            raise InputError(
                f"The server at {self._server.url} offers only {facts.provider}, not {provider}. Name some of "
                "those or none, or unset PODLEASE_URL to run the job from here."
            )
        return facts

    def _body(self, job_file: JobFile) -> dict[str, Any]:
        # The paths of `files` are left out, as they are this machine's: the upload holds what they name.
        job = job_file.spec.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude={"files"})
        job |= {"parameters": job_file.parameters} if job_file.parameters else {}
        if any(map(is_location, job_file.spec.files)):
            # Each keeps its place in the list, by which an error finds its line.
            job["files"] = [each if is_location(each) else "." for each in job_file.spec.files]
        return {**job, "secrets": read_secrets(job_file, environment())}

    async def _upload(self, inputs: Inputs, packed: Path) -> str:
        if packed in self._uploads:  # It was sent for the plan.
            return self._uploads[packed]
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(inputs.size)}
        answer = await self._server.call(
            "POST", "/uploads", body=lambda: read_file(packed), headers=headers, timeout=_LONG
        )
        return self._uploads.setdefault(packed, self._server.parse(TypeAdapter(Upload), answer).id)

    async def _post(
        self, path: str, job_file: JobFile, body: dict[str, Any], headers: dict[str, str] | None = None
    ) -> bytes:
        """Send a job, and report the server's objections at their lines of the job file."""
        content, headers = json.dumps(body, ensure_ascii=False).encode(), _JSON | (headers or {})
        try:
            return await self._server.call("POST", path, body=lambda: content, headers=headers, timeout=_LONG)
        except RefusedError as error:
            found = [(tuple(keys_in_pointer(fault.pointer or "#")), fault.detail) for fault in error.faults]
            raise job_file.places.error(found) from None

    async def _ended(self, job_id: int) -> None:
        while not (await self.job(job_id)).ended:
            await asyncio.sleep(_POLL_SECONDS)

    async def _stop(self, job_id: int) -> None:
        """Cancel the job on the server, and wait for its end unless the user interrupts again."""
        self._server.patience = _CANCEL_SECONDS
        asking = asyncio.ensure_future(self._server.call("POST", f"/jobs/{job_id}/cancel"))
        impatient = False
        while not asking.done():  # No interrupt ends this wait, since a cancel that is lost costs money.
            try:
                await asyncio.wait([asking])
            except asyncio.CancelledError:
                impatient = True
        try:
            asking.result()
        except PodleaseError as error:
            raise NetworkError(
                f"Job {job_id} was NOT cancelled. {error} Run `podlease cancel {job_id}` when it is back."
            ) from None
        if not impatient:
            await self._ended(job_id)


def _starts_serving(job: Job) -> bool:
    """Whether the job is an endpoint whose model has yet to answer."""
    return job.engine == "endpoint" and job.endpoint is None and not job.ended


def _resuming(resume: int | None, changed: bool, inputs: Inputs) -> dict[str, Any]:
    """The keys of a request that are about resuming. Those that say nothing are left out, for an older server."""
    keys = {"resume": resume, "changed": changed or None, "job_file": resume and inputs.job_file}
    return {key: value for key, value in keys.items() if value is not None}


def _is_among(asked: str, servers: str) -> bool:
    from podlease.providers.registry import provider_names  # The adapters are slow to import.

    return set(provider_names(asked)) <= set(provider_names(servers))
