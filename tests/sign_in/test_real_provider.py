"""Against the npm package oidc-provider."""

import asyncio
import subprocess
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import httpx
import httpx2
import pytest
from filelock import FileLock
from mcp import Client
from mcp.client.auth import OAuthClientProvider
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata
from playwright.async_api import async_playwright, expect

from tests.sign_in.issuer import STAFF, people, post, status
from tests.support.calls import ask
from tests.support.languages import BUILD_SECONDS
from tests.support.programs import ROOT, free_port, program, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(BUILD_SECONDS)]
FOLDER = Path(__file__).with_name("provider")
RULES = [
    STAFF,
    {"when": {"scope": "agents"}, "grants": ["tool:by_access_token.*"]},
    {"when": {"email_domain": "example.com"}, "grants": ["tool:by_id_token.*"]},
]


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    found, _ = program("node"), program("npm")
    with FileLock(tmp_path_factory.getbasetemp().parent / "provider.lock"):
        subprocess.run(
            [program("make"), "-s", "tests/sign_in/provider/node_modules"], cwd=ROOT, check=True
        )
    return found


@pytest.fixture
async def site(node, unstarted, request, monkeypatch):
    """A server under the prefix that the test names, with its provider."""
    monkeypatch.setenv("OIDC_CLIENT_SECRET", "sesame")
    port, address, prefix = free_port(), f"127.0.0.1:{free_port()}", getattr(request, "param", "")
    unstarted.issuer, unstarted.base = f"http://localhost:{port}", f"http://{address}{prefix}"
    provider = await asyncio.create_subprocess_exec(
        node, FOLDER / "provider.js", str(port), unstarted.base, stdout=subprocess.PIPE
    )
    try:
        async for line in provider.stdout:
            if line == b"listening\n":
                break
        table = {"issuer": unstarted.issuer, "audience": f"{unstarted.base}/mcp", "rules": RULES}
        table |= {"client_id": "console", "scopes": ["agents"], "console_session": "8h"}
        public_url = unstarted.base if prefix else ""
        yield await unstarted.set(oidc=table, http=address, public_url=public_url).start()
    finally:
        provider.kill()
        await provider.wait()


@pytest.fixture
async def web():
    async with httpx.AsyncClient(trust_env=False) as client:
        yield client


async def log_in(web, url):
    """Follows the provider's pages as Ada, and gives the address that it sends her back to."""
    provider = urlsplit(url).netloc
    while urlsplit(url).netloc == provider:
        reply = await web.get(f"{url}?user=ada" if "/login/" in url else url)
        url = str(reply.url.join(reply.headers["location"]))
    return url


async def test_expired_wrong_audience_and_rotated_tokens(site, web):
    async def token(resource=f"{site.base}/mcp", seconds=600):
        reply = await web.post(
            f"{site.issuer}/token",
            data={"grant_type": "client_credentials", "resource": resource, "scope": "agents"},
            headers={"x-seconds": str(seconds)},
            auth=("robot", "sesame"),
        )
        return reply.json()["access_token"]

    async def has_expired():
        return "expired" in (await post(site, brief)).text

    first, brief = await token(), await token(seconds=1)
    assert await status(site, first) == 200
    assert "audience" in (await post(site, await token("https://other.example"))).text
    await until(has_expired)

    await web.post(f"{site.issuer}/rotate?keep=1")
    second = await token()
    assert [await status(site, each) for each in (second, first)] == [200, 200]
    await web.post(f"{site.issuer}/rotate?keep=1")
    assert [await status(site, each) for each in (await token(), second, first)] == [200, 200, 401]


@pytest.mark.parametrize("site", ["/ai"], indirect=True)
async def test_signing_in_with_a_browser(site):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"))
        page = await browser.new_page()
        await page.goto(asked := f"{site.base}/console/memory?space=user%2Fada")
        await page.get_by_role("link", name="Sign in with localhost").click()
        await page.get_by_label("User").fill("ada")
        await page.keyboard.press("Enter")

        await page.wait_for_url(asked)
        await expect(page.locator(".account summary")).to_have_text(
            "person/ada@example.com in user/ada"
        )
        await ask(site.server.mesh, "KeyService/RevokeKey", key="person/ada@example.com")
        await page.reload()
        await page.get_by_role("link", name="Sign in with localhost").click()
        await expect(page.get_by_role("alert")).to_contain_text("has been revoked", timeout=30_000)
        await browser.close()


async def test_a_callback_must_belong_to_its_attempt(site, web):
    async def begin():
        return (await web.get(f"{site.base}/console/sign-in/provider")).headers["location"]

    earlier = await log_in(web, await begin())
    url = httpx.URL(await begin())
    assert "Start again" in (await web.get(earlier)).text
    with_our_state = httpx.URL(earlier).copy_set_param("state", url.params["state"])
    assert "refused the sign-in" in (await web.get(with_our_state)).text
    other_nonce = httpx.URL(await begin()).copy_set_param("nonce", "other")
    assert "another sign-in" in (await web.get(await log_in(web, str(other_nonce)))).text
    assert await people(site) == {}

    back = await log_in(web, await begin())
    await site.restart()  # As if another server took the callback.
    assert "You are signed in" in (await web.get(back)).text
    assert "person/ada" in (await web.get(f"{site.base}/console/memory")).text


@pytest.mark.parametrize("site", ["", "/ai"], indirect=True)
async def test_the_official_mcp_client_finds_the_provider(site, web):
    answer = {}

    async def nothing(*_):
        return None

    async def redirect(url):
        answer.update(parse_qsl(urlsplit(await log_in(web, url)).query))

    async def callback():
        return AuthorizationCodeResult(**answer)

    methods = "get_tokens", "set_tokens", "get_client_info", "set_client_info"
    storage = SimpleNamespace(**dict.fromkeys(methods, nothing))
    metadata = OAuthClientMetadata(redirect_uris=[f"{site.base}/unused"])
    auth = OAuthClientProvider(f"{site.base}/mcp", metadata, storage, redirect, callback)
    async with (
        httpx2.AsyncClient(auth=auth, trust_env=False) as http,
        Client(streamable_http_client(f"{site.base}/mcp", http_client=http)) as client,
    ):
        assert not (await client.call_tool("save_memory", {"content": "tea"})).is_error
    assert list(await people(site)) == ["person/ada"]

    # An ID token has no scope, which must not take away what the access token gave.
    begun = await web.get(f"{site.base}/console/sign-in/provider")
    await web.get(await log_in(web, begun.headers["location"]))
    grants = (await people(site))["person/ada"].grants
    assert grants[-2:] == ["tool:by_access_token.*", "tool:by_id_token.*"]
