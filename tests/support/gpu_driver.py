"""A stand-in for NVIDIA's driver libraries, which the real pynvml and ctypes load."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

_COMPILER = shutil.which("cc")


def build_driver(folder, *, libcuda=True, **macros):
    """Put the libraries in a folder, for LD_LIBRARY_PATH, with the macros of gpu_driver.c set as given."""
    if sys.platform != "linux" or not _COMPILER:
        pytest.skip("the stand-in driver needs Linux and a C compiler")
    library, source = folder / "libnvidia-ml.so.1", Path(__file__).with_suffix(".c")
    flags = [f"-D{name}={value}" for name, value in {"FOLDER": f'"{folder}"', **macros}.items()]
    subprocess.run([_COMPILER, "-shared", "-fPIC", *flags, "-o", library, source], check=True)
    if libcuda:
        (folder / "libcuda.so.1").symlink_to(library)
