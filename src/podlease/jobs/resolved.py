"""A job with everything filled in: what its tier supplies, and the defaults. Times are in seconds."""

from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, WithJsonSchema

from podlease.engines.registry import ENGINES
from podlease.jobs import tiers
from podlease.jobs.spec import GpuSpec, JobSpec
from podlease.jobs.tiers import ModelRouting
from podlease.jobs.vllm_args import split_vllm_args, with_tensor_parallel_size
from podlease.parsing.locations import is_model_folder

T = TypeVar("T")


def _known_engine(name: str) -> str:
    if name not in ENGINES:
        raise ValueError(f"there is no engine called {name!r}")
    return name


_EngineName = Annotated[
    str, AfterValidator(_known_engine), WithJsonSchema({"enum": list(ENGINES), "type": "string"})
]


class WatchdogLimits(BaseModel):
    """What the watchdogs allow."""

    model_config = ConfigDict(frozen=True)

    lease: float = tiers.LEASE_S
    stuck: float = tiers.TIER_STUCK_THRESHOLD_S[tiers.DEFAULT_TIER]
    unreachable: float = tiers.UNREACHABLE_S
    boot: float = tiers.BOOT_S
    swaps: int = tiers.MAX_SWAPS
    llm_window: float = tiers.LLM_WINDOW_S
    llm_min_calls: int = tiers.LLM_MIN_CALLS
    llm_error_rate: float = tiers.LLM_ERROR_RATE
    slow_window: float = tiers.SLOW_WINDOW_S
    slow_min_rounds: int = tiers.SLOW_MIN_ROUNDS
    rounds_per_minute: float | None = None


class SimParams(BaseModel):
    """All that running a job takes. It is stored and sent about, so it holds no secret and no document."""

    model_config = ConfigDict(frozen=True)

    name: str
    tier: str
    model: str | None
    revision: str | None
    vllm_args: list[str]
    image: str
    registry: str | None
    disk_bytes: int | None
    gpu: GpuSpec
    tier_gpu_type: str
    cloud: str
    cloud_binding: bool
    countries: list[str]
    max_price: float
    budget: float | None
    timeout: float
    wait_for_stock: float
    hold: float
    hold_set: bool
    watchdogs: WatchdogLimits
    env: dict[str, str]
    secrets: list[str]
    setup: str | None
    engine: _EngineName
    command: str | list[str] | None
    engine_config: dict[str, Any]
    # The least download speed of a host, in megabits a second.
    network_mbps: float | None = None
    # Whether it accepts pods that can be taken away, and hosts that their marketplace has not tested.
    spot: bool = False
    unverified_hosts: bool = False
    # After a failed `setup` or `run`, the pod waits for its user until it has been idle this long.
    debug: float | None = None
    # The most that the job's plan said it could cost, in USD. The plan sets it.
    worst_case_usd: float | None = None

    @property
    def is_endpoint(self) -> bool:
        return self.engine == "endpoint"

    @property
    def spending_limit(self) -> float | None:
        """The USD that all of the job's pods are held to, whatever their hosts turn out to bill."""
        return min((usd for usd in (self.budget, self.worst_case_usd) if usd is not None), default=None)


def tier_of(spec: JobSpec) -> str:
    """The tier whose routing row `resolve` needs."""
    return spec.tier or tiers.DEFAULT_TIER


def resolve(spec: JobSpec, routing: ModelRouting, *, cap_timeout: bool = False) -> SimParams:
    """Fills in all that a job leaves out. With `cap_timeout`, it may run no longer than its tier allows."""
    tier = routing.tier
    model, revision, vllm_args = _model(spec, routing)
    timeout = _given(spec.timeout, tiers.TIER_TIMEOUTS[tier])
    config = spec.engine_kind.config(spec.engine_section, routing.model_dump())
    return SimParams(
        name=spec.name or spec.engine,
        tier=tier,
        model=model,
        revision=revision,
        vllm_args=vllm_args,
        image=spec.image or tiers.DEFAULT_IMAGE,
        registry=spec.registry,
        disk_bytes=None if spec.disk is None else round(spec.disk * 10**9),
        gpu=spec.gpu,
        tier_gpu_type=routing.gpu_type,
        # A community host's owner can read a pod's memory, so secrets go there only if the job says so.
        cloud=spec.cloud or ("SECURE" if spec.secrets else tiers.TIER_CLOUD_TYPE[tier]),
        cloud_binding=bool(spec.cloud or spec.secrets),
        countries=list(dict.fromkeys(spec.countries)),
        max_price=_given(spec.max_price, tiers.TIER_MAX_PRICE_USD[tier] * spec.gpu.count),
        budget=spec.budget,
        network_mbps=spec.network,
        spot=spec.spot,
        unverified_hosts=spec.unverified_hosts,
        timeout=min(timeout, tiers.TIER_TIMEOUTS[tier]) if cap_timeout else timeout,
        wait_for_stock=_given(spec.wait_for_stock, tiers.WAIT_FOR_STOCK_S),
        hold=_given(spec.hold, spec.engine_kind.hold_seconds or tiers.HOLD_S),
        hold_set=spec.hold is not None,
        debug=spec.debug,
        watchdogs=_watchdog_limits(spec, tier, config),
        env=spec.env,
        secrets=list(dict.fromkeys(spec.secrets)),
        setup=spec.setup,
        engine=spec.engine,
        command=spec.run,
        engine_config=config,
    )


def _given(value: T | None, default: T) -> T:
    return default if value is None else value


def _model(spec: JobSpec, routing: ModelRouting) -> tuple[str | None, str | None, list[str]]:
    if not spec.has_model:
        return None, None, []
    written = spec.model or routing.model_id
    model, _, revision = (written, "", "") if is_model_folder(written) else written.partition("@")
    is_tier_model = model.lower() == routing.model_id.partition("@")[0].lower()
    words = _given(spec.vllm_args, split_vllm_args(routing.vllm_args or "") if is_tier_model else [])
    words = [*words, *spec.engine_kind.model_args(model, words)]
    return model, revision or None, with_tensor_parallel_size(words, spec.gpu.count)


def _watchdog_limits(spec: JobSpec, tier: str, config: dict[str, Any]) -> WatchdogLimits:
    stuck = _given(spec.watchdogs.stuck, tiers.TIER_STUCK_THRESHOLD_S[tier])
    defaults = {
        "stuck": stuck,
        # A pod must not end itself during a silence that the stuck watchdog would still allow.
        "lease": max(tiers.LEASE_S, stuck),
        **spec.engine_kind.watchdog_defaults(tier, config),
    }
    return WatchdogLimits.model_validate(defaults | spec.watchdogs.model_dump(exclude_none=True))
