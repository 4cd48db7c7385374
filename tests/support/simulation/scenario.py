"""One simulated job: what a seed makes go wrong, and playing that to the end."""

import asyncio
import contextvars
import random
import traceback
from dataclasses import dataclass, field, replace

from support.simulation.pods import Engine, Quirks
from support.simulation.rig import Rig

from podlease.errors import SupersededError
from podlease.shared.messages import Result
from podlease.testing.machines.faults import Host
from podlease.testing.vast import Traps
from podlease.testing.virtual_time import DeadlockError, TimeLimitError, run_virtual

# Short, so that a seed is cheap. The defaults have tests of their own.
WINDOWS = {"lease": 60, "stuck": 30, "unreachable": 15, "boot": 12}
JOB = {"timeout": 120, "hold": 90, "watchdogs": WINDOWS}
# Past every deadline of such a job.
HORIZON_SECONDS = 3000

# Each moment, and how many of them a job without faults has.
MOMENTS = {
    "catalog": 2,
    "create": 1,
    "health": 8,
    "agent": 1,
    "terms": 2,
    "host": 1,
    "order": 1,
    "uploads": 2,
    "events": 7,
    "snapshot": 4,
    "blobs": 3,
    "store": 4,
    "delete": 1,
    "pods": 2,
    "write": 28,
}
# Turns of the event loop that the controller of such a job gets, or a few more.
STEPS = 300
MISHAPS = [
    ("kill", (None,)),
    ("kill", (2,)),
    ("suspend", (2.5, 0.1, False)),  # it wakes while its successor works
    ("suspend", (25, 0.1, False)),  # and after that has finished
    ("suspend", (200, 0.1, False)),  # and after a search for its pod has been given up
    ("interrupt", (None,)),
]


@dataclass
class Incident:
    """`what` names a method of `Play`. It happens at a second, or at (moment, nth, steps later)."""

    when: float | tuple[str, int, int]
    what: str
    how: tuple = ()

    @property
    def holds_up_collecting_for(self):
        """For how many seconds this is a good reason for files not to come home. None if it is no reason."""
        match self.what, self.how:
            case ("bucket_out" | "bucket_hangs" | "sweep" | "sold_out", _):
                return None
            case (
                "kill" | "suspend" | "offline" | "database_out" | "disk_full",
                [int() | float() as span, *_],
            ):
                return span
            case ("partition", [_, span]):
                return span + 100  # A request that the proxy has swallowed takes that long to fail.
            case ("attach" | "write_fails" | "agent_crashes" | "pod" | "api_fails", _):
                return 0
        return float("inf")


@dataclass
class Scenario:
    job: dict = field(default_factory=dict)
    engine: Engine = field(default_factory=Engine)
    quirks: list[Quirks] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    bucket: bool = False
    sweeps: tuple[float, ...] = ()
    seed: int = 0
    providers: str = "runpod"
    speed: int | None = None  # of the link, in bytes a second

    @property
    def is_mild(self):
        """Whether the job must get to its engine's own end: nothing here lasts as long as a window."""
        seconds = 0
        for incident in self.incidents:
            match incident.what, incident.how:
                case ("attach" | "sweep" | "write_fails", _):
                    pass
                case ("pod" | "agent_crashes", _):
                    seconds += 15
                case ("kill" | "offline" | "database_out" | "bucket_out", [int() | float() as span]):
                    seconds += span
                case ("bucket_hangs" | "disk_full", [span]):
                    seconds += span
                case ("suspend", [span, _, False]) | ("partition", ["down", span]):
                    seconds += span
                case ("api_fails", ["create", _, {"takes_effect": True, "times": 1}]):
                    seconds += 15
                case ("api_fails", ["list" | "delete", int() | "drop" | "unreachable", {"seconds": span}]):
                    seconds += span
                case _:
                    return False
        harmless = all(each.are_harmless for each in self.quirks)
        return seconds <= 30 and harmless and not {"budget", "timeout"} & self.job.keys()


@dataclass
class Outcome:
    job: object
    violations: list[tuple[str, str]]
    exceptions: set[str]
    trace: list[tuple[float, str]]
    machines: list
    bill: float = 0.0
    steps: int = 0

    @property
    def broken(self):
        return {invariant for invariant, _ in self.violations}


