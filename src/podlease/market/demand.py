"""What a job asks of a pod: its `gpu:` block, its model and its image, compiled to constraints."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ConfigDict

from podlease.errors import InputError
from podlease.market import properties as names
from podlease.market.constraints.syntax import (
    Comparison,
    ConstraintError,
    Filter,
    comparisons,
    conjuncts,
    parse,
)
from podlease.market.gpus.images import image_needs
from podlease.market.gpus.names import find_types, nearest_types
from podlease.market.gpus.table import GPU_TYPES
from podlease.market.offer import LABEL_TOLERANCE, Offer
from podlease.models.sizing.fit import LARGE_GPU_GIB, VLLM_CAPABILITY, ModelNeeds
from podlease.shared.messages import GPU_COUNT

if TYPE_CHECKING:
    from podlease.jobs.resolved import SimParams
    from podlease.jobs.spec import GpuSpec

_LABELS = sorted({4, 11, 40, 64, *(gpu.memory_gb for gpu in GPU_TYPES.values())})


class DemandError(InputError):
    """A demand that can't be made. `keys` lead to the field of the job file, such as ("gpu", "type")."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


class Requirement(BaseModel):
    """One constraint of a demand."""

    model_config = ConfigDict(frozen=True)

    constraint: str
    # This is the refusal in plain words, where podlease wrote the constraint. `{}` stands for the value offered.
    refusal: str | None = None
    # An offer that does not give the property passes, and its pod is checked.
    lenient: bool = False
    # The constraint is only a guess, so a type that the job names is rented all the same.
    unless_named: bool = False

    @cached_property
    def node(self) -> Filter:
        return parse(self.constraint)

    @cached_property
    def reads_driver(self) -> bool:
        return any(names.canonical(test.name) == names.CUDA_VERSION for test in comparisons(self.node))


class JobTime(BaseModel):
    """How long a job is expected to hold a pod of one GPU type, start-up included."""

    model_config = ConfigDict(frozen=True)

    gpu_type: str
    seconds: float
    in_time: bool  # This says whether it ends within its timeout.


class Demand(BaseModel):
    """What a job requires of a pod, and which offers it prefers."""

    model_config = ConfigDict(frozen=True)

    requirements: tuple[Requirement, ...] = ()
    count: int = 1
    max_price: float | None = None
    min_cuda: str | None = None  # This driver floor goes with a create.
    types: tuple[str, ...] = ()  # These are as typed, in order of preference. None means by price.
    types_from: Literal["job", "tier"] = "job"
    fallback: bool = True
    # This is set while the model's size is unknown, since a smaller card would then be a blind guess.
    keep_memory: bool = False
    cloud: str = "ALL"
    cloud_binding: bool = False
    job_times: tuple[JobTime, ...] = ()  # With `gpu: auto`, these and the prices order the offers.
    notes: tuple[str, ...] = ()  # `plan` shows these.
    # An offer whose download speed is known must have this much, in megabits a second.
    network_mbps: float | None = None
    spot: bool = False  # Pods that can be taken away are accepted.
    unverified_hosts: bool = False
    # A provider whose hosts are used as they are must know whether they need vLLM, and whether a card.
    serves_model: bool = False
    no_gpu: bool = False
    # A provider that bills disk and traffic prices its offers for these. The image is not in `download_gb`.
    disk_gb: int = 50
    download_gb: float = 0.0
    upload_gb: float = 0.0
    timeout: float = 0.0
    # How long the job is taken to hold a pod, which weighs an offer's traffic against its hourly price.
    expected_seconds: float = 1800.0
    # Where the user's own machines compete with rented pods, these are their providers, and what they must meet.
    own_providers: tuple[str, ...] = ()
    own_requirements: tuple[Requirement, ...] = ()

    def at(self, provider: str) -> "Demand":
        """The demand on one provider's offers. The tier's GPU, the image and the cloud are only for rented pods."""
        if provider not in self.own_providers:
            return self
        types = self.types if self.types_from == "job" else ()
        own = {"requirements": self.own_requirements, "types": types, "own_providers": ()}
        return self.model_copy(update={**own, "min_cuda": None, "cloud": "ALL"})

    def hourly_cost(self, offer: Offer) -> float:
        """The offer's price for an hour, with its traffic spread over the job's time."""
        return offer.price_per_hour + offer.traffic_usd * 3600 / self.expected_seconds

    @property
    def constraints(self) -> str:
        parts = [requirement.constraint for requirement in self.requirements]
        if len(parts) > 1:
            return f"(&{''.join(parts)})"
        return parts[0] if parts else "()"


