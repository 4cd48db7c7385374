"""Workflow histories, kept in tests/temporal/histories/NAME. `RECORD_HISTORIES=NAME pytest` records a set."""

import json
import os
from pathlib import Path

HISTORIES = Path(__file__).parents[1] / "temporal" / "histories"

# These name the machine or its paths, or are bulk that a replay does not read.
_LEFT_OUT = {"identity", "stackTrace", "workerVersion", "taskId", "requestId", "historySizeBytes"}


def record(name, history):
    """One event a line. A history that is already there stays as it is."""
    if not (release := os.environ.get("RECORD_HISTORIES")):
        return
    path = HISTORIES / release / f"{name}.json"
    if not path.exists():
        events = json.loads(history.to_json(), object_hook=_trimmed)["events"]
        lines = ",\n".join(json.dumps(event, separators=(",", ":")) for event in events)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{{"events":[\n{lines}\n]}}\n')


def _trimmed(part):
    if "taskQueue" in part:  # a worker's own queue is named after its host
        part["taskQueue"] = {"name": "podlease"}
    return {name: value for name, value in part.items() if name not in _LEFT_OUT}
