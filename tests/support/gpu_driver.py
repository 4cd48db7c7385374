"""A stand-in for NVIDIA's driver libraries, which the real pynvml and ctypes load."""

import sys
from pathlib import Path

import pytest
from support.compiler import build_library


def build_driver(folder, *, libcuda=True, **macros):
    """Put the libraries in a folder, for LD_LIBRARY_PATH, with the macros of gpu_driver.c set as given."""
    if sys.platform != "linux":
        pytest.skip("the stand-in driver needs Linux")
    library, source = folder / "libnvidia-ml.so.1", Path(__file__).with_suffix(".c")
    flags = [f"-D{name}={value}" for name, value in {"FOLDER": f'"{folder}"', **macros}.items()]
    build_library(library, source, *flags)
    if libcuda:
        (folder / "libcuda.so.1").symlink_to(library)