def demand_for(params: "SimParams", needs: ModelNeeds | None, *, rented: bool) -> Demand:
    """A job's demand. `needs` is None where the job has no model, or the Hub could not be asked about it."""
    gpu = params.gpu
    if gpu.none:
        if rented:
            raise DemandError(
                "`gpu: none` runs only on the local provider, since every rented pod has a GPU. "
                "Use `gpu: cheapest`, or --provider local.",
                "gpu",
            )
        return Demand()
    asked = list(_minimums(gpu, rented=rented))
    written = _written(gpu.constraints)
    types = () if gpu.cheapest else tuple(gpu.types)
    if not rented:
        wanted = [_count(gpu.count)] if asked or types or gpu.cheapest or gpu.count > 1 else []
        return _demand([*wanted, *asked, *written], count=gpu.count, types=types, fallback=gpu.fallback)

    from_tier = not types and not gpu.cheapest
    image = image_needs(params.image)
    model = list(_model(needs, cuda=image.vendor != "AMD")) if params.model else []
    unsized = bool(params.model) and not (needs and needs.sized)
    notes = []
    if image.cuda is None and image.vendor != "AMD" and gpu.cuda is None:
        notes.append(
            f"The name of the image {params.image} does not say which CUDA it needs, so a host with any "
            "driver may be rented. Set `gpu.cuda` if it needs one."
        )
    if unsized and gpu.cheapest and gpu.memory_gb is None:
        notes.append("The model could not be sized, so the cheapest GPU may be too small. Set `gpu.memory`.")
    return _demand(
        [_count(gpu.count), *asked, *written, *model, *_image(params.image)],
        count=gpu.count,
        max_price=params.max_price,
        types=(params.tier_gpu_type,) if from_tier else types,
        types_from="tier" if from_tier else "job",
        fallback=gpu.fallback,
        keep_memory=unsized and gpu.memory_gb is None,
        cloud=params.cloud,
        cloud_binding=params.cloud_binding,
        notes=notes,
        network_mbps=params.network_mbps,
        spot=params.spot,
        unverified_hosts=params.unverified_hosts,
        timeout=params.timeout,
    )


def own_machine_requirements(params: "SimParams", needs: ModelNeeds | None) -> tuple[Requirement, ...]:
    """What a machine of the user's must have to take a rented pod's place: a GPU, and one that the model fits."""
    gpu = params.gpu
    # A probe gives the memory that a card really has, where a catalog gives its label.
    model = [
        each.model_copy(update={"constraint": each.constraint.replace(names.REAL_MEMORY, names.MEMORY)})
        for each in (_model(needs, cuda=True) if params.model else ())
    ]
    return (_count(gpu.count), *_minimums(gpu, rented=False), *_written(gpu.constraints), *model)


def bare_demand(
    gpu_type: str, *, max_price: float | None, cloud: str, image: str, count: int = 1, rented: bool
) -> Demand:
    """The demand of a provider that is used without a job.

    The type and the cloud fall back as a tier's do.
    """
    if not rented:
        return Demand(count=count)
    return _demand(
        [_count(count), *_image(image)],
        count=count,
        max_price=max_price,
        types=() if gpu_type.lower() == "cheapest" else (gpu_type,),
        types_from="tier",
        cloud=cloud.upper(),
    )


def open_demand(where: str | None, count: int = 1) -> Demand:
    """A demand for everything that meets `where`, by price."""
    return _demand([*([_count(count)] if count > 1 else []), *_written(where)], count=count)


def check_names(demand: Demand, offers: Iterable[Offer]) -> None:
    """Refuse a GPU name that neither the table nor the provider's catalog knows."""
    catalog = labels(offers)
    for name in demand.types:
        if not find_types(name, catalog):
            keys = ("gpu", "type") if demand.types_from == "job" else ("tier",)
            nearest = ", ".join(nearest_types(name, catalog))
            if re.fullmatch(r"\d\d?|\d\d? ?[x×*] ?\w.*|.+(?::| ?[x×*] ?)\d\d?", name, re.IGNORECASE):
                raise DemandError(
                    f"unknown GPU type {name!r}. Give the number apart, as in gpu: {{type: H100, count: 2}}.",
                    *keys,
                )
            whose = "" if demand.types_from == "job" else " in the tier's row (`podlease tiers`)"
            raise DemandError(
                f"unknown GPU type {name!r}{whose}. The nearest are: {nearest}. "
                "`podlease offers` lists them all.",
                *keys,
            )


def labels(offers: Iterable[Offer]) -> dict[str, float | None]:
    """The memory label of each GPU type among the offers."""
    return {offer.gpu_type: offer.memory_gb for offer in offers if offer.gpu_type}


def cuda_floor(node: Filter) -> str | None:
    """The lowest driver that a lone comparison lets through, if it sets one."""
    if not isinstance(node, Comparison) or names.canonical(node.name) != names.CUDA_VERSION:
        return None
    version = names.major_minor(node.value)
    if version is None or node.cast or node.aspect or node.operator.startswith("<"):
        return None
    major, minor = version
    return f"{major}.{minor + 1 if node.operator == '>' else minor}"


