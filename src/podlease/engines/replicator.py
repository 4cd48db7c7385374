"""The interface of an engine that can repeat a job under several seeds, and compare the runs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar


@dataclass(frozen=True)
class MemberRun:
    """What one member of a group left. A pod wrote `summary`, which is empty if there is no sound one."""

    number: int
    parameters: Mapping[str, Any]
    summary: Mapping[str, Any]


class Replicator(ABC):
    """An `EngineKind` that also inherits this can have its `replicates` spread over pods."""

    # All replicates have this output in common, and the group gets a copy.
    common_output: ClassVar[str]

    @abstractmethod
    def replicates(self, section: Any) -> int:
        """How many runs the job asks for, under the key `replicates`."""

    @abstractmethod
    def common_checkpoint(self, config: Mapping[str, Any]) -> str | None:
        """The checkpoint file that one replicate must write before any other can start from it, if any."""

    @abstractmethod
    def write_replicates(self, members: Sequence[MemberRun], folder: Path) -> None:
        """Writes the outputs over all replicates. Each member ran the one whose number is its `replicate`."""

    @abstractmethod
    def write_scenarios(self, members: Sequence[MemberRun], folder: Path) -> None:
        """Writes the outputs that compare the members of a sweep."""
