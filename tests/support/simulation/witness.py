"""The invariants. They are judged by what the emulator and the pods saw, not by what the controller says."""

import json
from collections import Counter, defaultdict

from support.simulation.pods import files_after, sha256

from podlease.errors import InputError, NetworkError, SupersededError
from podlease.jobs.job import ENDED
from podlease.providers.release import LATE_POD_SECONDS
from podlease.storage.archive import blob_key

SLACK_SECONDS = 2  # a request's way there and back, and the rounding of the deadline
LINGER_SECONDS = 30

# Why a pod may outlive its bound, or a job its budget. docs/teardown.md explains each.
NO_BOOT = "boot could not run, and no controller was there"
NO_API = "the pod could not reach the API, and no controller was there"
NO_DISK = "the pod restarted without its disk, and no controller was there"
REFUSED = "the API refused to delete"
NO_TERMS = "a wrong clock or price, before any controller gave the pod its terms"
STRAY = "the pod of an unanswered create, which no controller was there to find"


class Witness:
    def __init__(self, rig):
        self._rig = rig
        self.violations, self.exceptions, self.trace = [], set(), []
        # Whether the scenario took the controller away, and whether it made the API fail.
        self.controller_absent = self.api_failed = False
        self.foreign = []
        self._finished, self._safe_round = {}, Counter()
        self._drivers, self._not_theirs = defaultdict(list), defaultdict(set)
        self._rounds_by_digest, self._asked_to_end, self._lapsed = {}, {}, {}

    def note(self, text):
        self.trace.append((self._rig.clock, text))

    def broken(self, invariant, detail):
        self.violations.append((invariant, detail))
        self.note(f"BROKEN {invariant}: {detail}")

    def takes(self, process, job_id):
        self.note(f"{process.name} takes job {job_id}")
        held = {lease.pod_id for lease in self._rig.store.leases(job_id) if lease.state == "open"}
        for earlier in self._drivers[job_id]:
            if earlier.name.startswith("driver"):
                self._not_theirs[earlier] |= held
        self._drivers[job_id].append(process)

    def deletes(self, process, pod_id):
        self._asked_to_end.setdefault(pod_id, self._rig.now())
        if pod_id in self._not_theirs[process]:
            self.broken("one driver", f"{process.name} deleted {pod_id} after it was superseded")

    def renews(self, machine):
        """A sign of life that comes after the pod should have gone does not make up for that."""
        if self._rig.now() > (bound := self._bound(machine)) + SLACK_SECONDS:
            self._lapsed[machine] = bound

    def stored(self, key, data):
        _, job_key, _, name = key.split("/", 3)
        if name not in ("manifest.json", "snapshot.json"):
            return
        document = json.loads(data)
        self.note(f"stored: {name} {document.get('result', document.get('number'))}")
        if name == "manifest.json" and document["result"]["owner"] == "job":
            self._finished.setdefault(job_key, (self._rig.now(), document["result"]["reason"]))
        if not self._rounds_by_digest:
            rounds = range(self._rig.engine.rounds + 1)
            self._rounds_by_digest = {sha256(str(number).encode()): number for number in rounds}
        for file in document["files"] or ():
            if file["path"] == "checkpoint/round":
                number = self._rounds_by_digest.get(file["sha256"], 0)
                self._safe_round[job_key] = max(self._safe_round[job_key], number)

    def engine_starts(self, machine, done):
        self.note(f"{machine.pod.id}: the engine starts after round {done}")
        key = self._rig.store.job(machine.job_id).key
        if any(other.working and other.job_id == machine.job_id for other in self._rig.machines):
            self.broken("one pod works", f"{machine.pod.id} began while another pod was working")
        if key in self._finished:
            self.broken("finished work is not run again", f"{machine.pod.id} began after the manifest")
        if done < self._safe_round[key]:
            self.broken("a pod resumes", f"it began after round {done}, with {self._safe_round[key]} stored")

    def driver_left(self, process, job_id=1):
        """A driver that ends by itself leaves its job ended, and no pod that it does not own up to."""
        error, rig = process.error, self._rig
        refused_key = isinstance(error, InputError) and process.name.startswith("reaper")
        if error is not None and not isinstance(error, SupersededError | NetworkError) and not refused_key:
            self.broken("no crash", f"{process.name} raised {error!r}")
        if error is None and process.name.startswith("driver") and rig.store.job(job_id).ended:
            unclosed = [lease for lease in rig.store.leases(job_id) if lease.state != "closed"]
            if unclosed and not (self.api_failed or self.controller_absent):
                self.broken("released", "the release was left unconfirmed, though the API was well")
        self.check_records()

    def check_records(self):
        for pod in self._rig.emulator.pods:
            leases = self._rig.store.leases_named([pod.env["PODLEASE_LEASE_ID"]])
            if not leases:
                self.broken("written before renting", f"{pod.id} has no lease in the database")
            elif leases[0].state == "closed" and pod.visible_at - pod.created_at < LATE_POD_SECONDS:
                self.broken("never recorded as gone", f"{pod.id} exists, and its lease is closed")

    def check_bounds(self, job_id=1):
        rig, now = self._rig, self._rig.now()
        params = rig.store.brief(job_id).params
        machines = [machine for machine in rig.machines if machine.job_id == job_id]
        excuses = set()
        for machine in machines:
            ended, bound = machine.pod.billed[-1][1] or now, self._bound(machine)
            excuses.add(excuse := self._excuse(machine, ended, bound))
            if ended > bound + SLACK_SECONDS:
                self._over(excuse, "bounded life", f"{machine.pod.id} lived {ended - bound:.0f} s too long")
        bill = sum(rig.emulator.bill()[machine.pod.id] for machine in machines)
        if params.budget is not None and bill > params.budget:
            excuse = min(excuses - {None}, default=None) or self._stray(machines)
            self._over(excuse, "within budget", f"${bill:.4f} of ${params.budget:.4f}")
        if sum(machine.ordered for machine in machines) > params.watchdogs.swaps + 1:
            self.broken("bounded swaps", "too many pods were given work")
        if any(pod.deleted_at is not None for pod in self.foreign):
            self.broken("others' pods are untouched", "one was deleted")

    def _over(self, excuse, invariant, detail):
        if excuse is None:
            self.broken(invariant, detail)
        else:
            self.exceptions.add(excuse)
            self.note(f"excepted ({excuse}): {detail}")

    def _bound(self, machine):
        pod, params = machine.pod, machine.params
        if machine in self._lapsed:
            return self._lapsed[machine]
        if machine.wanted_at is None:  # only a controller can end it: after a slow create, search and boot
            idle = pod.created_at + LATE_POD_SECONDS + 2 * params.watchdogs.boot
        elif machine.saved_at is not None:
            idle = machine.saved_at + LINGER_SECONDS
        elif machine.done_at is not None:
            idle = max(machine.done_at, machine.wanted_at) + params.hold
        else:
            idle = machine.wanted_at + params.watchdogs.lease
        return min(idle, float(pod.request["env"]["PODLEASE_DEADLINE"]))

    def _excuse(self, machine, ended, bound):
        pod, never = machine.pod, float("inf")
        by_itself = machine.tried_to_end_at if pod.host.reaches_api else None
        asked = min(self._asked_to_end.get(pod.id, never), by_itself or never)
        if asked <= bound + SLACK_SECONDS and ended > asked + SLACK_SECONDS:
            return REFUSED
        # A controller that can't list or delete is as good as absent.
        if not (self.controller_absent or self.api_failed or pod.visible_at > pod.created_at):
            return None
        if machine.wanted_at is None or pod.host.boot_delay > 5:
            return NO_BOOT
        if not pod.host.reaches_api:
            return NO_API
        if machine.disks > 1 and not machine.has_terms:
            return NO_DISK
        if not machine.has_terms and (machine.quirks.skew < 0 or pod.host.cost_factor > 1):
            return NO_TERMS
        return None

    def _stray(self, machines):
        leases = self._rig.store.leases_named([machine.lease_id for machine in machines])
        unseen = any(lease.end_reason == "unanswered" for lease in leases)
        late = any(each.pod.visible_at - each.pod.created_at >= LATE_POD_SECONDS for each in machines)
        return STRAY if late or (unseen and self.controller_absent) else None

    async def check_ending(self, job_id=1):
        """For when every fault is over, and a last sweep has run."""
        rig = self._rig
        job, record = rig.job(job_id), rig.store.job(job_id)
        if any(rig.backend.machine(pod).job_id == job_id for pod in rig.emulator.pods):
            self.broken("no leak", "a pod is left after the last sweep")
        if any(lease.state != "closed" for lease in rig.store.leases(job_id)):
            self.broken("no leak", "a lease is left open after the last sweep")
        states = [event.data["status"] for event in rig.store.all_events(job_id, ["status"])]
        if [state for state in states if state in ENDED] != [job.status] or states[-1] != job.status:
            self.broken("one end state", " > ".join(states))
            return
        if job.reason == "internal_error":
            self.broken("no crash", "the job ended as `internal_error`")
        at, reason = self._finished.get(record.key, (float("inf"), None))
        if at < job.ended_at.timestamp() - 1 and reason != job.reason:
            self.broken("the manifest decides", f"it says {reason}, and the job {job.reason}")
        found = {}
        for artifact in job.artifacts:
            pieces = [piece async for piece in rig.archive.stream(blob_key(record.kept, artifact.sha256))]
            found[artifact.path] = b"".join(pieces)
        posts = found.get("posts.jsonl", b"")
        if job.status == "completed" and posts != files_after(rig.engine.rounds)["output/posts.jsonl"]:
            self.broken("all artifacts", f"the job completed with {posts!r}")
        if at == float("inf") and job.status == "completed":
            self.broken("the manifest decides", "the job completed without one")
        if posts.count(b"\n") < self._safe_round[record.key] and not self.api_failed:
            self.broken("the last snapshot is kept", f"{posts!r}, with {self._safe_round[record.key]} stored")
