"""Fits a line by gradient descent. It stands in for a training script, and shows what podlease needs of one."""

import json
import os
import sys
from pathlib import Path

RATE = float(os.environ["LEARNING_RATE"])
EPOCHS = int(os.environ["EPOCHS"])
POINTS = [(x / 10, 3 * x / 10 + 1) for x in range(10)]

# 1. Start from the checkpoint if there is one. A pod that replaces another is given this folder back.
checkpoint = Path(os.environ["PODLEASE_CHECKPOINT_DIR"], "state.json")
state = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"epoch": 0, "slope": 0, "offset": 0}

while state["epoch"] < EPOCHS:
    for x, y in POINTS:
        error = state["slope"] * x + state["offset"] - y
        state["slope"] -= RATE * error * x
        state["offset"] -= RATE * error
    state["loss"] = sum((state["slope"] * x + state["offset"] - y) ** 2 for x, y in POINTS) / len(POINTS)
    if state["loss"] > 1000:
        sys.exit("The loss has diverged. Lower LEARNING_RATE.")
    state["epoch"] += 1

    # 2. Write the checkpoint under a .tmp name and rename it, so that it is never half written.
    draft = checkpoint.with_suffix(".tmp")
    draft.write_text(json.dumps(state))
    draft.rename(checkpoint)

    # 3. Report progress. podlease then copies the checkpoint off the pod.
    print(f"progress={state['epoch']}/{EPOCHS} loss={state['loss']:.4f}", flush=True)

# 4. Whatever is in this folder comes back.
Path(os.environ["PODLEASE_OUTPUT_DIR"], "summary.json").write_text(json.dumps(state))
