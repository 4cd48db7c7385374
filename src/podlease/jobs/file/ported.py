"""What to write in place of the keys that people carry over from dstack and SkyPilot."""

_RESOURCES = "Write `gpu`, `disk`, `image` and `cloud` at the top level, as in `gpu: {type: H100, count: 2}`."
_PROVIDER = "Choose the provider with --provider or PODLEASE_PROVIDER."
_FILES = "List what to upload under `files`. The job runs in the folder that holds them."
_PLACE = "Limit where the job runs with `countries`."
_SIZE = "A pod's CPUs and RAM come with its GPUs. For the memory of a GPU, write `gpu: {memory: 24GB}`."

_GROUPS = {
    ("type",): "Remove it, as every job is a task that runs to its end. A GPU is named as in `gpu: H100`.",
    ("resources",): _RESOURCES,
    ("provider", "backends", "infra"): _PROVIDER,
    ("workdir", "working_dir", "file_mounts", "repos"): _FILES,
    ("volumes",): "A pod keeps no volume. Upload with `files`, and write results to $PODLEASE_OUTPUT_DIR.",
    ("region", "zone", "availability_zones"): _PLACE,
    ("cpu", "cpus", "shm_size"): _SIZE,
    ("instance_type", "instance_types", "fleets"): "Name the GPU instead, as in `gpu: H100`.",
    ("nodes", "num_nodes"): "A job runs on one pod. For several GPUs in it, write `gpu: {count: 2}`.",
    ("python", "nvcc"): "The `image` decides that. Name one, or remove the key.",
    ("ports", "port", "service"): "A job opens no ports. Its engine reaches the model at $OPENAI_BASE_URL.",
    ("spot_policy", "use_spot"): "Write `spot: true` to accept pods that can be taken away, or remove it.",
    ("retry", "job_recovery"): "A failed pod is replaced anyway. To wait for a GPU, set `wait_for_stock`.",
    ("idle_duration", "autostop"): "Remove it, as the pod is deleted when the job ends.",
}
# These keys are unknown at the top level of a job, and have no single key of ours to stand for them.
HINTS = {key: hint for keys, hint in _GROUPS.items() for key in keys}
# These are the keys of ours that others spell differently, by the section in which they are written.
SPELLINGS: dict[tuple[str | int, ...], dict[str, str]] = {
    (): {
        "envs": "env",
        "entrypoint": "run",
        "max_duration": "timeout",
        "disk_size": "disk",
        "image_id": "image",
        "registry_auth": "registry",
    },
    ("gpu",): {"name": "type"},
}