def _demand(requirements: list[Requirement], **fields: object) -> Demand:
    floor = names.highest(*(cuda_floor(requirement.node) for requirement in requirements))
    return Demand.model_validate({"requirements": requirements, "min_cuda": floor, **fields})


def _at_least(name: str, value: object, refusal: str, **flags: bool) -> Requirement:
    return Requirement(constraint=f"({name}>={value})", refusal=refusal, **flags)


def _count(count: int) -> Requirement:
    return _at_least(GPU_COUNT, count, f"has {{}} of the {count} GPUs that the job asks for")


def _minimums(gpu: "GpuSpec", *, rented: bool) -> Iterator[Requirement]:
    """The requirements that the `gpu:` block's minimums make."""
    if asked := gpu.memory_gb:
        # People type the label, which is what a catalog lists. A real card shows less.
        label = next((size for size in _LABELS if size >= asked), asked)
        floor = asked if rented else min(asked, label * (1 - LABEL_TOLERANCE))
        yield _at_least(names.MEMORY, f"{floor:g}", f"memory is {{}} GB; the job asks for {asked:g}")
    if gpu.cuda:
        yield _at_least(names.CUDA_VERSION, gpu.cuda, f"CUDA is {{}}; the job asks for {gpu.cuda}")
    if level := gpu.compute_capability:
        yield _at_least(names.CAPABILITY, level, f"compute capability is {{}}; the job asks for {level}")
    if speed := gpu.bandwidth_gb_s:
        floor = names.gib_per_second(speed)
        refusal = f"bandwidth is {{}} GiB/s; the job asks for {floor} ({speed:g} GB/s)"
        yield _at_least(names.BANDWIDTH, floor, refusal)


def _written(constraints: str | None) -> list[Requirement]:
    """The requirements in constraints that the user wrote."""
    if constraints is None:
        return []
    try:
        node = parse(constraints)
    except ConstraintError as error:
        raise DemandError(str(error), "gpu", "constraints") from error
    for test in comparisons(node):
        # These parse, as an odd name or value, and would refuse every offer without saying why.
        if test.operator == "=" and (test.name.endswith("!") or test.value.startswith(("=", "<", ">"))):
            raise DemandError(
                f"{test}: the operators are =, <, <=, > and >=. For `not equal`, write (!(name=value)).",
                "gpu",
                "constraints",
            )
    return [Requirement(constraint=str(part)) for part in conjuncts(node)]


def _model(needs: ModelNeeds | None, *, cuda: bool) -> Iterator[Requirement]:
    """The requirements that the model makes."""
    if needs and needs.memory_gib:
        size = math.ceil(needs.memory_gib * 10) / 10
        yield _at_least(names.REAL_MEMORY, size, f"has {{}} GiB; the model needs {needs.memory_gib:.1f}")
    if needs and (large := needs.large_gpu_memory_gib) and large > LARGE_GPU_GIB:
        # An A100, the one GPU of capability 8.0 with that much memory, reads in small batches.
        exempt = f"({names.REAL_MEMORY}<{LARGE_GPU_GIB})({names.CAPABILITY}=8.0)"
        yield Requirement(
            constraint=f"(|{exempt}({names.REAL_MEMORY}>={math.ceil(large * 10) / 10}))",
            refusal=f"the model needs {large:.1f} GiB there, unless `vllm_args` set a lower --max-num-batched-tokens",
        )
    if not cuda:
        return
    level = names.highest(VLLM_CAPABILITY, needs.compute_capability if needs else None)
    who = "vLLM" if level == VLLM_CAPABILITY else "the model"
    yield _at_least(names.CAPABILITY, level, f"compute capability is {{}}; {who} needs {level}", lenient=True)
    if needs and (native := needs.native_capability):
        refusal = f"compute capability is {{}}; the model's format is native from {native}"
        yield _at_least(names.CAPABILITY, native, refusal, lenient=True, unless_named=True)


def _image(image: str) -> Iterator[Requirement]:
    """The requirements that the image makes."""
    needs = image_needs(image)
    vendor = needs.vendor or "NVIDIA"
    built = "is built for" if needs.vendor else "is taken to need"
    yield Requirement(
        constraint=f"({names.VENDOR}={vendor})",
        refusal=f"made by {{}}; the image {built} {vendor}",
        lenient=vendor == "NVIDIA",
        unless_named=needs.vendor is None,
    )
    if (version := names.major_minor(needs.cuda)) is None:
        return
    yield _at_least(names.CUDA_VERSION, needs.cuda, f"CUDA is {{}}; the image needs {needs.cuda}")
    # CUDA 12.8 brought kernels for Blackwell, and 13.0 dropped those for everything before Turing.
    if version < (12, 8) or version >= (13, 0):
        limit = "<10.0" if version < (12, 8) else ">=7.5"
        yield Requirement(
            constraint=f"({names.CAPABILITY}{limit})",
            refusal=f"compute capability is {{}}, which the image's CUDA {needs.cuda} does not target",
            lenient=True,
            unless_named=True,
        )
