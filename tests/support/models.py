"""The real model that tests serve, and where programs and converted models are kept between runs."""

import os
from pathlib import Path

import platformdirs

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Read once: a test may point the environment elsewhere.
_CACHE = Path(os.environ.get("PODLEASE_CACHE") or platformdirs.user_cache_dir("podlease")).absolute()


def shared_cache() -> Path:
    """A PODLEASE_CACHE that outlives the run, so that nothing is fetched or converted twice."""
    _CACHE.mkdir(parents=True, exist_ok=True)
    return _CACHE
