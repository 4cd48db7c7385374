"""Every provider keeps the contract, with real processes for pods."""

import subprocess
import sys
from dataclasses import replace

import pytest
from support.emulator import settings_for
from support.vast import provider_for

from podlease.leasing.listing import SharedListing
from podlease.providers import CreateRefusedError, LocalProvider, RunPodProvider, VastProvider
from podlease.providers.vast import api
from podlease.providers.vast.gpu_names import VAST_NAME_OF
from podlease.settings import Settings
from podlease.testing import ProviderContract, serve, serve_vast
from podlease.testing.vast import Traps


def listing_quickly(provider):
    """The emulators have no rate limits here, so there is no need to wait."""
    provider.listing = SharedListing(provider.list_instances, 0.05)
    return provider


@pytest.fixture
def vast(monkeypatch):
    """The Vast.ai emulator without its limits on calls, which the provider then need not keep."""
    monkeypatch.setattr(api, "PACES", dict.fromkeys(api.PACES, (0, 1)))
    with serve_vast(traps=Traps(least_gaps={})) as emulator:
        yield emulator
        assert emulator.pods == []


class TestLocal(ProviderContract):
    @pytest.fixture(autouse=True)
    def _home(self, tmp_path):
        self.home = tmp_path

    def make_provider(self):
        return LocalProvider(Settings(home=self.home))

    def refused_offer(self, offer):
        (self.home / "pods").write_text("a file where the pods' folder belongs")
        return offer


class TestRunPod(ProviderContract):
    @pytest.fixture(autouse=True)
    def _emulator(self):
        with serve(limits={}) as self.emulator:
            self.account_key = self.emulator.api_key
            yield
            assert self.emulator.pods == []

    def make_provider(self):
        return listing_quickly(RunPodProvider(settings=settings_for(self.emulator)))


class TestVast(ProviderContract):
    @pytest.fixture(autouse=True)
    def _emulator(self, vast):
        self.emulator, self.account_key = vast, vast.api_key

    def make_provider(self):
        return listing_quickly(provider_for(self.emulator))


class OwnGpuNames(VastProvider):
    async def offers(self, **options):
        return [
            replace(each, gpu_type=VAST_NAME_OF[each.gpu_type]) for each in await super().offers(**options)
        ]


class OneIdForAll(VastProvider):
    async def offers(self, **options):
        return [replace(each, id="1") for each in await super().offers(**options)]


class ForgetsTheLease(VastProvider):
    async def list_instances(self):
        return [replace(pod, lease_id=None) for pod in await super().list_instances()]


class RentsAndRefuses(VastProvider):
    async def create(self, offer, request):
        await super().create((await self.offers())[0], request)
        raise CreateRefusedError("sold out")


class SendsItsKey(VastProvider):
    async def create(self, offer, request):
        return await super().create(offer, replace(request, env={**request.env, "HELPFUL": self._key}))

    def _check_env(self, env):
        pass


@pytest.mark.parametrize(
    ("adapter", "test", "complaint"),
    [
        (OwnGpuNames, "test_offers_have_unique_ids_and_canonical_gpu_names", "not a name in"),
        (OneIdForAll, "test_offers_have_unique_ids_and_canonical_gpu_names", "share an id"),
        (ForgetsTheLease, "test_a_listing_gives_back_the_lease_id", "lease_id=None"),
        (RentsAndRefuses, "test_a_refused_create_leaves_nothing", "made a pod"),
        (SendsItsKey, "test_the_accounts_key_is_not_in_the_pod", "in the pod's environment"),
    ],
)
def test_the_contract_fails_a_faulty_adapter_and_deletes_its_pods(vast, adapter, test, complaint):
    contract = ProviderContract()
    contract.account_key = vast.api_key
    contract.make_provider = lambda: listing_quickly(provider_for(vast, kind=adapter))
    with pytest.raises(AssertionError, match=complaint):
        getattr(contract, test)()


def test_the_contract_is_imported_without_pytest():
    program = "import sys; sys.modules['pytest'] = None; from podlease.testing import ProviderContract"
    subprocess.run([sys.executable, "-c", program], check=True)
