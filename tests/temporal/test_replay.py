"""Jobs in flight must survive an upgrade: today's workflow replays every history that was ever recorded."""

import re

import pytest
from support.cluster import outline
from support.histories import HISTORIES
from temporalio.client import WorkflowHistory
from temporalio.converter import DataConverter
from temporalio.worker import Replayer
from temporalio.workflow import NondeterminismError

from podlease.lifecycle.driver import Step
from podlease.runners.temporal.group_workflow import (
    CANCEL_GROUP,
    CLOSE_GROUP,
    NEXT_MEMBERS,
    GroupCall,
    GroupWorkflow,
)
from podlease.runners.temporal.workflow import ActivitySteps, Call, JobWorkflow

RECORDED = sorted(HISTORIES.glob("*/*.json"))
GROUP_STEPS = [NEXT_MEMBERS, CANCEL_GROUP, CLOSE_GROUP]


def read(path):
    return WorkflowHistory.from_json(path.stem, path.read_text())


async def replay(*histories):
    async def each():
        for history in histories:
            yield history

    await Replayer(workflows=[JobWorkflow, GroupWorkflow]).replay_workflows(each())


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: f"{path.parent.name}/{path.stem}")
async def test_a_recorded_job_replays_to_its_end(path, caplog):
    history = read(path)
    await replay(history)
    assert caplog.text == ""
    call_type, steps = (GroupCall, GROUP_STEPS) if path.stem.startswith("group-") else (Call, list(Step))
    for event in history.events:
        if (scheduled := event.activity_task_scheduled_event_attributes).activity_id:
            (call,) = await DataConverter.default.decode(scheduled.input.payloads, [call_type])
            assert call.job_id > 0 and scheduled.activity_type.name in steps


async def test_a_job_can_be_dropped_from_a_workers_memory_at_any_step(caplog):
    """A replay ends by evicting its workflow, which a story that outlasts every cancel must not outlast."""
    for name in ("cancelled-in-create", "cancelled-in-teardown"):
        events = read(HISTORIES / "0.1.0" / f"{name}.json").events
        ends = [
            n + 1 for n, each in enumerate(events) if each.HasField("workflow_task_started_event_attributes")
        ]
        for end in ends:
            await replay(WorkflowHistory(name, events[:end]))
    assert caplog.text == ""


async def test_a_workflow_that_has_lost_a_step_fails_the_replay(monkeypatch):
    async def skipped(_):
        pass

    monkeypatch.setattr(ActivitySteps, "check_host", skipped)
    with pytest.raises(NondeterminismError, match="check_host"):
        await replay(read(HISTORIES / "0.1.0" / "completed.json"))


def test_the_histories_cover_every_step_and_name_no_machine():
    assert {*Step, *GROUP_STEPS} <= {line for path in RECORDED for line in outline(read(path))}
    for path in RECORDED:
        assert not re.search(r"@|\.py\b|/(root|home|tmp|work|Users)/", path.read_text()), path
