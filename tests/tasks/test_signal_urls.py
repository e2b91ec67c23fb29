"""A system with no key sends a task one kind of signal, by a POST to a secret URL."""

import json
import logging
import secrets

import httpx
import pytest

import hailwire as hw
from hailwire.services.tasks.waiting import signals
from hailwire.testing import local_mesh
from tests.support.calls import ask
from tests.support.journals import agent_of, journal, parked, prompt_of
from tests.support.programs import until

only_sqlite = pytest.mark.parametrize("backend", ["sqlite"])
FORM = "application/x-www-form-urlencoded"


@pytest.fixture
async def http():
    async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
        yield client


async def collect(task):
    await task.receive("never")


@pytest.fixture
async def run(hailwire, mesh):
    await hailwire.run(agent_of(collect))
    return await mesh.start("a")


async def signals_of(run):
    await run.cancel()
    entries = [each.entry for each in await journal(run) if each.kind == "signaled"]
    return [json.loads(each.payload.json) for each in entries]


async def test_a_post_is_an_untrusted_signal_that_approves_nothing(hailwire, mesh, http, caplog):
    caplog.set_level(logging.DEBUG, "hailwire")
    caplog.set_level(logging.DEBUG, "uvicorn")

    async def work(task):
        await task.approval("ship", {"url": await task.signal_url("paid")})
        return await task.receive("paid")

    await hailwire.run(agent_of(work))
    prompt = await prompt_of(run := await mesh.start("a"))
    url = await run.signal_url("paid")
    assert url.startswith(hailwire.http_url)
    assert url in prompt.arguments_json

    sent = await http.post(url, content=b'{"id": 12345678901234567890}')

    assert (sent.status_code, sent.json()) == (200, {"isRepeat": False})
    assert await prompt_of(run) == prompt
    assert (await run.get()).is_untrusted
    await run.approve(prompt.id)
    assert (await run.result()).value == '{"id": 12345678901234567890}'
    assert [e.entry.actor for e in await journal(run) if e.kind == "signaled"] == ["signal URL"]
    assert "GetSignalUrl" in caplog.text
    assert url[-40:] not in caplog.text


@only_sqlite
async def test_bodies_become_data(run, http):
    url = await run.signal_url("paid")
    bodies = [
        ("application/json", b'{"id": 12345678901234567890}', {"id": 12345678901234567890}),
        ("Application/CloudEvents+JSON; charset=UTF-8", '\ufeff["é"]'.encode(), ["é"]),
        ("application/json", b"", None),
        (FORM, b"to=a+b&tag=1&tag=%C3%A9&empty=", {"to": "a b", "tag": ["1", "é"], "empty": ""}),
        (FORM, b"name=Jos%E9", {"name": "José"}),
        (FORM, b'{"sent": "by curl -d"}', {"sent": "by curl -d"}),
        ("text/plain", b"[1]", "[1]"),
        ("text/xml; charset=iso-8859-2", "<a>ł</a>".encode("iso-8859-2"), "<a>ł</a>"),
    ]
    for media_type, body, _ in bodies:
        (
            await http.post(url, content=body, headers={"content-type": media_type})
        ).raise_for_status()
    await http.post(url, data={"from": "Zoë"}, files={"scan": ("a.png", b"\x89PNG", "image/png")})

    scan = {"name": "a.png", "media_type": "image/png", "base64": "iVBORw=="}
    assert await signals_of(run) == [*(data for *_, data in bodies), {"from": "Zoë", "scan": scan}]


@only_sqlite
async def test_what_no_retry_can_mend_is_refused_and_changes_nothing(run, mesh, http):
    url, other = await run.signal_url("paid"), await mesh.start("a")
    multipart = "multipart/form-data; boundary=b"
    for status, media_type, body in [
        (400, "application/json", b"{"),
        (400, "application/json", b"[" * 300 + b"]" * 300),
        (400, FORM, b"a=1&" * 2000),
        (400, multipart, b'--b\r\ncontent-disposition: form-data; name="a"\r\n\r\ncut sho'),
        (400, multipart, b"nonsense --b--"),
        (413, "text/plain", b"x" * (2**20 + 1)),
        (413, "text/plain", b"\0" * 2**20),  # Six times that as JSON.
        (413, "application/json", b"[" + b"1," * 60_000 + b"1]"),
        (415, "image/png", b"\x89PNG"),
        (415, "text/plain; charset=punycode", b"x"),
    ]:
        response = await http.post(url, content=body, headers={"content-type": media_type})
        assert response.status_code == status, (media_type, body[:20])
    assert (await http.post(url, headers={"content-encoding": "gzip"})).status_code == 415
    assert (await http.post(url, params={"id": "x" * 201})).status_code == 400
    for method in ("GET", "HEAD", "PUT"):
        assert (await http.request(method, url)).status_code == 405
    changed = url.replace("paid", "never"), url.replace(run.id, other.id), url[:-1], url + "é"
    for wrong in changed:
        assert (await http.post(wrong)).status_code == 404

    assert not (await run.get()).is_untrusted
    assert await signals_of(run) == await signals_of(other) == []


