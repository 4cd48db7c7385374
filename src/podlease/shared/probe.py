"""This machine's GPU as GAP-35 properties. What can't be read is left out, never guessed.

Every call into the driver runs in a child process: a sick driver can hang or crash its caller, and
CUDA, once initialised, stays so for the life of a process.
"""

import contextlib
import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any
from xml.etree import ElementTree

from podlease.shared.messages import GPU_COUNT, GPU_NODE

# Each of three steps has this long, so together they stay under the 100 s at which a proxy cuts a request.
STEP_SECONDS = 30.0
# On a pod that has only some of its machine's cards, this variable holds their numbers, with commas.
OWN_CARDS = "PODLEASE_POD_GPUS"
MODEL = f"{GPU_NODE}.model"
# A desktop takes less memory than this. More shows a user of the card whose processes we may not see.
_IDLE_BYTES = 2 * 2**30
_MAX_OUTPUT = 16 * 2**20
_CLOCKS = {
    "graphics": "graphics",
    "memory": "mem",
    "sm": "sm",
    "video": "video",
}  # These map GAP-35 to NVIDIA.


@dataclass(frozen=True)
class Card:
    """One GPU, under the number that its driver gives it."""

    index: int
    uuid: str | None
    properties: dict[str, Any]
    in_use: bool


def probe(step_seconds: float = STEP_SECONDS) -> dict[str, Any]:
    """The first GPU's properties and the GPU count. Empty without a GPU. Blocks for at most three steps."""
    found = cards(step_seconds)
    if (own := os.environ.get(OWN_CARDS)) is not None:
        found = [card for card in found if str(card.index) in own.split(",")]
    if not found:
        return {}
    return dict(sorted((_summary(found) | cuda_properties(step_seconds)).items()))


def cards(step_seconds: float = STEP_SECONDS) -> list[Card]:
    """Every GPU of this machine, as NVML or else `nvidia-smi` shows it. Blocks for at most two steps."""
    if (answer := _ask_child("nvml", step_seconds)) is not None:
        return [Card(**card) for card in answer["cards"]]
    try:
        return _smi_cards(_output(["nvidia-smi", "-q", "-x"], step_seconds))
    except ValueError:
        return []


def cuda_properties(step_seconds: float = STEP_SECONDS) -> dict[str, Any]:
    """Whether CUDA initialises. A libcuda that hangs or crashes does not, and a missing one tells nothing."""
    answer = _ask_child("cuda", step_seconds)
    return {f"{GPU_NODE}.cuda.enabled": False} if answer is None else answer


def card_kind(properties: dict[str, Any]) -> str:
    """A name that cards share if they can work together on one job."""
    return f"{properties.get(MODEL, 'GPU')} {properties.get(f'{GPU_NODE}.memory.total.gib', '?')} GiB"


def from_smi_xml(text: str) -> dict[str, Any]:
    """The properties in the output of `nvidia-smi -q -x`. Raises ValueError if it is something else."""
    return _summary(_smi_cards(text))


def _summary(found: list[Card]) -> dict[str, Any]:
    return {**found[0].properties, GPU_COUNT: len(found)} if found else {}


def _smi_cards(text: str) -> list[Card]:
    before, start, rest = text.partition("<nvidia_smi_log")
    if not start:
        raise ValueError("it has no <nvidia_smi_log> element")
    body, end, _ = rest.partition("</nvidia_smi_log>")
    try:
        # Warnings may surround the document. Dropping its DOCTYPE with them leaves no entity to expand.
        log = ElementTree.fromstring("\n" * before.count("\n") + start + body + end)
    except ElementTree.ParseError as error:
        raise ValueError(f"its XML is broken or cut short ({error})") from error
    version = re.match(r"\d+\.\d+", log.findtext("cuda_version", "").strip())
    return [_smi_card(index, gpu, version and version[0]) for index, gpu in enumerate(log.findall("gpu"))]


