"""The invariant that paid work comes home: which outputs a job is owed, and whether it got them."""

from support.simulation.pods import sha256

from podlease.shared.messages import VERDICT

# A controller gets this long to be back at work after a fault, and this long to begin collecting.
RECOVERY_SECONDS = 35
START_SECONDS = 9
# It may waste this share of the link's time, on round trips and on the piece that a deadline cuts off.
WASTE = 0.2


class Deliveries:
    def __init__(self, rig):
        self._rig = rig
        self._disturbances, self.stored = [], set()

    def disturbed(self, seconds):
        self._disturbances.append((self._rig.now(), self._rig.now() + seconds + RECOVERY_SECONDS))

    def problems(self, job, found):
        """What is wrong with a job that has ended. `found` has the content of each artifact."""
        engine = self._rig.engine
        outputs = {
            path.removeprefix("output/"): content
            for path, content in engine.files_after(engine.rounds).items()
            if path.startswith("output/")
        }
        lacking = {path for path, content in outputs.items() if found.get(path) != content}
        for machine in self._rig.machines:
            ending = machine.disk and machine.disk.ending
            if machine.job_id == job.id and ending and ending.exit_code is not None and machine.done_at:
                owed = {*self._carried_in_time(machine, outputs), *self._uploaded(machine, outputs, job)}
                for path in sorted(owed & lacking):
                    yield f"{path} is not delivered, though there was time for it"
        if job.status == "completed" and (lacking or job.missing):
            yield f"the job completed without {sorted(lacking)}"
        unnamed = lacking - {each.path for each in job.missing}
        if job.reason == "results_incomplete" and job.missing and unnamed:
            yield f"`missing` does not name {sorted(unnamed)}"

    def _carried_in_time(self, machine, outputs):
        """The outputs that fit, from the smallest, into the first undisturbed time after the pod was done."""
        start = machine.done_at
        for since, until in sorted(self._disturbances):
            if since <= start < until:
                start = until
        if machine.answered_at < start or machine.quirks.crashes_after:
            return
        deadline = machine.disk.standing.deadline - machine.quirks.skew
        end = min([deadline, *(since for since, _ in self._disturbances if since > start)])
        seconds = end - start - START_SECONDS
        link, sizes = self._rig.link, [len(content) for content in outputs.values()]
        for path, content in outputs.items():
            # Files of one size may come in any order.
            carried = sum(size for size in sizes if size <= len(content))
            if seconds > (carried / link.speed / (1 - WASTE) if link else 0):
                yield path

    def _uploaded(self, machine, outputs, job):
        """The outputs that the pod had put in the bucket, with its verdict, by the time it was deleted."""
        grant, gone_at = machine.disk.order.bucket, machine.pod.billed[-1][1]
        if grant is None or gone_at is None or gone_at > job.ended_at.timestamp():
            return
        for path, content in outputs.items():
            if {grant.prefix + VERDICT, f"{grant.prefix}blobs/{sha256(content)}"} <= self.stored:
                yield path