@only_sqlite
async def test_a_repeat_is_acknowledged_until_the_task_is_deleted(run, mesh, http):
    url = await run.signal_url("paid")
    ways = {"headers": {"Idempotency-Key": "1"}}, {"headers": {"webhook-id": "2"}}
    ways += ({"params": {"id": "3"}},)
    sent = [await http.post(url, json=n, **way) for n, way in enumerate(ways * 2)]

    assert [each.json()["isRepeat"] for each in sent] == [False] * 3 + [True] * 3
    assert await signals_of(run) == [0, 1, 2]
    assert (await http.post(url, **ways[0])).status_code == 200
    assert (await http.post(url)).status_code == 410
    await ask(mesh, "TaskService/DeleteTask", id=run.id)
    assert (await http.post(url, **ways[0])).status_code == 410


@only_sqlite
async def test_a_sender_is_told_to_come_back_when_there_is_no_room(
    hailwire, run, http, monkeypatch
):
    url, disk = await run.signal_url("paid"), hailwire.server.services.items.store.disk
    monkeypatch.setattr(signals, "MAX_BUFFERED", 1)
    await parked(run)
    with monkeypatch.context() as full:
        full.setattr(disk, "_free_bytes", lambda: 0)
        disk.measure()
        refused = [await http.post(url, json=0)]
    await http.post(url, json=1)
    refused.append(await http.post(url, json=2))

    assert [(each.status_code, "retry-after" in each.headers) for each in refused] == [
        (429, True)
    ] * 2
    assert await signals_of(run) == [1]


@only_sqlite
async def test_it_outlasts_restarts_and_rotations_but_not_revocation(unstarted, http):
    urls = {}

    async def work(task):
        urls[task.id] = await task.signal_url("next")
        return task.restart(await task.receive("next"))

    old, new = secrets.token_hex(32), secrets.token_hex(32)
    hailwire = await unstarted.set(server_key=old).start(agent_of(work))
    shop = await hailwire.connect_as(["task:a"], ["shop"], name="shop")
    first = await shop.start("a")
    url = await first.signal_url("next")
    assert (await http.post(url, json=1)).status_code == 200
    await ask(hailwire.server.mesh, "KeyService/RotateKey", key="shop")
    for keys in f"{new},{old}", new:
        await hailwire.stop()
        await hailwire.set(server_key=keys).start(agent_of(work))
    owner = hailwire.server.mesh
    assert (await http.post(url, json=2)).status_code == 200
    await until(lambda: len(urls) == 3)
    await ask(owner.space("shop"), "TaskService/DeleteTask", id=first.id)
    assert (await http.post(url, json=3)).status_code == 200
    assert set(urls.values()) == {url}

    await ask(owner, "KeyService/RevokeKey", key="shop")

    assert (await http.post(url, json=4)).status_code == 410


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sqlite", "two-servers"], indirect=True)
async def test_a_rotation_withdraws_one_names_urls_for_good(hailwire, mesh, http):
    async def work(task):
        return task.restart(await task.receive("next"))

    await hailwire.run(agent_of(work))
    await parked(run := await mesh.start("a"))
    leaked, other = await run.signal_url("next"), await run.signal_url("other")

    new = await run.signal_url("next", rotate=True)

    assert [(await http.post(e, json="x")).status_code for e in (leaked, new)] == [410, 200]

    async def successor():
        return (await ask(mesh, "TaskService/ListTasks")).tasks[1:]

    await until(successor)
    assert await run.signal_url("next") == new
    newest = await run.signal_url("next", rotate=True)
    statuses = [(await http.post(e, json="x")).status_code for e in (leaked, new, other, newest)]
    assert statuses == [410, 410, 200, 200]


@pytest.mark.slow
@only_sqlite
async def test_an_overseers_url_ends_with_its_key(hailwire, run, http):
    overseer = await hailwire.connect_as(["task:a", "oversee:a"], name="auditor")
    theirs, own = await overseer.task(run.id).signal_url("paid"), await run.signal_url("paid")
    assert (await http.post(theirs)).status_code == 200

    await ask(hailwire.server.mesh, "KeyService/RevokeKey", key="auditor")

    tried = theirs, theirs.partition("--")[0], own
    assert [(await http.post(each)).status_code for each in tried] == [410, 404, 200]


@only_sqlite
async def test_a_child_with_few_tools_has_one_under_the_public_url(unstarted, http):
    agent, urls = hw.Agent("a"), []

    @agent.task
    async def parent(task):
        return await task.delegate("a.child", allowance=hw.Allowance(tools=[]))

    @agent.task
    async def child(task):
        async def subscribe():
            urls.append(await task.signal_url(".."))

        await task.step("subscribe", subscribe)
        return await task.receive("..")

    hailwire = await unstarted.set(public_url="https://example.com/hw/").start(agent)
    run = await (await hailwire.connect_as(["task:a"])).start("a.parent")
    [url] = await until(lambda: urls)

    assert url.startswith("https://example.com/hw/signals/")
    await http.post(url.replace("https://example.com", hailwire.http_url), json="hello")
    assert (await run.result()).value == "hello"
    assert (await run.get()).is_untrusted


async def test_a_handler_under_test_gets_one_that_leads_nowhere():
    async def work(task):
        return await task.signal_url("paid")

    async with local_mesh(agent_of(work)) as mesh:
        result = await (await mesh.start("a")).result()

    assert result.text.startswith("http://hailwire.invalid/signals/")
