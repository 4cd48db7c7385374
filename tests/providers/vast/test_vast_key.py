"""The key that Vast's own client has saved."""

import httpx
import pytest

from podlease.errors import InputError
from podlease.providers import VastProvider
from podlease.providers.registry import provider_keys
from podlease.providers.vast.key import REAL_API
from podlease.settings import Settings
from podlease.world import World


@pytest.fixture
def new_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".vast_api_key").write_text("older\n")
    (tmp_path / ".config/vastai").mkdir(parents=True)
    return tmp_path / ".config/vastai/vast_api_key"


@pytest.mark.parametrize(
    ("given", "saved", "used"),
    [
        ("given", b"saved", "given"),
        (None, b"saved\r\n", "saved"),
        (None, b"", "older"),
        (None, b"x" * 5000, "older"),
    ],
    ids=["given", "saved", "empty", "no key"],
)
async def test_the_key_comes_from_the_variable_or_else_from_vasts_files(new_file, given, saved, used):
    def answer(request):
        assert request.headers["Authorization"] == f"Bearer {used}"
        return httpx.Response(200, json={"instances": []})

    new_file.write_bytes(saved)
    settings = Settings(vast_url=REAL_API, vast_api_key=given)
    async with VastProvider(
        settings=settings, world=World(transport=httpx.MockTransport(answer))
    ) as provider:
        assert await provider.list_instances() == []
    assert provider_keys(settings)["VAST_API_KEY"] == used  # So logs mask it, and no job may carry it.
    assert VastProvider.is_configured(settings) == (given is not None)


def test_a_saved_key_goes_to_no_other_address_than_vasts(new_file):
    with pytest.raises(InputError, match="needs an API key"):
        VastProvider(settings=Settings())  # Tests always have a VAST_URL of their own.
