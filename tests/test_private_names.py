"""The private names of nats-py and mcp that we use. Run this before raising either's bound."""

import inspect
import re
from pathlib import Path

import httpx2
import pytest
from nats.aio.client import Client


def test_nats_py_has_the_hook_and_the_buffer_that_we_clear():
    client = Client()

    assert (client._pending, client._pending_data_size) == ([], 0)
    assert inspect.iscoroutinefunction(client._process_op_err)


def test_both_distributions_bound_nats_py_alike():
    root = Path(__file__).parents[1]
    projects = [root / "pyproject.toml", root / "sdks/python/pyproject.toml"]

    server, sdk = (re.findall(r'"nats-py.*?"', each.read_text()) for each in projects)

    assert sdk == server


@pytest.mark.slow
def test_mcp_chooses_a_token_by_the_request_extension_that_we_set():
    from mcp.client.oauth._httpx_auth import server_url_of
    from mcp.shared._httpx_utils import SERVER_URL_EXTENSION

    server = "https://example.com/mcp"
    extensions = {SERVER_URL_EXTENSION: server}
    upload = httpx2.Request("POST", "https://example.com/files", extensions=extensions)

    assert server_url_of(upload) == server
