"""The C compiler that builds the tests' stand-in libraries."""

import shutil
import subprocess

from support.models import shared_cache

from podlease.programs import fetch_program


def build_library(library, source, *flags):
    """Compile a shared library, with conda-forge's compiler where the machine has none."""
    compiler = shutil.which("cc") or fetch_program("gcc", ["gcc"], shared_cache())
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source, *flags], check=True)
