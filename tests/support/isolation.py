import os


def isolate():
    """Keep this process and its children from any real account, and from the developer's own settings."""
    for name in list(os.environ):
        if (
            name.startswith(("RUNPOD_", "VAST_", "MINIO_", "TEMPORAL_", "PODLEASE_"))
            and name != "PODLEASE_CACHE"
        ):
            del os.environ[name]
    # Hundreds of processes start, and each would compile every module that it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(
        RUNPOD_API_URL="http://127.0.0.1:9/v2",
        RUNPOD_PROXY_URL="http://127.0.0.1:9/{pod_id}/{port}",
        VAST_URL="http://127.0.0.1:9",
        AWS_EC2_METADATA_DISABLED="true",
        HF_HUB_DISABLE_TELEMETRY="1",
        MINIO_UPDATE="off",
        DO_NOT_TRACK="1",
    )
