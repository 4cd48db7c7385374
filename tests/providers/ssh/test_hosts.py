"""Real hosts that are shared, down or not fit for a job."""

import asyncio
import shutil
from dataclasses import replace

import pytest
from support.sshd import USER

from podlease.context import open_context
from podlease.doctor.hosts import check_hosts
from podlease.errors import InputError, JobError, NetworkError
from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.pack import Inputs
from podlease.leasing import boot_payload
from podlease.leasing.instance import CreateRefusedError, PodRequest
from podlease.lifecycle.planning.planner import plan_job
from podlease.market.demand import Demand
from podlease.providers import GPUProviderConfig
from podlease.providers.ssh.host_program import _kills_at_logout
from podlease.settings import Settings

# A pod that only writes down its cards costs far less than one with an agent.
_IDLE = "import os, time; print(os.environ['CUDA_VISIBLE_DEVICES'], flush=True); time.sleep(600)"


async def start_idle_pod(provider, offer):
    request = PodRequest(
        "idle", provider.world.token(), "", boot_payload.ENTRYPOINT, [_IDLE], {}, 1, None, None, ()
    )
    pod = await provider.create(offer, request)
    while not (log := await provider.system_log(pod.instance_id)):
        await asyncio.sleep(0.05)
    return pod, log[0]


async def stock(provider, count=1):
    return {offer.gpu_type: offer.in_stock for offer in await provider.offers(count=count)}


async def test_two_controllers_never_share_a_gpu_and_leave_alone_one_that_others_use(ssh):
    host = ssh.add_host()
    host.install_gpus(5, FIRST_L4=4)
    async with ssh.provider() as one, ssh.provider(ssh_dir="~/another user's $folder") as other:
        rtx, l4 = await one.offers()
        assert (rtx.gpu_type, rtx.memory_gb, rtx.price_per_hour) == ("NVIDIA GeForce RTX 4090", 24, 0)
        with host.someone_uses(0):
            ends = await asyncio.gather(
                *(start_idle_pod(each, rtx) for each in (one, other, one, other)), return_exceptions=True
            )
            started = {end[1]: end[0] for end in ends if not isinstance(end, CreateRefusedError)}
            assert (
                sorted(started) == ["1", "2", "3"]
                and len([end for end in ends if isinstance(end, tuple)]) == 3
            )
            assert await stock(other) == {rtx.gpu_type: False, l4.gpu_type: True}
        assert (host.home / "another user's $folder/pods").is_dir()

        # A pod keeps its card when the connection that started it has gone, and frees it when it ends.
        host.cut()
        for each in (one, other):
            await each.delete(started["2"].instance_id)
        assert (await start_idle_pod(one, replace(rtx, count=2)))[1] == "0,2"
        assert (await stock(one))[rtx.gpu_type] is False
        (without,) = await one.offers_for(Demand(no_gpu=True), ())
        assert without.in_stock and (await start_idle_pod(one, without))[1] == ""


async def test_a_full_host_is_no_stock_and_only_its_allowed_cards_are_offered(ssh):
    host = ssh.add_host(env={"CUDA_VISIBLE_DEVICES": "1"})
    host.install_gpus(2, FIRST_L4=1)
    async with ssh.provider() as provider:
        with host.someone_uses(1), pytest.raises(JobError, match="box: 0 of its GPUs are free") as raised:
            await provider.provision(GPUProviderConfig("cheapest"))
    assert raised.value.reason == "no_capacity" and host.is_clean()


async def test_a_host_that_is_down_is_unknown_and_holds_up_no_other(ssh):
    down, up = ssh.add_host("down"), ssh.add_host("up")
    async with ssh.provider() as provider:
        pod, _ = await start_idle_pod(provider, (await provider.offers())[0])
        down.stop()
        with pytest.raises(NetworkError, match=r"down can't be reached .*Connection refused"):
            await provider.list_instances()
        with pytest.raises(NetworkError):
            await provider.delete(pod.instance_id)

        unusable, usable = await provider.offers()
        assert "can't be reached" in unusable.unusable
        await provider.terminate((await start_idle_pod(provider, usable))[0].instance_id)
        assert up.is_clean() and up.logins == 2  # One is for all the requests, and one tried a tunnel.

        down.start()
        assert await provider.list_instances() == [pod]
        for process in down.pod_processes():  # as when the host restarts
            process.kill()
        while (await provider.list_instances())[0].status != "stopped":
            await asyncio.sleep(0.05)
        assert await provider.delete(pod.instance_id) and down.is_clean()


