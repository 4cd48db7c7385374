"""A job as its author wrote it: the job file's content, and the body of `POST /api/jobs`.

Validation never touches the disk. What is left out stays None here; `resolved.resolve` fills it in.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, ConfigDict, Field

from podlease.engines.batch.spec import BatchSpec
from podlease.engines.endpoint.spec import EndpointSpec
from podlease.engines.kind import EngineKind
from podlease.engines.registry import ENGINES
from podlease.engines.run.spec import Command
from podlease.engines.simulate.spec import SimulateSpec
from podlease.jobs import env_names
from podlease.jobs.gpu_shorthand import gpu_block
from podlease.jobs.sweep import Pods, SweepValues
from podlease.jobs.tiers import DEFAULT_TIER
from podlease.jobs.vllm_args import gpus_used, split_vllm_args
from podlease.parsing import fields, units
from podlease.parsing.countries import country_code
from podlease.parsing.fields import Read, bounded
from podlease.parsing.section import Conflicts, Section, one_of
from podlease.parsing.units import quoted
from podlease.parsing.yaml_reader import Keys

LEAST_BUDGET_USD = 0.0001
MOST_BUDGET_USD = 100_000


def _gpu_name(value: object) -> str:
    name = fields.line(value)
    return name.lower() if name.lower() in ("none", "cheapest", "auto") else name


class GpuSpec(Section):
    """The GPUs that a job asks for. Memory, CUDA, capability and bandwidth are minimums, for each GPU."""

    prose_keys = ("constraints",)
    key_synonyms: ClassVar[Mapping[str, str]] = {"vram": "memory"}

    type: Annotated[
        list[Annotated[str, BeforeValidator(_gpu_name)]],
        fields.list_of("Names in order of preference, `auto`, `cheapest`, or `none`", split=","),
    ] = Field(default=[])
    count: Annotated[int, bounded(units.whole, 1, 64)] = 1
    memory_gb: Annotated[float, bounded(units.memory_gb, 0.1, 2048, "GB", "48GB")] | None = Field(
        None, alias="memory"
    )
    cuda: fields.Version | None = None
    compute_capability: fields.Version | None = None
    bandwidth_gb_s: Annotated[float, bounded(units.gb_a_second, 1, 100_000, "GB/s", "800GB/s")] | None = (
        Field(None, alias="bandwidth")
    )
    constraints: fields.Text | None = None
    fallback: fields.Flag = True

    @property
    def types(self) -> list[str]:
        """The types that the job names, in order of preference."""
        return [] if self.cheapest or self.none else self.type

    @property
    def cheapest(self) -> bool:
        """Whether the job takes any type, by the hour's price or, with `auto`, by the whole job's."""
        return "cheapest" in self.type or self.auto

    @property
    def auto(self) -> bool:
        return "auto" in self.type

    @property
    def none(self) -> bool:
        return "none" in self.type

    def _conflicts(self) -> Conflicts:
        if (self.cheapest or self.none) and len(self.type) > 1:
            yield ("type",), "`auto`, `cheapest` and `none` stand alone, not in a list of types"
        elif self.none:
            for key in self.model_dump(exclude_defaults=True, exclude={"type"}):
                yield (key,), "has no effect with `type: none`. Remove one of them"
        elif self.cheapest and not self.fallback:
            yield ("fallback",), f"has no effect with `type: {self.type[0]}`. Name the types, or remove it"


class WatchdogSpec(Section):
    """The watchdogs' windows, where they differ from the defaults."""

    lease: fields.Duration | None = None
    stuck: fields.Duration | None = None
    unreachable: fields.Duration | None = None
    boot: fields.Duration | None = None
    swaps: Annotated[int, bounded(units.whole, 0, 100)] | None = None
    llm_window: fields.Duration | None = None
    llm_min_calls: Annotated[int, bounded(units.whole, 1, 10**9)] | None = None
    llm_error_rate: Annotated[float, bounded(units.share, 0, 1)] | None = None
    slow_window: fields.Duration | None = None
    slow_min_rounds: fields.Rounds | None = None
    rounds_per_minute: Annotated[float, bounded(units.number, 0, 10**6)] | None = None


def _gpu(value: object) -> object:
    return value if isinstance(value, Mapping | GpuSpec) else gpu_block(value)


def _vllm_args(value: object) -> list[str]:
    if isinstance(value, Mapping):
        raise ValueError(
            "expected options as on a command line, such as --max-model-len 8192, found a mapping"
        )
    if isinstance(value, list | tuple):
        return split_vllm_args([fields.exact_text(item) for item in fields.items(value)])
    return split_vllm_args(fields.exact_text(value))


def _setup(value: object) -> object:
    if isinstance(value, list | tuple):
        raise ValueError("expected a shell line, found a list. Join the commands with &&")
    return value


def _env(value: object) -> object:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a mapping such as {{NAME: value}}, found {type(value).__name__.lower()}")
    return value


_Name = str | float | bool
_Variable = Annotated[str, BeforeValidator(env_names.variable_name)]