class Play:
    def __init__(self, rig):
        self.rig, self.witness, self.faults = rig, rig.witness, rig.faults
        self._due = 0.0
        self._timers = []
        self.over = False

    def later(self, seconds, action, *args):
        loop = asyncio.get_running_loop()
        self._due = max(self._due, self.rig.clock + seconds)
        self._timers.append(loop.call_later(seconds, action, *args, context=contextvars.Context()))

    def happen(self, incident, process=None):
        if not self.over:
            self.witness.note(f"* {incident.what} {incident.how}")
            drivers = [each for each in self.rig.processes if each.name.startswith("driver")]
            # In a context of no process, so that what it sets off does not stop with one.
            action = getattr(self, incident.what)
            if (seconds := incident.holds_up_collecting_for) is not None:
                self.witness.deliveries.disturbed(seconds)
            contextvars.Context().run(action, process or drivers[-1], *incident.how)

    def watched(self, process):
        process.task.add_done_callback(
            lambda _: process.dead or self.witness.driver_left(process), context=contextvars.Context()
        )

    def attach(self, _=None):
        if not self.rig.db.jobs.get(1).ended:
            self.watched(self.rig.drive())

    def sweep(self, _=None):
        self.watched(self.rig.sweep())

    def kill(self, process, back_after=None):
        process.kill()
        if back_after is not None:
            self.later(back_after, self.attach)

    def suspend(self, process, seconds, attach_after=None, interrupted=False):
        if process.running:
            self.witness.hindered(until=self.rig.now() + seconds)
        process.suspend(seconds)
        if attach_after is not None:
            self.later(attach_after, self.attach)
        self.later(seconds, process.interrupt if interrupted else int)

    def interrupt(self, process, again_after=None):
        self.later(0, process.interrupt)
        if again_after is not None:
            self.later(again_after, process.interrupt)

    def cancel(self, _):
        """`podlease cancel`, from another terminal."""
        self.later(0, lambda: self.rig.db.jobs.ask_cancel(1))

    def offline(self, _, seconds):
        self.rig.offline_until = self.rig.now() + seconds

    def database_out(self, _, seconds):
        self.rig.database_out_until = self.rig.now() + seconds

    def write_fails(self, _, fault):
        self.rig.failing_writes.append(fault)

    def bucket_out(self, _, seconds):
        if self.rig.bucket is not None:
            self.rig.bucket.out_until = self.rig.now() + seconds

    def bucket_hangs(self, _, seconds):
        if self.rig.bucket is not None:
            self.rig.bucket.hung_until = self.rig.now() + seconds

    def disk_full(self, _, seconds):
        self.rig.disk_full_until = self.rig.now() + seconds

    def api_fails(self, _, call, answer, options):
        self.faults.fail(call, answer, **options)

    def sold_out(self, _, what, seconds):
        self.faults.no_stock.add(what)
        self.faults.catalog_claims_stock = True
        self.later(seconds, self.faults.no_stock.discard, what)

    def no_balance(self, _):
        self.faults.no_balance = True
        self.pod(None, "stop")

    def pod(self, _, action, options=None):
        for pod in self.rig.emulator.pods[-1:]:
            getattr(self.rig.emulator, action)(pod.id, **options or {})

    def outbid(self, _, seconds):
        vast = self.rig.emulator.of["vast"]
        for pod in vast.pods[-1:]:
            if vast.contract(pod).is_bid and pod.billing:
                vast.outbid(pod.id, seconds)

    def vast_trap(self, _, name, value, seconds=None):
        traps = self.rig.emulator.of["vast"].traps
        if seconds is not None:
            self.later(seconds, setattr, traps, name, getattr(Traps(), name))
        setattr(traps, name, value)

    def agent_crashes(self, _):
        for pod in self.rig.emulator.pods[-1:]:
            self.rig.backend.machine(pod).crash_agent()

    def partition(self, _, kind, seconds):
        for pod in self.rig.emulator.pods[-1:]:
            pod.host.proxy = kind
            self.later(seconds, setattr, pod.host, "proxy", "up")

    def schedule(self, incident):
        if isinstance(incident.when, tuple):
            moment, nth, steps = incident.when
            self.rig.at(moment, lambda who: self.happen(incident, who), nth=nth, steps=steps)
        else:
            self.later(incident.when, self.happen, incident)

    async def finish(self):
        """Play to the end. A controller that never gets there breaks an invariant."""
        try:
            async with asyncio.timeout(4 * HORIZON_SECONDS):
                await self.to_the_end()
        except TimeoutError:
            self.witness.broken("one end state", "a controller never finished")

    async def to_the_end(self):
        while True:
            for process in self.rig.processes:
                await process.ended()
            if self.rig.clock > self._due:
                break
            await asyncio.sleep(self._due - self.rig.clock + 0.01)
        self.over = True
        await asyncio.sleep(HORIZON_SECONDS)

    def heal(self):
        self.faults.failures.clear()
        self.rig.failing_writes.clear()
        for pod in self.rig.emulator.pods:
            pod.host.proxy = "up"