def _smi_card(index: int, gpu: ElementTree.Element, version: str | None) -> Card:
    def amount(path: str, unit: str) -> int | None:
        found = re.fullmatch(rf"(\d{{1,12}}) *{unit}", gpu.findtext(path, "").strip())
        return int(found[1]) if found else None

    model = gpu.findtext("product_name", "").strip()
    mebibytes = amount("fb_memory_usage/total", "MiB")  # Deeper elements describe MIG slices.
    values = {
        "model": None if re.fullmatch(r"|N/A|Unknown Error|\[.*\]", model) else model,
        "cuda.version": version,
        "memory.total.gib": mebibytes and round(mebibytes / 1024),
    }
    for ours, theirs in _CLOCKS.items():
        values[f"clocks.{ours}.mhz"] = amount(f"max_clocks/{theirs}_clock", "MHz")
    computes = any("C" in each.findtext("type", "C") for each in gpu.findall("processes/process_info"))
    in_use = computes or (amount("fb_memory_usage/used", "MiB") or 0) * 2**20 > _IDLE_BYTES
    uuid = gpu.findtext("uuid", "").strip()
    return Card(index, uuid if uuid.startswith("GPU-") else None, _properties(values), in_use)


def _properties(values: dict[str, Any]) -> dict[str, Any]:
    # Drivers answer 0 for what they don't know.
    return {f"{GPU_NODE}.{name}": value for name, value in sorted(values.items()) if value}


def _from_nvml() -> dict[str, Any]:
    import pynvml

    pynvml.nvmlInit()
    found = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):  # One card may have failed while the others work.
            found.append(asdict(_nvml_card(index, pynvml.nvmlDeviceGetHandleByIndex(index))))
    return {"cards": found}


def _nvml_card(index: int, gpu: object) -> Card:
    import pynvml

    def read(function: Callable[..., Any], *args: object) -> Any:
        try:
            return function(*args)
        except pynvml.NVMLError:  # This driver or MIG slice does not have it.
            return None

    name = read(pynvml.nvmlDeviceGetName, gpu)
    driver = read(pynvml.nvmlSystemGetCudaDriverVersion)
    capability = read(pynvml.nvmlDeviceGetCudaComputeCapability, gpu)
    memory = read(pynvml.nvmlDeviceGetMemoryInfo, gpu)
    values = {
        "model": name.decode(errors="replace") if isinstance(name, bytes) else name,
        "cuda.cores": read(pynvml.nvmlDeviceGetNumGpuCores, gpu),
        "cuda.version": driver and f"{driver // 1000}.{driver % 1000 // 10}",
        "cuda.compute-capability": capability and "{}.{}".format(*capability),
        "memory.total.gib": memory and round(memory.total / 2**30),
    }
    for ours, theirs in _CLOCKS.items():
        clock = getattr(pynvml, f"NVML_CLOCK_{theirs.upper()}")
        values[f"clocks.{ours}.mhz"] = read(pynvml.nvmlDeviceGetMaxClockInfo, gpu, clock)
    megahertz, bits = values["clocks.memory.mhz"], read(pynvml.nvmlDeviceGetMemoryBusWidth, gpu)
    if megahertz and bits:
        values["memory.bandwidth.gib"] = round(megahertz * 10**6 * bits * 2 / 8 / 2**30)
    computes = bool(read(pynvml.nvmlDeviceGetComputeRunningProcesses, gpu))
    in_use = computes or (memory is not None and memory.used > _IDLE_BYTES)
    return Card(index, read(pynvml.nvmlDeviceGetUUID, gpu), _properties(values), in_use)


def _from_libcuda() -> dict[str, Any]:
    try:
        library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return {}
    return {f"{GPU_NODE}.cuda.enabled": library.cuInit(0) == 0}


def _ask_child(step: str, seconds: float) -> dict[str, Any] | None:
    """What a step found, or None if it failed, crashed or hung."""
    # On a pod this package and pynvml are found through paths that only this process knows.
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    lines = _output([sys.executable, "-P", "-m", "podlease.shared.probe", step], seconds, env).splitlines()
    try:
        answer = json.loads(lines[-1])
    except (IndexError, ValueError):
        return None
    return answer if isinstance(answer, dict) else None


def _output(command: list[str], seconds: float, env: dict[str, str] | None = None) -> str:
    # A process stuck in the driver neither closes a pipe nor dies, so this uses a file and bounded waits.
    with tempfile.TemporaryFile() as output:
        try:
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.DEVNULL, env=env
            )
        except OSError:
            return ""
        try:
            child.wait(seconds)
        except subprocess.TimeoutExpired:
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(2)
        output.seek(0)
        return output.read(_MAX_OUTPUT).decode(errors="replace")


if __name__ == "__main__":
    steps = {"nvml": _from_nvml, "cuda": _from_libcuda}
    print(json.dumps(steps[sys.argv[1]]() if sys.argv[1:] else probe()), flush=True)
