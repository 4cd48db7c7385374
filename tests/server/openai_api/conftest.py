import pytest
from support.batch_api import batch_server


@pytest.fixture
async def server(settings):
    async with batch_server(settings) as running:
        yield running
