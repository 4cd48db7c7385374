"""An outside Temporal is reached over TLS, with an API key or a client certificate."""

import pytest
import trustme
from support.temporal import shared_temporal
from support.tls_temporal import Gateway

from podlease.context import open_context
from podlease.doctor.services import check_temporal
from podlease.errors import InputError
from podlease.runners.temporal.client import Temporal
from podlease.runners.temporal.login import Login
from podlease.settings import Settings

KEY = "the-temporal-key"


async def doctor_says(folder, **settings):
    async with open_context(Settings(home=folder, **settings)) as context:
        finding = await check_temporal(context, has_workers=False)
    return finding.status, finding.message


async def test_a_job_runs_through_a_gateway_that_wants_tls_and_a_key(cluster, tmp_path):
    async with Gateway(shared_temporal().address, tmp_path, key=KEY) as gateway:
        cluster.settings |= {
            "temporal_address": gateway.address,
            "temporal_api_key": KEY,
            "temporal_tls_server_ca_cert_path": gateway.authority,
        }
        await cluster.start(workers=1)
        job = await cluster.ended(await cluster.submit("true"))
        async with cluster.runner.temporal.calling() as client:
            await client.get_schedule_handle(cluster.runner.temporal.schedule_id).delete()
        await cluster.aclose()
    assert (job.status, cluster.rentals.pods) == ("completed", [])
    assert {"StartWorkflowExecution", "PollActivityTaskQueue", "CreateSchedule"} <= gateway.calls


async def test_each_way_to_be_turned_away_is_named(tmp_path):
    async with Gateway(shared_temporal().address, tmp_path, key=KEY) as gateway:
        trusting = {"temporal_tls_server_ca_cert_path": gateway.authority}
        cases = [
            ("TEMPORAL_API_KEY", trusting | {"temporal_api_key": "hidden"}),
            ("TEMPORAL_API_KEY", trusting),
            ("TEMPORAL_TLS_SERVER_CA_CERT_PATH", {"temporal_api_key": KEY}),
            ("TEMPORAL_TLS=true", {}),
        ]
        for advice, settings in cases:
            status, message = await doctor_says(tmp_path, temporal_address=gateway.address, **settings)
            assert status == "failed"
            assert advice in message
            assert "hidden" not in message
    assert gateway.calls == set()


async def test_a_client_certificate_is_shown_to_a_temporal_that_asks_for_one(tmp_path):
    async with Gateway(shared_temporal().address, tmp_path, asks_for_certificate=True) as gateway:
        gateway.authority.write_text(
            gateway.authority.read_text(), "utf-8-sig", newline="\r\n"
        )  # as on Windows
        settings = {
            "temporal_address": gateway.address,
            "temporal_tls_server_ca_cert_path": gateway.authority,
        }
        assert (await doctor_says(tmp_path, **settings))[0] == "failed"
        settings["temporal_tls_client_cert_path"] = gateway.certificate
        settings["temporal_tls_client_key_path"] = gateway.private_key
        assert (await doctor_says(tmp_path, **settings))[0] == "ok"


async def test_a_key_is_sent_in_the_clear_only_where_the_settings_say_so(tmp_path):
    plain = {"temporal_address": shared_temporal().address, "temporal_api_key": KEY}
    status, message = await doctor_says(tmp_path, **plain)
    assert (status, "TEMPORAL_TLS=false" in message) == ("failed", True)
    assert (await doctor_says(tmp_path, **plain, temporal_tls=False))[0] == "ok"


async def test_the_embedded_temporal_ignores_a_key_that_is_set_for_other_programs(tmp_path):
    async with open_context(Settings(home=tmp_path, temporal_api_key=KEY, temporal_tls=True)) as context:
        assert (await Temporal(context, shared_temporal().address).check()).api_key is None


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"server_ca_cert": "absent"}, "TEMPORAL_TLS_SERVER_CA_CERT_PATH: can't read .*absent"),
        ({"server_ca_cert": "key"}, "holds no PEM certificate"),
        ({"client_cert": "certificate"}, "Set both of"),
        ({"client_cert": "certificate", "client_key": "other-key"}, "a PEM certificate and its own key"),
    ],
)
def test_files_that_cannot_work_are_refused_at_the_start(tmp_path, files, message):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "certificate")
    authority.private_key_pem.write_to_path(tmp_path / "key")
    trustme.CA().private_key_pem.write_to_path(tmp_path / "other-key")
    paths = {f"temporal_tls_{setting}_path": tmp_path / name for setting, name in files.items()}
    with pytest.raises(InputError, match=message):
        Login.of(Settings(**paths))
    with pytest.raises(InputError, match="but TEMPORAL_TLS is false"):
        Login.of(Settings(**paths, temporal_tls=False))
