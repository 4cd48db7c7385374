"""What the benchmarks share. Importing it makes the tests' stand-ins importable, as `support`."""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.cli import Cli
from support.isolation import isolate

isolate()

T = TypeVar("T")


def options(description: str | None, **defaults: float) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"default: {default}")
    return parser.parse_args()


def in_turns(contenders: Iterable[T], runs: int) -> Iterator[tuple[int, T]]:
    """Each run's number with each contender. Who goes first moves on by one each run."""
    order = list(contenders)
    for run in range(runs):
        first = run % len(order)
        for contender in order[first:] + order[:first]:
            yield run, contender


def spread(values: Sequence[float], unit: str, digits: int = 2) -> str:
    low, middle, high = (f"{each(values):,.{digits}f}" for each in (min, statistics.median, max))
    return f"{middle} {unit} ({low} to {high})"


def table(*rows: Sequence[str]) -> None:
    """Print Markdown. The first row is the header."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    print("", lines[0], "|" + "---|" * len(rows[0]), *lines[1:], "", sep="\n")
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. Median (lowest to highest).\n", flush=True)


@contextlib.contextmanager
def command_line() -> Iterator[Cli]:
    """The real command line, with a home and a project folder that last as long as the block."""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Cli(Path(folder))) as cli:
        yield cli
