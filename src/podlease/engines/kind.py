"""The interface between the controller and an engine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from podlease.engines.inputs import InputSource, Member, PreparedInputs
from podlease.engines.workload import InputSample, Workload
from podlease.parsing.section import Section
from podlease.parsing.yaml_reader import Keys

SectionT = TypeVar("SectionT")

STARTER_JOB_FILE = "job.yaml"
STARTER_MODEL = """\
# A model small enough for a CPU. On a rented GPU, name a larger one, or delete these
# two lines and write `tier: small` for that tier's model.
model: HuggingFaceTB/SmolLM2-360M-Instruct
vllm_args: --max-model-len 4096
budget: 2  # USD, for the whole job. The local provider costs nothing.
"""


@dataclass(frozen=True)
class Objection:
    """A likely mistake in a job. A fatal one refuses the job, and any other is shown as a note."""

    keys: Keys
    message: str
    fatal: bool


@dataclass(frozen=True)
class Remains:
    """What a job that did not complete has left. A pod wrote all of it but the config and the inputs."""

    config: Mapping[str, Any]
    # The engine's `input_paths` lie under this folder.
    inputs: Path
    checkpoint: Path
    # These are the names of the outputs that came home, and the content of summary.json if it is one.
    outputs: Sequence[str]
    summary: Mapping[str, Any]


class EngineKind(Generic[SectionT]):
    """All that the controller knows about one engine. A subclass overrides what its engine needs.

    `SectionT` is the type of what a job writes under the engine's name.
    """

    # This is the engine's key in a job file, its field of `JobSpec` and the name of its folder.
    name: ClassVar[str]
    # This is None where the job writes a single value, not a mapping.
    section_type: ClassVar[type[Section] | None] = None
    # `podlease init` writes these files, given by name with the job file first.
    starter: ClassVar[Mapping[str, str]]
    needs_model: ClassVar[bool] = True
    # Whether the engine is known to checkpoint, so that --resume is worth suggesting and `write_results` is called.
    checkpoints: ClassVar[bool] = True
    # These are the paths that `prepare_inputs` gives. An upload may have no others in the input folder.
    input_paths: ClassVar[tuple[str, ...]] = ()
    # This key of the engine's section names the files that may lie at locations.
    input_key: ClassVar[str] = "input"
    # Whether the config is packed with the input, so that changing it changes the input's digest too.
    config_in_inputs: ClassVar[bool] = False
    # A resumed job may change these keys of the config without its checkpoint meaning something else.
    free_to_change: ClassVar[tuple[str, ...]] = ()
    # Whether only the user can tell that a checkpoint fits a changed job, and may say so with --changed.
    resumes_when_changed: ClassVar[bool] = False
    # This is the default for the job's `hold`, where the engine has one of its own.
    hold_seconds: ClassVar[float | None] = None

    @property
    def usage(self) -> str:
        """How a job file chooses this engine, as an error quotes it."""
        return f"`{self.name}:`"

    def config(self, section: SectionT, tier: Mapping[str, Any]) -> dict[str, Any]:
        """The JSON that the engine's program is started with. `tier` is the routing row of the job's tier."""
        return {}

    def model_args(self, model: str, vllm_args: Sequence[str]) -> list[str]:
        """The options that this model's server needs for the engine, beyond the job's own `vllm_args`."""
        return []

    def server_args(self, config: Mapping[str, Any]) -> list[str]:
        """What the model server gets ahead of the job's `vllm_args`, which can undo it."""
        return []

    def watchdog_defaults(self, tier: str, config: Mapping[str, Any] | None = None) -> dict[str, float]:
        """The engine's own defaults for the job's `watchdogs`. With its `config`, they suit the job's size."""
        return {}

    def prepare_inputs(self, section: SectionT, source: InputSource, scratch: Path) -> PreparedInputs:
        """Checks the engine's input and converts it for the program. `scratch` lasts until it is packed."""
        return PreparedInputs()

    def prepare_local_inputs(self, section: SectionT, source: InputSource) -> PreparedInputs:
        """What a client can prepare while the files of `input_key` are left for its server to fetch."""
        return PreparedInputs()

    def sample_inputs(self, section: SectionT, files: Mapping[str, Member]) -> InputSample | None:
        """Measures the prepared input for `workload`. It runs where the input is, which may be a client."""
        return None

    def workload(
        self, config: Mapping[str, Any], sample: InputSample, context: int | None
    ) -> Workload | None:
        """What the job will ask of its model, or None if that can't be told. `context` is --max-model-len."""
        return None

    def count_inputs(self, rows: int | None) -> dict[str, int]:
        """What the prepared input holds, as a count for each noun."""
        return {} if rows is None else {"row": rows}

    def check(self, section: SectionT, model: str | None, vllm_args: Sequence[str]) -> Iterator[Objection]:
        """Finds the mistakes that show only once the job's model is settled."""
        return iter(())

    def write_results(self, remains: Remains, folder: Path) -> None:
        """Writes the results that the checkpoint holds into `folder`, unless the pod's own are as good.

        It runs in a process of its own on the controller. A file replaces the pod's of the same name.
        """

    def resume_conflicts(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
        """The keys of the config whose change keeps a job from using an earlier job's checkpoint."""
        shared = [key for key in before if key in after and key not in self.free_to_change]
        return [key for key in shared if before[key] != after[key]]
