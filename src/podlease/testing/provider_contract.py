"""The contract of a provider, as tests that an adapter's own test class inherits."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from podlease.errors import CommandError, JobError, NotFoundError
from podlease.jobs.tiers import DEFAULT_IMAGE
from podlease.leasing import boot_payload
from podlease.leasing.lease import Lease
from podlease.market.demand import bare_demand
from podlease.market.gpus.table import GPU_TYPES
from podlease.market.offer import Offer
from podlease.market.ranking import rank
from podlease.providers import CreateRefusedError, GPUInstance, GPUProvider, GPUProviderConfig, PodRequest

C = TypeVar("C", bound="ProviderContract")


def _with_provider(test: Callable[[C, GPUProvider], Coroutine[Any, Any, None]]) -> Callable[[C], None]:
    """Makes a plain method of an async one, so that any test runner can call it without a plugin."""

    async def run(self: C) -> None:
        async with self._open_provider() as provider, asyncio.timeout(self.patience_seconds):
            await test(self, provider)

    def method(self: C) -> None:
        asyncio.run(run(self))

    # Not `functools.wraps`: pytest would follow it, and take `provider` for a fixture.
    method.__name__, method.__doc__ = test.__name__, test.__doc__
    return method


@contextlib.contextmanager
def _raises(*expected: type[BaseException]) -> Iterator[list[Any]]:
    caught: list[Any] = []
    try:
        yield caught
    except expected as error:
        caught.append(error)
    assert caught, f"{' or '.join(each.__name__ for each in expected)} was not raised"


class ProviderContract:
    """What every provider promises. Inherit from it in a test class, and define `make_provider`.

    The tests rent pods, so point the provider at an emulator. Each test deletes the pods that it made.
    """

    # The pods that the tests ask for.
    gpu_type = "L40S"
    image = DEFAULT_IMAGE
    # The key that `make_provider` uses. A provider that declares a key must set it.
    account_key: str | None = None
    # The longest that one test may take.
    patience_seconds = 240.0

    def make_provider(self) -> GPUProvider:
        """A new instance of the provider under test."""
        raise NotImplementedError(f"{type(self).__name__} must define make_provider.")

    def refused_offer(self, offer: Offer) -> Offer:
        """An offer whose create the provider will refuse. By default it is one that does not exist."""
        return replace(offer, id="0", gpu_type="No Such GPU")

    @_with_provider
    async def test_offers_have_unique_ids_and_canonical_gpu_names(self, provider: GPUProvider) -> None:
        offers = await provider.offers()
        assert offers, "the provider has no offers"
        ids = [offer.id for offer in offers]
        assert len(set(ids)) == len(ids), f"offers share an id: {sorted(ids)}"
        for offer in offers:
            assert offer.provider == provider.name, f"{offer.id} names the provider {offer.provider!r}"
            assert 0 <= offer.price_per_hour < math.inf, f"{offer.id} costs {offer.price_per_hour}"
            # A measured offer has the name that the machine's own driver gives.
            assert offer.measured or offer.gpu_type in GPU_TYPES, (
                f"{offer.gpu_type!r} is not a name in podlease's GPU table"
            )

    @_with_provider
    async def test_a_listing_gives_back_the_lease_id(self, provider: GPUProvider) -> None:
        """The answer to a create can be lost, and then the lease id is the only way to find the pod."""
        request = self._request(provider, self.patience_seconds)
        made = await provider.create(await self._offer(provider), request)
        while (listed := await _find(provider, made.instance_id)) is None:
            await asyncio.sleep(provider.capabilities.listing_seconds)
        assert (listed.lease_id, listed.name) == (request.lease_id, request.name), f"it lists {listed}"
        assert await provider.delete(made.instance_id) is True, "delete denies a pod that is listed"

    @_with_provider
    async def test_a_refused_create_leaves_nothing(self, provider: GPUProvider) -> None:
        request = self._request(provider, self.patience_seconds)
        offer = self.refused_offer(await self._offer(provider))
        with _raises(CreateRefusedError, JobError):
            await provider.create(offer, request)
        assert not (await provider.listing.fresh()).of_lease(request.lease_id), "a refused create made a pod"

    @_with_provider
    async def test_a_pod_is_provisioned_runs_commands_and_is_terminated(self, provider: GPUProvider) -> None:
        pod = await provider.provision(self._config(env_vars={"GREETING": "it's $HOME, é"}, job_id=7))
        pod_id = pod.instance_id
        assert (pod.is_ready, pod.provider) == (True, provider.name), f"provision gave {pod}"
        status = await provider.get_status(pod_id)
        assert status.is_ready, f"get_status gave {status}"
        assert (status.name, status.lease_id) == (f"{provider.pod_prefix}-j7", pod.lease_id), str(status)

        output = await provider.execute_command(pod_id, 'echo "$GREETING" | tr i I')
        assert output == "It's $HOME, é\n", f"a variable arrived as {output!r}"
        output = await provider.execute_command(pod_id, ["echo", "a;  $b"])
        assert output == "a;  $b\n", f"an argument arrived as {output!r}"
        with _raises(CommandError) as caught:
            await provider.execute_command(pod_id, "echo sorry >&2; exit 3")
        assert caught[0].exit_code == 3 and "sorry" in str(caught[0]), f"a failure read {caught[0]}"

        await provider.terminate(pod_id)
        await provider.terminate(pod_id)
        gone = await provider.get_status(pod_id)
        assert (gone.status, gone.is_ready) == ("terminated", False), f"a deleted pod reads {gone}"
        assert await provider.delete(pod_id) is False, "delete claims a pod that is gone"
        with _raises(NotFoundError):
            await provider.execute_command(pod_id, "true")

    @_with_provider
    async def test_the_accounts_key_is_not_in_the_pod(self, provider: GPUProvider) -> None:
        key = self.account_key
        if provider.variables.key is None and key is None:
            return
        assert key, f"set account_key to the value of {provider.variables.key} that the provider uses"
        pod = await provider.provision(self._config())
        # The agent hides variables from commands, so its own environment is read too.
        seen = await provider.execute_command(pod.instance_id, "env; cat /proc/$PPID/environ || true")
        assert key not in seen, "the account's key is in the pod's environment"

    @_with_provider
    async def test_a_pod_deletes_itself_with_no_controller(self, provider: GPUProvider) -> None:
        offer = await self._offer(provider)
        request = self._request(provider, 1)
        made = await provider.create(offer, request)
        deadline = float(request.env["PODLEASE_DEADLINE"])
        while provider.world.now() < deadline or await _find(provider, made.instance_id) is not None:
            await asyncio.sleep(0.1)
        assert await provider.delete(made.instance_id) is False, "the pod is unlisted, but it still existed"

    @_with_provider
    async def test_a_provision_cancelled_as_the_pod_starts_leaves_nothing(
        self, provider: GPUProvider
    ) -> None:
        create, made = provider.create, list[GPUInstance]()

        async def cancel_and_create(offer: Offer, request: PodRequest) -> GPUInstance:
            provisioning.cancel()
            made.append(await create(offer, request))
            return made[0]

        provider.create = cancel_and_create  # type: ignore[method-assign]
        provisioning = asyncio.ensure_future(provider.provision(self._config()))
        await asyncio.wait([provisioning])
        assert provisioning.cancelled(), f"the cancel ended as {provisioning.exception()!r}"
        assert len(made) == 1, f"{len(made)} pods were made"
        assert await _find(provider, made[0].instance_id) is None, "the pod is still there"

    @contextlib.asynccontextmanager
    async def _open_provider(self) -> AsyncIterator[GPUProvider]:
        """The provider. Afterwards the pods of the test's own creates are deleted, and no others."""
        async with self.make_provider() as provider:
            create, leases, pods = provider.create, set[str](), set[str]()

            async def noted_create(offer: Offer, request: PodRequest) -> GPUInstance:
                leases.add(request.lease_id)
                pod = await create(offer, request)
                pods.add(pod.instance_id)
                return pod

            provider.create = noted_create  # type: ignore[method-assign]
            try:
                yield provider
            finally:
                for pod in await provider.list_instances():
                    if pod.instance_id in pods or pod.lease_id in leases:
                        await provider.delete(pod.instance_id)

    def _config(self, **more: Any) -> GPUProviderConfig:
        return GPUProviderConfig(self.gpu_type, self.image, timeout_seconds=self.patience_seconds, **more)

    async def _offer(self, provider: GPUProvider) -> Offer:
        config = self._config()
        demand = bare_demand(
            self.gpu_type,
            max_price=config.max_cost_per_hour_usd,
            cloud=config.cloud_type,
            image=self.image,
            count=1,
            rented=provider.capabilities.runs_image,
        )
        ranking = rank(await provider.offers(), demand)
        assert ranking.accepted, f"no offer fits {self.gpu_type!r}. Set gpu_type to one that the provider has"
        return ranking.first_choice

    def _request(self, provider: GPUProvider, seconds: float) -> PodRequest:
        """A request for a pod whose deadline is that many seconds away."""
        world, now = provider.world, provider.world.now()
        lease = Lease(world.token(), world.token(), provider.name, "", None, None, 0, {}, now, now + seconds)
        return PodRequest(
            name=f"{provider.pod_prefix}-j0",
            lease_id=lease.id,
            image=self.image,
            entrypoint=boot_payload.ENTRYPOINT,
            cmd=boot_payload.CMD,
            env=boot_payload.boot_env(lease, self.patience_seconds),
            disk_gb=50,
            registry=None,
            min_cuda=None,
            data_centers=(),
            token=lease.token,
        )


async def _find(provider: GPUProvider, pod_id: str) -> GPUInstance | None:
    pods = (await provider.listing.fresh()).pods
    return next((pod for pod in pods if pod.instance_id == pod_id and pod.status != "terminated"), None)
