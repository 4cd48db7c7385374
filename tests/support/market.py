"""A small catalog, and demands made from job fields."""

from podlease.jobs.resolved import resolve
from podlease.jobs.spec import JobSpec
from podlease.jobs.tiers import ModelRouting
from podlease.market.demand import demand_for
from podlease.market.gpus.names import short_type
from podlease.market.offer import catalog_offer

L40S = "NVIDIA L40S"
H100 = "NVIDIA H100 80GB HBM3"
# Made-up prices for each GPU, in the secure cloud. The community's are a tenth lower.
PRICES = {
    "Tesla V100-SXM2-32GB": 0.20,
    "NVIDIA L4": 0.39,
    "NVIDIA A40": 0.44,
    "NVIDIA RTX A6000": 0.49,
    "NVIDIA GeForce RTX 4090": 0.69,
    "NVIDIA RTX 6000 Ada Generation": 0.77,
    L40S: 0.86,
    "NVIDIA L40": 0.99,
    "NVIDIA A100 80GB PCIe": 1.39,
    "AMD Instinct MI300X OAM": 1.99,
    "NVIDIA H100 PCIe": 2.39,
    H100: 2.99,
    "NVIDIA B200": 5.99,
}


def offer(gpu_type=L40S, price=None, *, cloud="SECURE", count=1, **fields):
    price = PRICES[gpu_type] * (1 if cloud == "SECURE" else 0.9) if price is None else price
    defaults = {"stock": "HIGH", "memory_gb": None, "cuda_versions": ["12.8", "12.9", "13.0"]}
    return catalog_offer(
        provider="runpod",
        gpu_type=gpu_type,
        cloud=cloud,
        count=count,
        price_per_hour=price * count,
        **defaults | fields,
    )


def catalog(*clouds, count=1):
    return [offer(name, cloud=cloud, count=count) for name in PRICES for cloud in clouds or ["SECURE"]]


def params(**job):
    spec = JobSpec.model_validate({"run": "true", **job})
    tier = job.get("tier", "small")
    routing = ModelRouting(
        tier=tier,
        model_id="Qwen/Qwen3-14B",
        gpu_type="H100 80GB HBM3" if tier == "large" else "L40S",
        max_rounds=15,
        vllm_args=None,
        target_agents=10,
    )
    return resolve(spec, routing)


def demand(needs=None, *, rented=True, **job):
    return demand_for(params(**job), needs, rented=rented)


def order(ranking):
    return [short_type(each.gpu_type) for each in ranking.accepted]


def reasons(ranking):
    return {short_type(each.offer.gpu_type or "none"): "; ".join(each.reasons) for each in ranking.refused}