async def test_a_host_is_reached_by_user_and_port_or_through_a_jump_host(ssh):
    jump = ssh.add_host("jump")
    noisy = ssh.add_host("inner", client="ProxyJump jump\nRequestTTY force\nRemoteCommand exit 1")
    noisy.install("sh", 'printf "Welcome!\\nNo line break"; exec /bin/sh "$@"')
    hosts = [f"{USER}@127.0.0.1:{jump.port}", "inner"]
    async with ssh.provider(ssh_hosts=",".join(hosts)) as provider:
        assert [(offer.id, offer.unusable) for offer in await provider.offers()] == [
            (each, None) for each in hosts
        ]
    assert jump.logins == 4


async def test_each_unfit_host_is_named_with_its_cure_by_doctor_and_before_any_work(
    ssh, tmp_path, monkeypatch
):
    monkeypatch.setattr("podlease.doctor.hosts.HOST_SECONDS", 200)  # The machine may be busy.
    old = ssh.add_host("old", env={"PATH": ssh.folder / "old/bin"})
    old.install("python3", '[ "$1" = -V ] && echo Python 3.9.18')
    (old.bin / "sh").symlink_to(shutil.which("sh"))
    ssh.add_host("closed", AllowTcpForwarding="no")
    ssh.add_host("asks", AuthorizedKeysFile="none", PasswordAuthentication="yes")
    ssh.add_host("new", known=False)
    ssh.trust(ssh.add_host("changed", known=False), old.public_key)
    (ssh.add_host("locked").home / ".podlease").write_text("a file")
    ssh.add_host("bare")
    known_hosts = ssh.known_hosts.read_text()
    cures = [
        "old has Python 3.9.18, and podlease needs Python 3.11 or later",
        "closed has port forwarding switched off",
        "asks takes none of your keys and asks for a password",
        "new has a host key that your `ssh` does not know",
        "changed shows another host key",
        "locked does not let you write in",
        "bare has no `vllm`",
    ]

    settings = ssh.settings(home=tmp_path / "home", provider="ssh", hf_endpoint="http://127.0.0.1:9")
    async with open_context(settings) as context:

        async def plan(**job):
            return await plan_job(
                context, JobFile.of({"run": "true", **job}, "."), Inputs(None, 0, [], [], None), {}
            )

        finding = await check_hosts(context)
        with pytest.raises(InputError) as raised:
            (await plan(model="a/b")).require_offer()
        assert [offer.id for offer in (await plan()).ranking.accepted] == ["bare"]

    for cure in cures:
        assert cure in finding.message and cure in str(raised.value)
    assert isinstance(finding.error, InputError) and "bare has no GPU, Python 3." in finding.message
    assert ssh.known_hosts.read_text() == known_hosts
    assert ssh.hosts["new"].logins == ssh.hosts["changed"].logins == 0
    assert all(host.is_clean() for host in ssh.hosts.values())


async def test_a_host_that_hangs_is_named(ssh):
    async with ssh.provider(ssh_hosts="box", ssh_command="sh -c 'exec cat'") as provider:
        assert "Host box did not describe itself" in str((await provider.inspect_hosts(0.1))["box"])


async def test_a_missing_ssh_program_is_named(ssh):
    async with ssh.provider(ssh_hosts="box", ssh_command="no-such-ssh -v") as provider:
        assert "`no-such-ssh` does not run" in (await provider.offers())[0].unusable


def test_logind_is_read_with_its_drop_in_files(tmp_path):
    (tmp_path / "logind.conf").write_text("[Login]\n#KillUserProcesses=yes\n")
    assert not _kills_at_logout(tmp_path)
    (tmp_path / "logind.conf.d").mkdir()
    (tmp_path / "logind.conf.d/strict.conf").write_text("[Login]\nKillUserProcesses = yes\n")
    assert _kills_at_logout(tmp_path)


async def test_no_job_is_planned_without_hosts_even_if_another_provider_could_take_it(tmp_path):
    async with open_context(Settings(home=tmp_path, provider="local,ssh")) as context:
        with pytest.raises(InputError, match="needs PODLEASE_SSH_HOSTS"):
            await plan_job(context, JobFile.of({"run": "true"}, "."), Inputs(None, 0, [], [], None), {})
        with pytest.raises(InputError, match="needs PODLEASE_SSH_HOSTS"):
            await check_hosts(context)