async def _play(scenario):
    options = {"bucket": scenario.bucket, "seed": scenario.seed, "providers": scenario.providers}
    async with Rig(scenario.engine, scenario.quirks, speed=scenario.speed, **options) as rig:
        play, witness = Play(rig), rig.witness
        # Another installation's job 1, and a pod that podlease did not make.
        witness.foreign = [
            *rig.emulator.add_foreign_pods("fishcloud-sim-j1", {"PODLEASE_LEASE_ID": "0" * 32}),
            *rig.emulator.add_foreign_pods("notebook"),
        ]
        await rig.submit(**{**JOB, **scenario.job})
        play.attach()
        for incident in scenario.incidents:
            if incident.when == 0:
                play.happen(incident)
            else:
                play.schedule(incident)
        for second in scenario.sweeps:
            play.later(second, play.sweep)
        await play.finish()
        ended_unswept = rig.db.jobs.get(1).ended
        witness.check_records()
        witness.check_bounds()
        play.heal()
        if rig.emulator.pods or rig.db.leases.unclosed() or not ended_unswept:
            await (sweep := rig.sweep()).ended()
            if sweep.error is not None and not isinstance(sweep.error, SupersededError):
                witness.broken("no crash", f"the last sweep raised {sweep.error!r}")
        await witness.check_ending(job := rig.job())
        if scenario.is_mild and not (ended_unswept and job.exit_code == scenario.engine.exit_code):
            witness.broken("mild faults are survived", f"the job is {job.status}: {job.reason}")
        for event in rig.db.events.of_kinds(1, ["status", "pod", "notice", "reaped"]):
            witness.trace.append((event.at - rig.now() + rig.clock, f"job: {event.kind} {event.data}"))
        for pod in rig.emulator.history:
            life = f"{pod.id} (${pod.cost}/h) is made, and bills {pod.billed_seconds(rig.now()):.1f} s"
            witness.trace.append((pod.created_at - rig.now() + rig.clock, f"{life} ({pod.deleted_by})"))
        trace, bill = sorted(witness.trace, key=lambda line: line[0]), sum(rig.emulator.bill().values())
        found = (witness.violations, witness.exceptions, trace, rig.machines)
        return Outcome(job, *found, bill, rig.processes[0].steps)


def play(scenario):
    try:
        return run_virtual(lambda: _play(scenario))
    except (DeadlockError, TimeLimitError) as error:
        return Outcome(None, [("one end state", str(error))], set(), [], [])
    except Exception:  # so that the seed is named, and the seeds after it still run
        return Outcome(None, [("no crash", traceback.format_exc())], set(), [], [])


def at_every_step(providers="runpod"):
    """What can happen to the controller of a job without other faults, at each of its steps in turn."""
    for bucket in (False, True):
        calm = Scenario(engine=Engine(2, 1.5), bucket=bucket, providers=providers)
        for step in range(1, play(calm).steps + 1):
            for what, how in MISHAPS:
                yield replace(calm, incidents=[Incident(("write", 1, step), what, how)])


