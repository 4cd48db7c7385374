"""How much longer `podlease --help` takes than a Python that does nothing."""

import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from harness import in_turns, options, spread, table


def main() -> None:
    commands = {
        "python -c pass": [sys.executable, "-c", "pass"],
        "podlease --help": [str(Path(sys.executable).with_name("podlease")), "--help"],
    }
    times = defaultdict[str, list[float]](list)
    for _, name in in_turns(commands, options(__doc__, runs=21).runs):
        began = time.perf_counter()
        subprocess.run(commands[name], stdout=subprocess.DEVNULL, check=True)
        times[name].append(time.perf_counter() - began)
    table(("", "Time"), *((f"`{name}`", spread(times[name], "s", 3)) for name in commands))


if __name__ == "__main__":
    main()
