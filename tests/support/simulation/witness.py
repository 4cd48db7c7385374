"""The invariants. They are judged by what the emulator and the pods saw, not by what the controller says."""

import json
from collections import Counter, defaultdict

from support.simulation.deliveries import Deliveries
from support.simulation.pods import files_after, sha256

from podlease.errors import InputError, NetworkError, NotFoundError, SupersededError
from podlease.jobs.views import ENDED
from podlease.leasing.deadlines import LATE_POD_SECONDS
from podlease.shared.messages import VERDICT
from podlease.storage.job_files import blob_key
from podlease.testing.virtual_time import EPOCH

SLACK_SECONDS = 2  # a request's way there and back, and the rounding of the deadline
LINGER_SECONDS = 30
IDLE_GRACE_SECONDS = 20
# A controller that has been there and unhindered for this long has no excuse for a pod that is overdue.
RECOVERY_SECONDS = 45
_LISTING_SECONDS = 5  # the time between two listings
NEVER = float("inf")

# Why a pod may outlive its bound, or a job its budget. docs/reference/teardown.md explains each.
NO_BOOT = "boot could not run, and no controller was there"
NO_API = "the pod could not reach the API, and no controller was there"
NO_DISK = "the pod restarted without its disk, and no controller was there"
REFUSED = "the API refused to delete"
UNKNOWN = "the API answered 404 for a pod that existed"
NO_TERMS = "a wrong clock or price, before any controller gave the pod its terms"
STRAY = "the pod of an unanswered create, which no controller could find"
STOPPED = "a stopped pod's disk, and no controller was there"
UNKNOWN_PRICE = "a price above the offer, which the create did not tell the controller"


