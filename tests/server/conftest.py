import pytest
from support.hub import StandInHub
from support.server import idle_server

from podlease.settings import Settings
from podlease.testing import serve


@pytest.fixture(scope="package")
def hub():
    with StandInHub() as standing_in:
        yield standing_in


@pytest.fixture(scope="package")
def catalog():
    """An emulator to take offers from. The idle service never rents from it."""
    with serve(limits={}) as served:
        yield served


@pytest.fixture(scope="package")
def settings_in(hub, catalog):
    """Gives the settings of a server that keeps its files in a folder."""
    return lambda folder: Settings(
        **{name.lower(): value for name, value in catalog.env.items() if name.startswith("RUNPOD_")},
        home=folder / "server",
        cache=folder / "cache",
        provider="runpod",
        hf_endpoint=hub.url,
        hf_token=hub.token,
    )


@pytest.fixture
def settings(tmp_path, settings_in):
    return settings_in(tmp_path)


@pytest.fixture
def api(settings):
    with idle_server(settings) as server:
        yield server
