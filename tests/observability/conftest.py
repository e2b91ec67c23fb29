import pytest

from tests.support.scripted_model import ScriptedModel
from tests.support.web import web_server


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture
async def model_url():
    async with web_server(lambda _: ScriptedModel().app) as url:
        yield f"{url}/v1"