class JobSpec(Section):
    """A job. It has exactly one engine: `run`, `simulate`, `batch` or `endpoint`."""

    model_config = ConfigDict(json_schema_extra=one_of(*ENGINES))
    prose_keys = ("name", "setup")
    key_synonyms: ClassVar[Mapping[str, str]] = {
        "accelerators": "gpu",
        "cmd": "run",
        "command": "run",
        "commands": "run",
        "script": "run",
        "cloud_type": "cloud",
        "docker_image": "image",
        "env_vars": "env",
        "environment": "env",
        "gpu_type": "gpu",
        "max_cost_per_hour_usd": "max_price",
        "model_id": "model",
        "regions": "countries",
    }

    name: fields.Line | None = None
    tier: fields.Tier | None = None
    model: fields.Model | None = None
    vllm_args: Annotated[list[str], Read(_vllm_args, **fields.WORDS)] | None = None
    image: fields.Word | None = None
    registry: fields.Word | None = None
    disk: Annotated[float, bounded(units.disk_gb, 1, 100_000, "GB", "100GB")] | None = None
    gpu: Annotated[GpuSpec, BeforeValidator(_gpu, json_schema_input_type=GpuSpec | _Name | list[_Name])] = (
        GpuSpec()
    )
    cloud: fields.Cloud | None = None
    countries: Annotated[
        list[Annotated[str, BeforeValidator(country_code)]],
        fields.list_of("Two-letter ISO codes", split=r"[,;\s]"),
    ] = Field(default=[])
    network: Annotated[float, bounded(units.megabits_a_second, 1, 400_000, "Mbps", "500Mbps")] | None = None
    spot: fields.Flag = False
    unverified_hosts: fields.Flag = False
    max_price: Annotated[float, bounded(units.usd_an_hour, 0.0001, 1000, "USD an hour", "$2.50")] | None = (
        None
    )
    budget: Annotated[float, bounded(units.usd, LEAST_BUDGET_USD, MOST_BUDGET_USD, "USD", "$10")] | None = (
        None
    )
    timeout: fields.Duration | None = None
    pods: Pods | None = None
    sweep: SweepValues = Field(default={})
    wait_for_stock: fields.Wait | None = None
    hold: fields.Wait | None = None
    debug: fields.Duration | None = None
    watchdogs: WatchdogSpec = WatchdogSpec()
    env: Annotated[
        dict[_Variable, Annotated[str, BeforeValidator(fields.exact_text)]],
        Read(_env, type="object", additionalProperties={"type": fields.SCALAR}),
    ] = Field(default={})
    secrets: Annotated[list[_Variable], fields.list_of("Names of environment variables", split=r"[,\s]")] = (
        Field(default=[])
    )
    files: Annotated[list[fields.Line], fields.list_of("Paths, relative to the job file")] = Field(default=[])
    setup: Annotated[fields.Text, BeforeValidator(_setup)] | None = None
    # Each engine of the registry has a field of its name.
    run: Command | None = None
    simulate: SimulateSpec | None = None
    batch: BatchSpec | None = None
    endpoint: EndpointSpec | None = None

    @property
    def engine(self) -> str:
        """The name of the job's engine."""
        return next(engine for engine in ENGINES if getattr(self, engine) is not None)

    @property
    def engine_kind(self) -> EngineKind[Any]:
        return ENGINES[self.engine]

    @property
    def engine_section(self) -> Any:
        """What the job wrote under its engine's name."""
        return getattr(self, self.engine)

    @property
    def has_model(self) -> bool:
        if self.model is not None:
            return self.model != "none"
        return self.engine_kind.needs_model or self.tier is not None

    def _conflicts(self) -> Conflicts:
        engines = [engine for engine in ENGINES if getattr(self, engine) is not None]
        if not engines:
            *others, last = (kind.usage for kind in ENGINES.values())
            yield (), f"the job has no engine. Add {', '.join(others)} or {last}"
        elif len(engines) > 1:
            yield (engines[1],), f"a job has one engine, but this has `{'` and `'.join(engines)}`. Keep one"
        elif self.model == "none" and self.engine_kind.needs_model:
            yield ("model",), f"`{self.engine}` needs a model. Name one, or leave `model` out for the tier's"
        else:
            yield from self._model_conflicts()
        yield from self._waiting_conflicts()
        tier = self.tier or DEFAULT_TIER
        has_floor = any("rounds_per_minute" in ENGINES[name].watchdog_defaults(tier) for name in engines)
        if not has_floor and self.watchdogs.rounds_per_minute is None:
            for key in ("slow_window", "slow_min_rounds"):
                if getattr(self.watchdogs, key) is not None:
                    yield (
                        ("watchdogs", key),
                        "has no effect without `rounds_per_minute`. Add that, or remove it",
                    )
        for index, name in enumerate(self.secrets):
            if name in self.env:
                yield ("secrets", index), f"{quoted(name)} is under `env` too. Keep one"

    def _waiting_conflicts(self) -> Conflicts:
        if self.debug is not None and self.run is None and self.setup is None:
            yield ("debug",), "has no effect, since the job has neither `setup` nor `run`. Remove it"
        elif (
            self.debug is not None
            and self.batch is not None
            and self.pods not in (None, 1)
            and not self.sweep
        ):
            yield (
                ("debug",),
                "`rerun` mends one pod, so each of the other `pods` would fail and wait too. "
                "Try the job with `--set pods=1` first, or remove `debug`",
            )
        if self.endpoint is not None and self.pods not in (None, 1, "auto"):
            yield ("pods",), "an `endpoint` has one pod. Remove `pods`, or raise `gpu.count` for more GPUs"

    def _model_conflicts(self) -> Conflicts:
        if not self.has_model:
            idle: list[Keys] = [("vllm_args",)] if self.vllm_args else []
            idle += [
                ("watchdogs", key) for key, value in self.watchdogs if "llm" in key and value is not None
            ]
            for keys in idle:
                yield keys, "has no effect, since the job has no model. Name a `model`, or remove it"
            return
        used = gpus_used(self.vllm_args or [])
        if used > self.gpu.count:
            yield ("vllm_args",), f"these take {used} GPUs, but the job has {self.gpu.count}. Set `gpu.count`"
        for name in env_names.MODEL_VARIABLES:
            message = f"{name} is set by podlease, for the job's own model. Use another name"
            if name in self.env:
                yield ("env", name), message
            if name in self.secrets:
                yield ("secrets", self.secrets.index(name)), message
