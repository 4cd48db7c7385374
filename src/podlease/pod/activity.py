"""Whether a silent program is at work, by its CPU time and the GPU's load."""

import contextlib
import os
import re
import subprocess
import time
from pathlib import Path

from podlease.pod import boot

# Of one core. A program that only polls or sleeps stays under it.
_BUSY_SHARE = 0.03
_DISK_BYTES = re.compile(r"^(?:read|write)_bytes: (\d+)", re.MULTILINE)


class CpuWatch:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[float, float]] = {}

    def busy(self, pid: int) -> bool:
        """Whether that process and its descendants have worked since the last call."""
        now, used = time.monotonic(), _cpu_seconds([pid, *boot.descendants(pid)])
        then, used_then = self._seen.get(pid, (now - 1, 0.0))
        self._seen[pid] = (now, used)
        return abs(used - used_then) > max(0.015, _BUSY_SHARE * (now - then))


def footprint(pid: int) -> tuple[frozenset[int], int]:
    """That process and its descendants, and the MiB that they have moved to and from the disk.

    It changes as weights load and kernels compile. CPU time would not do: workers that hang spin.
    """
    pids, moved = frozenset([pid, *boot.descendants(pid)]), 0
    for each in pids:
        with contextlib.suppress(OSError):
            moved += sum(map(int, _DISK_BYTES.findall(Path(f"/proc/{each}/io").read_text())))
    return pids, moved >> 20


def _cpu_seconds(pids: list[int]) -> float:
    if not Path("/proc/self/stat").exists():
        command = ["ps", "-o", "time=", "-p", ",".join(map(str, pids))]
        times = subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()
        return sum(float(part) * 60.0**at for each in times for at, part in enumerate(each.split(":")[::-1]))
    ticks = 0
    for pid in pids:
        with contextlib.suppress(OSError):
            ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def gpu_busy() -> bool:
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            devices = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return any(pynvml.nvmlDeviceGetUtilizationRates(device).gpu > 2 for device in devices)
        finally:
            pynvml.nvmlShutdown()
    return False
