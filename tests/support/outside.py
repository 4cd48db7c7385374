"""Other projects' reference data, which is kept beside the checkout and never in it."""

import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("PODLEASE_REFERENCE_DATA", Path(__file__).parents[3] / "shared" / "data"))


def outside_data(name):
    path = FOLDER / name
    if not path.exists():
        pytest.skip(f"the reference data {name} is not beside the checkout")
    return path