def from_seed(seed, providers="runpod"):
    """Every fifth is mild. By chance few would be, and only those show that a job gets anywhere."""
    rng = random.Random(seed)
    scenario = _scenario(rng, seed)
    while seed % 5 == 0 and not scenario.is_mild:
        scenario = _scenario(rng, seed)
    if "vast" in providers and seed % 5:
        _add_vasts_faults(random.Random(f"vast {seed}"), scenario)
    return replace(scenario, providers=providers)


def _add_vasts_faults(rng, scenario):
    """These have a generator of their own, so a seed draws the same faults for every provider beside them."""

    def when():
        return rng.choice([("events", rng.randint(1, 8), 0), round(rng.expovariate(1 / 15), 2) + 0.01])

    if rng.random() < 0.5:
        scenario.job["spot"] = True
        for _ in range(rng.randint(1, 4)):
            scenario.incidents.append(Incident(when(), "outbid", (rng.choice([None, 3, 40, 400]),)))
    if rng.random() < 0.5:
        faults = [
            (when(), "pod", ("stop",)),
            (0, "vast_trap", ("stopped_creates", rng.randint(1, 2))),
            (0, "vast_trap", ("false_failures", rng.randint(1, 2))),
            (when(), "vast_trap", ("two_factor", True, rng.choice([10, 200]))),
            (when(), "vast_trap", ("daily_rows", 0, 200)),
        ]
        scenario.incidents.append(Incident(*rng.choice(faults)))


def endpoint_from_seed(seed, providers="runpod"):
    """The faults of a seed, met by a pod that waits for calls until it is idle."""
    rng, scenario = random.Random(f"endpoint {seed}"), from_seed(seed, providers)
    idle, uses = rng.choice([5, 40, 80]), tuple(rng.choices([1, 4, 30], k=rng.randint(0, 3)))
    job = {"timeout": 400, **scenario.job, "hold": None, "endpoint": {"idle": idle}}
    if rng.random() < 0.15:
        scenario.quirks.insert(0, Quirks(stalls="waiting"))
    return replace(scenario, job=job, engine=Engine(start_up=scenario.engine.start_up, uses=uses), speed=None)


def _scenario(rng, seed):
    job = {}
    if rng.random() < 0.35:
        job["budget"] = round(0.8 / 3600 * rng.choice([15, 40, 80, 200, 400]), 4)
    if rng.random() < 0.1:
        job["timeout"] = rng.choice([5, 20])
    if rng.random() < 0.15:
        job["wait_for_stock"] = 70
    engine = Engine(
        rounds=rng.choice([1, 2, 2, 3]),
        round_seconds=rng.choice([0.5, 1.5, 1.5, 8]),
        exit_code=int(rng.random() < 0.1),
        start_up={"weights": 1} if rng.random() < 0.2 else {},
    )
    quirks = [_quirks(rng) for _ in range(rng.choice([0, 0, 1, 1, 2, 3]))]
    incidents = [_incident(rng) for _ in range(rng.choice([1, 1, 2, 2, 3, 4]))]
    sweeps = sorted(round(rng.expovariate(1 / 80), 2) for _ in range(rng.choice([0, 0, 1, 3])))
    scenario = Scenario(job, engine, quirks, incidents, rng.random() < 0.4, tuple(sweeps), seed)
    return _on_a_slow_link(rng, scenario) if rng.random() < 0.3 else scenario


def _on_a_slow_link(rng, scenario):
    """Links and files are both small, so that a file takes as long as a large one does, and costs little."""
    speed, engine = rng.choice([12_000, 12_000, 80_000]), scenario.engine
    paths = rng.sample(["output/a", "output/b/c", "output/d", "checkpoint/weights"], rng.randint(1, 3))
    engine.sizes = {path: rng.choice([0, 3000, 60_000, 200_000, 600_000]) for path in paths}
    engine.log_events = rng.choice([0, 0, 3, 150])
    engine.hash_seconds = rng.choice([0.2, 0.2, 0.2, 6])
    # Short budgets are the ones that cut collecting short, and other faults would hide that.
    if rng.random() < 0.4:
        scenario.job["budget"] = round(0.8 / 3600 * rng.choice([45, 60, 80]), 4)
        scenario.incidents = scenario.incidents[: rng.randint(0, 1)]
    return replace(scenario, speed=speed)


