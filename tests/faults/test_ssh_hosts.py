"""The SSH provider in virtual time, with hosts that go silent, tunnels that drop and answers that are lost."""

import asyncio

import pytest
from support.simulation.pods import Engine
from support.simulation.rig import Rig
from support.simulation.scenario import JOB, Incident, Scenario, play

from podlease.errors import NetworkError
from podlease.providers.ssh.host import Host
from podlease.service.reaping import reap
from podlease.testing.virtual_time import run_virtual


def test_a_dropped_tunnel_is_made_again(monkeypatch):
    scenario = Scenario(incidents=[Incident(("events", 2, 0), "partition", ("down", 5))], providers="ssh")
    outcome = play(scenario)
    assert (outcome.violations, outcome.job.status, len(outcome.machines)) == ([], "completed", 1)

    channel = Host.channel

    async def never_again(host, pod, port):
        return host._tunnels[pod].channel if pod in host._tunnels else await channel(host, pod, port)

    monkeypatch.setattr(Host, "channel", never_again)
    assert len(play(scenario).machines) > 1


def test_the_pod_of_a_create_whose_answer_was_lost_is_found_and_used():
    lost = Incident(0, "api_fails", ("create", "drop", {"times": 1, "takes_effect": True, "late": 5}))
    outcome = play(Scenario(incidents=[lost], providers="ssh"))
    assert (outcome.violations, outcome.job.status, len(outcome.machines)) == ([], "completed", 1)


@pytest.mark.parametrize("hosts_left", ["box2", None])
def test_a_silent_host_keeps_its_lease_open_until_it_leaves_the_settings_and_holds_up_no_other(hosts_left):
    async def main():
        async with Rig(Engine(2, 1.5), providers="ssh") as rig:

            async def abandoned_job():
                driver = rig.drive(job_id := await rig.submit(**JOB))
                await rig.until(lambda: any(each.job_id == job_id and each.working for each in rig.machines))
                driver.kill()
                return rig.emulator.pods[-1]

            async def states_after_a_sweep(hosts="box1,box2"):
                async def reap_with_hosts(context):
                    named = context.provider("ssh")
                    context.settings = context.settings.model_copy(update={"ssh_hosts": hosts})
                    context.providers.clear()
                    context.provider("ssh").http = named.http
                    await reap(context, None, dry_run=False)

                await (sweep := rig.start("reaper", reap_with_hosts)).ended()
                return sweep.error, [rig.db.leases.of_job(job_id)[0].state for job_id in (1, 2)]

            silent, reachable = await abandoned_job(), await abandoned_job()
            assert (silent.data_center, reachable.data_center) == ("box1", "box2")
            silent.host.proxy = "silent"
            rig.emulator.stop(silent.id)

            job = await rig.run(**JOB)
            assert (job.status, [pod.state for pod in job.pods]) == ("completed", ["gone"])

            await asyncio.sleep(3000)
            error, states = await states_after_a_sweep()
            assert isinstance(error, NetworkError) and "box1 can't be reached" in str(error)
            assert states == ["open", "closed"] and reachable.deleted_by == "pod"

            assert await states_after_a_sweep(hosts_left) == (None, ["closed", "closed"])
            assert rig.job(1).reason == "lease_expired"

    run_virtual(main)