class Witness:
    def __init__(self, rig):
        self._rig = rig
        self.violations, self.exceptions, self.trace = [], set(), []
        self.foreign, self.deliveries = [], Deliveries(rig)
        self._hindered, self._took_at = [], {}
        self.unanswered = {}  # when each listing or delete that is still in flight was sent
        self._finished, self._safe_round = {}, Counter()
        self._drivers, self._not_theirs = defaultdict(list), defaultdict(set)
        self._overstayed, self._rightly_deleted = {}, set()
        self._rounds_by_digest, self._refusals, self._lapsed = {}, defaultdict(list), {}

    def note(self, text):
        self.trace.append((self._rig.clock, text))

    def broken(self, invariant, detail):
        self.violations.append((invariant, detail))
        self.note(f"BROKEN {invariant}: {detail}")

    def hindered(self, since=None, until=None):
        """A controller was suspended, or could not reach its database, list the pods or delete one."""
        self._hindered.append((since or self._rig.now(), until or self._rig.now()))

    def _unattended(self, job_id, since, until):
        """Whether the job had no driver, or a hindered one, at any time of the span."""
        drivers = self._drivers[job_id]
        relieved = [*(self._took_at[each] for each in drivers[1:]), NEVER]
        gaps = [
            (EPOCH + driver.ended_at, at)
            for driver, at in zip(drivers, relieved, strict=False)
            if driver.ended_at is not None and EPOCH + driver.ended_at < at
        ]
        return any(start < until and end >= since for start, end in [*gaps, *self._hindered])

    def takes(self, process, job_id):
        self._took_at[process] = self._rig.now()
        self.note(f"{process.name} takes job {job_id}")
        held = {lease.pod_id for lease in self._rig.db.leases.of_job(job_id) if lease.state == "open"}
        for earlier in self._drivers[job_id]:
            if earlier.name.startswith("driver"):
                self._not_theirs[earlier] |= held
        self._not_theirs.pop(process, None)  # it may take the job again, if its first try got no answer
        self._drivers[job_id].append(process)

    def deletes(self, process, pod_id):
        # A deletion that was begun rightly can't be taken back, so it may be repeated.
        if pod_id not in self._not_theirs[process]:
            self._rightly_deleted.add((process, pod_id))
        elif (process, pod_id) not in self._rightly_deleted:
            self.broken("one driver", f"{process.name} deleted {pod_id} after it was superseded")

    def not_deleted(self, pod_id, asked_at, status):
        self._refusals[pod_id].append((asked_at, self._rig.now(), UNKNOWN if status == 404 else REFUSED))

    def renews(self, machine):
        """A sign of life that comes after the pod should have gone does not make up for that."""
        if self._rig.now() > (bound := self._bound(machine)) + SLACK_SECONDS:
            self._lapsed[machine] = bound
        if self._rig.now() > self._idle_bound(machine) + SLACK_SECONDS:
            self._overstayed.setdefault(machine, self._idle_bound(machine))

    def stored(self, key, data):
        _, job_key, _, name = key.split("/", 3)
        self.deliveries.stored.add(key)
        if name not in ("manifest.json", VERDICT, "snapshot.json"):
            return
        document = json.loads(data)
        self.note(f"stored: {name} {document.get('result', document.get('number'))}")
        if name != "snapshot.json" and document["result"]["owner"] == "job":
            self._finished.setdefault(job_key, (self._rig.now(), document["result"]["reason"]))
        if not self._rounds_by_digest:
            rounds = range(self._rig.engine.rounds + 1)
            self._rounds_by_digest = {sha256(str(number).encode()): number for number in rounds}
        for file in document["files"] if name == "snapshot.json" else ():
            if file["path"] == "checkpoint/round":
                number = self._rounds_by_digest.get(file["sha256"], 0)
                self._safe_round[job_key] = max(self._safe_round[job_key], number)

    def engine_starts(self, machine, done):
        self.note(f"{machine.pod.id}: the engine starts after round {done}")
        key = self._rig.db.jobs.get(machine.job_id).key
        if any(other.working and other.job_id == machine.job_id for other in self._rig.machines):
            self.broken("one pod works", f"{machine.pod.id} began while another pod was working")
        if key in self._finished:
            self.broken("finished work is not run again", f"{machine.pod.id} began after the manifest")
        for event in self._rig.db.events.of_kinds(machine.job_id, ["phase"]):
            if event.data.get("result", {}).get("owner") == "job":
                self.broken("finished work is not run again", f"{machine.pod.id} began after the verdict")
        if done < self._safe_round[key]:
            self.broken("a pod resumes", f"it began after round {done}, with {self._safe_round[key]} stored")

    def driver_left(self, process, job_id=1):
        """A driver that ends by itself leaves its job ended, and no pod that it does not own up to."""
        error, rig = process.error, self._rig
        refused_key = isinstance(error, InputError) and process.name.startswith("reaper")
        if error is not None and not isinstance(error, SupersededError | NetworkError) and not refused_key:
            self.broken("no crash", f"{process.name} raised {error!r}")
        if process.name.startswith("driver") and self._drivers[job_id][-1:] == [process]:
            unclosed = [lease for lease in rig.db.leases.of_job(job_id) if lease.state != "closed"]
            hangs = any(rig.now() > sent_at + 1 for sent_at in self.unanswered.values())
            hindered = hangs or any(end >= rig.now() - RECOVERY_SECONDS for _, end in self._hindered)
            if unclosed and not hindered:
                self.broken("released", "the driver left a lease open, though nothing hindered it")
        self.check_records()

    def check_records(self):
        for pod in self._rig.emulator.pods:
            leases = self._rig.db.leases.named([pod.env["PODLEASE_LEASE_ID"]])
            if not leases:
                self.broken("written before renting", f"{pod.id} has no lease in the database")
            elif leases[0].state == "closed" and pod.visible_at - pod.created_at < LATE_POD_SECONDS:
                # A request sent after its lease was closed reopens it, unless its sender can't write.
                silenced = any(each.dead for each in self._rig.processes) or any(
                    since >= pod.created_at for since, _ in self._hindered
                )
                excuse = STRAY if leases[0].ended_at < pod.created_at and silenced else None
                self._over(excuse, "never recorded as gone", f"{pod.id} exists, and its lease is closed")

    def check_bounds(self, job_id=1):
        rig, now = self._rig, self._rig.now()
        params = rig.db.jobs.definition(job_id).params
        machines = [machine for machine in rig.machines if machine.job_id == job_id]
        bills, excuses = rig.emulator.bill(), {}
        for machine in machines:
            ended, bound = machine.pod.billed[-1][1] or now, self._bound(machine)
            # A pod that was outbid can end itself only once its host has started it again.
            spans = machine.pod.billed
            back_at = max(machine.pod.started_at or 0, spans[-1][0]) if len(spans) > 1 else None
            bound = max(bound, back_at or 0)
            excuse = self._excuse(machine, ended, bound)
            excuses[machine.pod.id] = (
                excuse or self._stray(machine) or self._unknown_price(machine) or self._stopped(machine)
            )
            if ended > bound + SLACK_SECONDS:
                self._over(excuse, "bounded life", f"{machine.pod.id} lived {ended - bound:.0f} s too long")
            if ended > (idle := max(self._idle_bound(machine), back_at or 0)) + SLACK_SECONDS:
                detail = f"{machine.pod.id} lived {ended - idle:.0f} s past its idle time"
                self._over(self._excuse(machine, ended, idle), "idle pods end", detail)
        bill = sum(bills[pod_id] for pod_id in excuses)
        if params.budget is not None and bill > params.budget:
            # The pods that have no excuse must keep to the budget all the same.
            within = sum(bills[pod_id] for pod_id in excuses if not excuses[pod_id]) <= params.budget
            excuse = excuses[max(filter(excuses.get, excuses), key=bills.get)] if within else None
            self._over(excuse, "within budget", f"${bill:.4f} of ${params.budget:.4f}")
        if sum(machine.ordered for machine in machines) > params.watchdogs.swaps + 1 + 2 * params.spot:
            self.broken("bounded swaps", "too many pods were given work")
        if any(pod.deleted_at is not None for pod in self.foreign):
            self.broken("others' pods are untouched", "one was deleted")
        for machine in machines:
            sent = repr((machine.pod.request, machine.disk and machine.disk.order))
            if any(key in sent for key in rig.emulator.api_keys):
                self.broken("the account's key stays at home", f"{machine.pod.id} was sent it")

    def _over(self, excuse, invariant, detail):
        if excuse is None:
            self.broken(invariant, detail)
        else:
            self.exceptions.add(excuse)
            self.note(f"excepted ({excuse}): {detail}")

    def _idle_bound(self, machine):
        """By then a pod that waits for a person must be gone, or have ended its work."""
        return self._overstayed.get(machine) or (machine.idle_at or NEVER) + IDLE_GRACE_SECONDS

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
        return min(idle, self._idle_bound(machine), max(float(pod.env["PODLEASE_DEADLINE"]), pod.created_at))

    def _excuse(self, machine, ended, bound):
        pod = machine.pod
        since = max(pod.created_at, ended - RECOVERY_SECONDS)
        refusals = [each for each in self._refusals[pod.id] if each[0] < ended - 1]
        if refusals and refusals[0][0] <= bound + SLACK_SECONDS and refusals[-1][1] >= since:
            return refusals[-1][2]
        if pod.visible_at <= since and not self._unattended(machine.job_id, since, ended):
            return None
        if machine.wanted_at is None or pod.host.boot_delay + pod.host.pull_seconds > 5:
            return NO_BOOT
        if not pod.host.reaches_api:
            return NO_API
        if machine.disks > 1 and not machine.has_terms:
            return NO_DISK
        if not machine.has_terms and (machine.quirks.skew < 0 or pod.host.cost_factor > 1):
            return NO_TERMS
        return None

    def _stopped(self, machine):
        """A stopped pod on Vast can't delete itself, so a controller that is there must do that soon."""
        pod, vast = machine.pod, self._rig.emulator.of.get("vast")
        # No controller can know of it before a list shows it.
        stopped_at = max(pod.billed[-1][1] or NEVER, pod.visible_at)
        gone_at = pod.deleted_at or self._rig.now()
        if vast is None or pod not in vast.history or gone_at <= stopped_at + 2 * RECOVERY_SECONDS:
            return None
        if not self._unattended(machine.job_id, stopped_at, gone_at):
            self.broken("stopped pods are destroyed", f"{pod.id} was left for {gone_at - stopped_at:.0f} s")
        return STOPPED

    def _unknown_price(self, machine):
        leases = self._rig.db.leases.named([machine.lease_id])
        unanswered = bool(leases) and leases[0].unclear_at is not None
        # Vast's answer names no price, so the first list is the earliest that can.
        pod, vast = machine.pod, self._rig.emulator.of.get("vast")
        is_brief = (pod.deleted_at or NEVER) < pod.visible_at + _LISTING_SECONDS
        unpriced = vast is not None and pod in vast.history and is_brief
        return UNKNOWN_PRICE if (unanswered or unpriced) and pod.host.cost_factor > 1 else None

    def _stray(self, machine):
        pod, leases = machine.pod, self._rig.db.leases.of_job(machine.job_id)
        unanswered = any(each.id == machine.lease_id and each.end_reason == "unanswered" for each in leases)
        ended = pod.billed[-1][1] or NEVER
        alone = self._unattended(machine.job_id, pod.created_at, ended)
        gone_unseen = pod.deleted_by == "pod" and ended < pod.visible_at + _LISTING_SECONDS
        is_late = pod.visible_at - pod.created_at >= LATE_POD_SECONDS
        return STRAY if (unanswered and (alone or gone_unseen)) or is_late else None

    async def check_ending(self, job):
        """For when every fault is over, and a last sweep has run."""
        rig, job_id = self._rig, job.id
        record = rig.db.jobs.get(job_id)
        if any(rig.backend.machine(pod).job_id == job_id for pod in rig.emulator.pods):
            self.broken("no leak", "a pod is left after the last sweep")
        if any(lease.state != "closed" for lease in rig.db.leases.of_job(job_id)):
            self.broken("no leak", "a lease is left open after the last sweep")
        states = [event.data["status"] for event in rig.db.events.of_kinds(job_id, ["status"])]
        if [state for state in states if state in ENDED] != [job.status] or states[-1] != job.status:
            self.broken("one end state", " > ".join(states))
            return
        if job.reason == "internal_error":
            self.broken("no crash", "the job ended as `internal_error`")
        if job.engine == "endpoint":  # It has no files, and needs no manifest.
            if job.status == "completed" and not any(each.has_served for each in rig.machines):
                self.broken("one end state", "the endpoint completed without having served")
            return
        at, reason = self._finished.get(record.key, (NEVER, None))
        if at < job.ended_at.timestamp() - 1 and job.reason not in (reason, reason or "results_incomplete"):
            self.broken("the manifest decides", f"it says {reason}, and the job {job.reason}")
        found = {}
        for artifact in job.artifacts:
            try:
                pieces = [
                    piece
                    async for piece in rig.files.stream(blob_key(record.snapshot_prefix, artifact.sha256))
                ]
                found[artifact.path] = b"".join(pieces)
            except NotFoundError:
                self.broken("all artifacts", f"the job lists {artifact.path}, which is not stored")
        for problem in self.deliveries.problems(job, found):
            self.broken("paid work comes home", problem)
        posts = found.get("posts.jsonl", b"")
        if job.status == "completed" and posts != files_after(rig.engine.rounds)["output/posts.jsonl"]:
            self.broken("all artifacts", f"the job completed with {posts!r}")
        if at == NEVER and job.status == "completed":
            self.broken("the manifest decides", "the job completed without one")
        # A pod that could not be deleted may have gone on uploading.
        outlived = any(
            (pod.billed[-1][1] or NEVER) > job.ended_at.timestamp() for pod in rig.emulator.history
        )
        if posts.count(b"\n") < self._safe_round[record.key] and not outlived:
            self.broken("the last snapshot is kept", f"{posts!r}, with {self._safe_round[record.key]} stored")