def _quirks(rng):
    host = Host(boot_delay=rng.choice([0, 0, 0.3, 1]), proxy_lag=0, keeps_disk=rng.random() < 0.5)
    quirks = Quirks(host, skew=rng.choice([0, 0, 0, 3, -3, 400, -400, -7200]))
    host.cost_factor = rng.choice([1, 1, 1, 1, 1.5, 0.8])
    host.unseen_for = rng.choice([0, 0, 0, 3, 20])
    owner, name, value = rng.choice(
        [
            *[(host, "keeps_disk", host.keeps_disk)] * 4,
            (host, "never_starts", "no space left on device"),
            (host, "boot_delay", rng.choice([8, 30])),
            (host, "reaches_api", False),
            (host, "proxy", rng.choice(["down", "silent"])),
            (host, "cost_factor", 9),
            (quirks, "free_disk", 10),
            (quirks, "fills_disk", True),
            (quirks, "stalls", rng.choice(["weights", 1, 2])),
            (quirks, "spins", 2),
            (quirks, "calls", (12, 12)),
            (quirks, "ends_with", (rng.choice([1, 2]), Result("llm_errors", "vLLM died.", owner="host"))),
            (quirks, "crashes_after", rng.choice([2, 5, 20])),
        ]
    )
    setattr(owner, name, value)
    return quirks


def _incident(rng):
    def span():
        return rng.choice([0.3, 2, 10, 25, 50, 100, 200, 400])

    def perhaps(value):
        return value if rng.random() < 0.6 else None

    moment = rng.choice([*MOMENTS, "create", "create", "delete", "write", "write", "write"])
    when = (
        moment,
        rng.randint(1, MOMENTS[moment] + rng.choice([0, 0, 1])),
        rng.choice([0, rng.randint(1, 12)]),
    )
    any_step, any_second = ("write", 1, rng.randint(1, STEPS)), round(rng.expovariate(1 / 15), 2)
    when = rng.choice([when, when, any_step, any_second])
    early = rng.choice([0, 0, when])
    lost = {"times": rng.choice([1, 1, 2]), "takes_effect": True, "late": rng.choice([0, 5, 40, 100, 200])}
    failing = {"seconds": span(), "caller": rng.choice([None, "account"])}
    answer = rng.choice([500, 503, 429, "hang", "drop", "unreachable"])
    return Incident(
        *rng.choice(
            [
                *[(when, "kill", (perhaps(span()),))] * 5,
                *[(when, "suspend", (span(), perhaps(span() / 2), rng.random() < 0.3))] * 3,
                *[(when, "interrupt", (perhaps(rng.choice([0.01, 0.3, 3])),))] * 2,
                (when, "cancel"),
                (when, "attach"),
                (when, "sweep"),
                (when, "offline", (span(),)),
                (when, "database_out", (span(),)),
                *[(when, "write_fails", (rng.choice(["refused", "unconfirmed"]),))] * 2,
                (when, "bucket_out", (span(),)),
                (when, "bucket_hangs", (span(),)),
                (when, "disk_full", (span(),)),
                *[(early, "api_fails", ("create", rng.choice([500, "hang", "drop"]), lost))] * 3,
                (early, "api_fails", ("create", rng.choice([answer, 400, 402, 403, 422]), {"times": 2})),
                *[(early, "api_fails", (rng.choice(["delete", "delete", "list", "any"]), answer, failing))]
                * 3,
                (early, "api_fails", ("delete", 500, {"times": 1, "takes_effect": True})),
                (when, "api_fails", ("any", 401, {**failing, "caller": "account"})),
                (early, "sold_out", (rng.choice(["NVIDIA L40S", "SECURE", "COMMUNITY"]), span())),
                (when, "no_balance"),
                (when, "agent_crashes"),
                (when, "pod", ("delete",)),
                *[(when, "pod", ("restart", {"keep_disk": rng.random() < 0.5}))] * 2,
                *[(when, "partition", (rng.choice(["down", "silent"]), span()))] * 2,
            ]
        )
    )
