"""A person's key, and the work that runs under it."""

import asyncio
import logging
import secrets
import time
from contextlib import suppress

import pytest

import hailwire as hw
from hailwire.server import backups
from hailwire.v1.key_pb2 import Pass
from tests.sign_in.issuer import STAFF, people, post, status, until_refused
from tests.support.calls import ask
from tests.support.installation import Installation
from tests.support.programs import until

pytestmark = pytest.mark.slow
TEAM = {
    "when": {"groups": "team"},
    "grants": [*STAFF["grants"], "method:KeyService/*", "agent:a"],
    "spaces": ["team"],
}
BOTH = ["staff", "team"]

desk = hw.Agent("desk")


@desk.task
async def note(task):
    await task.receive("go")
    await task.call("save_memory", content="tea")
    return "saved"


async def start_note(site, token, space="", **more):
    message = {"role": "ROLE_USER", "parts": [{"text": "x"}]}
    request = {"agent": "desk", "message": message, **more}
    reply = await post(site, token, "TaskService/StartTask", space, **request)
    return site.server.mesh.space(reply.json()["task"]["space"]).task(reply.json()["task"]["id"])


async def finish(task):
    with suppress(hw.FailedPrecondition):  # It has failed already, and its result says why.
        await task.signal("go")
    return (await task.result()).value


@pytest.mark.parametrize("backend", ["sqlite", "two-servers"], indirect=True)
async def test_a_revoked_person_stays_out_until_readmitted(unstarted, issuer, caplog):
    site = await unstarted.set(oidc=issuer.table()).start(desk)
    owner, token = site.server.mesh, issuer.token()
    assert {*await asyncio.gather(*(status(site, issuer.token()) for _ in range(4)))} == {200}
    task = await start_note(site, token)
    with caplog.at_level(logging.INFO, "hailwire.audit"):
        await post(site, token, "MemoryService/DeleteMemory", id="1")
    assert '"caller": "person/ada"' in caplog.text

    await ask(owner, "KeyService/RevokeKey", key="person/ada")
    assert [await status(site, each) for each in (token, issuer.token())] == [401, 401]

    await ask(owner, "KeyService/ReadmitPerson", key="person/ada")
    assert await status(site, issuer.token()) == 200
    with pytest.raises(hw.Error, match="revoked"):
        await finish(task)
    with pytest.raises(hw.NotFound):
        await ask(owner, "KeyService/ReadmitPerson", key="person/ada")


async def test_tasks_outlive_a_token_and_an_expiring_key(unstarted, issuer):
    site = await unstarted.set(oidc=issuer.table()).start(desk)
    await post(site, issuer.token())
    made = await ask(
        site.server.mesh, "KeyService/CreateKey", name="k", grants=["*"], ttl_seconds=3
    )
    token, mesh = issuer.token(exp=time.time() + 3), await site.connect(made.secret)
    child = await ask(mesh, "KeyService/CreateKey", name="child", grants=["*"], ttl_seconds=600)
    agent = await ask(mesh, "KeyService/CreateAgentKey", agent="a")
    rotated = await ask(mesh, "KeyService/RotateKey", key="k")
    tasks = [await start_note(site, each) for each in (token, made.secret, token, child.secret)]
    assert child.key.expire_time == agent.key.expire_time == made.key.expire_time
    issued = await ask(mesh, "KeyService/IssuePass")
    assert (
        Pass.FromString(issued.signed_pass.body).expire_time.seconds == made.key.expire_time.seconds
    )

    with pytest.raises(hw.Unauthenticated, match="expired"):
        await ask(mesh, "InboxService/WatchInbox", follows=True)
    for each in (token, made.secret, rotated.secret, child.secret, agent.secret):
        await until_refused(site, each)
    assert [await finish(each) for each in tasks[:2]] == ["saved", "saved"]

    await site.stop()
    await site.start(desk)
    assert "expired" in (await post(site, child.secret)).text
    for space, task in zip(("user/ada", "default"), tasks[2:], strict=True):
        assert await finish(site.server.mesh.space(space).task(task.id)) == "saved"


@pytest.mark.parametrize("backend", ["sqlite", "two-servers"], indirect=True)
async def test_lost_groups_narrow_older_tokens_and_parked_work(unstarted, issuer):
    site = await unstarted.set(oidc=issuer.table(TEAM)).start(desk)
    narrow, wide = issuer.token(), issuer.token(groups=BOTH)
    ours, own = await start_note(site, wide, "team"), await start_note(site, wide)
    team = (await site.connect(wide)).space("team")
    made = await ask(
        team, "KeyService/CreateKey", name="k", grants=STAFF["grants"], spaces=["team"]
    )
    plan = {"name": "s", "agent": "desk", "description": "x", "cron": "0 0 1 1 *"}
    await ask(team, "ScheduleService/SaveSchedule", **plan)
    assert await status(site, made.secret) == 200
    assert await status(site, narrow, space="team") == 403
    assert await status(site, wide, space="team") == 200

    await post(site, issuer.token())
    assert [await status(site, each, space="team") for each in (wide, made.secret)] == [403, 403]
    assert await finish(own) == "saved"
    with pytest.raises(hw.Error, match="may not use the space"):
        await finish(ours)
    with pytest.raises(hw.Error, match="may not use the space"):
        await ask(site.server.mesh.space("team"), "ScheduleService/RunSchedule", name="s")


@pytest.mark.parametrize("backend", ["sqlite", "two-servers"], indirect=True)
async def test_a_lost_group_narrows_running_tasks(unstarted, issuer):
    busy, started, go = hw.Agent("desk"), set(), asyncio.Event()

    @busy.task
    async def work(task):
        started.add(task.id)
        await go.wait()
        await task.call("save_memory", content="tea")

    site = await unstarted.set(oidc=issuer.table(TEAM)).start(busy)
    wide = issuer.token(groups=BOTH)
    # The id chooses the partition, so some starts are forwarded to the other server.
    tasks = [await start_note(site, wide, "team", requestId=f"r{n}") for n in range(8)]
    await until(lambda: len(started) == len(tasks))

    await post(site, issuer.token())
    go.set()

    for task in tasks:
        with pytest.raises(hw.Error, match="may not use the space"):
            await task.result()


async def test_a_name_is_never_another_persons(hailwire, issuer):
    async def name_of(subject, **claims):
        await post(hailwire, issuer.token(subject, **claims))
        return next(
            n for n, key in (await people(hailwire)).items() if key.person.subject == subject
        )

    address = {"email": "a_b@example.com", "email_verified": True}
    assert await name_of("1", preferred_username="a_b@example.com") != "person/a_b@example.com"
    assert await name_of("2", **address | {"email": "a+b@example.com"}) != "person/a_b@example.com"
    assert await name_of("3", **address) == "person/a_b@example.com"

    assert await name_of("ada") == "person/ada"
    await ask(hailwire.server.mesh, "KeyService/RevokeKey", key="person/ada")
    assert await name_of("4", preferred_username="ada") != "person/ada"
    await ask(hailwire.server.mesh, "KeyService/ReadmitPerson", key="person/ada")
    assert await name_of("5", preferred_username="ada") != "person/ada"
    assert await name_of("ada") == "person/ada"


async def test_a_rule_on_another_claim_applies_to_the_token_in_use(unstarted, issuer):
    site = await unstarted.set(oidc=issuer.table()).start()
    token = issuer.token(roles=["lead"])
    await post(site, token)

    await site.set(oidc=issuer.table(rules=[STAFF | {"when": {"roles": "lead"}}])).restart()

    assert await status(site, token) == 200


async def test_of_two_tokens_from_one_second_the_narrower_counts(hailwire, issuer):
    now = int(time.time())
    wide, narrow = issuer.token(iat=now), issuer.token(iat=now, groups=None)
    assert [await status(hailwire, each) for each in (wide, narrow, wide)] == [200, 403, 403]


async def test_work_goes_on_through_a_start_without_the_table(unstarted, issuer):
    site = await unstarted.set(oidc=issuer.table()).start(desk)
    woken, left = [await start_note(site, issuer.token()) for _ in range(2)]

    await site.stop()
    await site.set(oidc={}).start(desk)
    assert await finish(site.server.mesh.space("user/ada").task(woken.id)) == "saved"

    await site.stop()
    await site.set(oidc=issuer.table()).start(desk)
    assert await finish(site.server.mesh.space("user/ada").task(left.id)) == "saved"


async def test_a_revocation_stops_a_persons_schedules(unstarted, issuer):
    site = await unstarted.set(oidc=issuer.table()).start(desk)
    plan = {"name": "s", "agent": "desk", "description": "x", "cron": "0 0 1 1 *"}
    await ask(await site.connect(issuer.token()), "ScheduleService/SaveSchedule", **plan)

    await ask(site.server.mesh, "KeyService/RevokeKey", key="person/ada")

    with pytest.raises(hw.Error, match="revoked"):
        await ask(site.server.mesh.space("user/ada"), "ScheduleService/RunSchedule", name="s")


async def test_schedules_pause_when_a_key_expires_or_a_person_stays_away(unstarted, issuer):
    site = await unstarted.set(oidc=issuer.table()).start(desk)
    owner = site.server.mesh.space("user/ada")
    plan = {"agent": "desk", "description": "x", "cron": "0 0 1 1 *"}
    old = await site.connect(issuer.token(iat=int(time.time()) - 31 * 86_400))
    await ask(old, "ScheduleService/SaveSchedule", name="s", **plan | {"cron": "* * * * * *"})

    async def paused():
        listed = await ask(owner, "ScheduleService/ListSchedules", name="s")
        return [each.fault for each in listed.schedules if each.is_paused]

    assert "has not signed in since" in (await until(paused))[0]
    await post(site, issuer.token())
    await ask(owner, "ScheduleService/RunSchedule", name="s")

    request = {"name": "k", "grants": ["*"], "spaces": ["user/ada"], "ttl_seconds": 4}
    made = await ask(owner, "KeyService/CreateKey", **request)
    saved = await post(site, made.secret, "ScheduleService/SaveSchedule", name="k", **plan)
    saved.raise_for_status()
    await until_refused(site, made.secret)
    with pytest.raises(hw.FailedPrecondition, match="'k' has expired"):
        await ask(owner, "ScheduleService/RunSchedule", name="k")


@pytest.mark.parametrize("backend", ["sqlite", "two-servers"], indirect=True)
async def test_a_rules_grants_hold_only_in_its_own_spaces(unstarted, issuer):
    reading = ["method:MemoryService/ListMemories", "task:desk", "method:KeyService/*"]
    writers = {"when": {"groups": "writers"}, "grants": ["method:MemoryService/SaveMemory"]}
    site = await unstarted.set(oidc=issuer.table(TEAM | {"grants": reading}, writers)).start(desk)
    token = issuer.token(groups=BOTH)
    request = {"name": "k", "grants": STAFF["grants"], "spaces": ["user/ada", "team"]}
    made = await ask(await site.connect(token), "KeyService/CreateKey", **request)
    saving = {"method": "MemoryService/SaveMemory", "content": "tea"}

    for each in token, made.secret:
        assert await status(site, each, space="team") == 200
        assert [await status(site, each, space=s, **saving) for s in request["spaces"]] == [
            200,
            403,
        ]
    with pytest.raises(hw.Error, match="lacks the grant"):
        await finish(await start_note(site, token, "team"))

    await post(site, issuer.token(groups=[*BOTH, "writers"]))
    assert await status(site, made.secret, space="team", **saving) == 200


async def test_a_list_of_all_spaces_oversees_only_where_a_rule_says(unstarted, issuer):
    own = STAFF | {"grants": ["oversee:desk"]}
    site = await unstarted.set(oidc=issuer.table(own, TEAM)).start(desk)
    seen, _ = [await site.server.mesh.space(each).start("desk") for each in ("user/ada", "team")]

    mesh = await site.connect(issuer.token(groups=BOTH))

    listed = await ask(mesh, "TaskService/ListTasks", all_spaces=True)
    assert [each.id for each in listed.tasks] == [seen.id]


async def test_a_persons_agent_leaves_a_space_that_they_lose(unstarted, issuer):
    runs = {"everyone": True, "grants": ["agent:a"]}
    site, agent = await unstarted.set(oidc=issuer.table(TEAM, runs)).start(), hw.Agent("a")

    @agent.tool
    async def ping() -> str:
        """Answers."""
        return "pong"

    async def answers(space):
        with suppress(hw.Unavailable, hw.NotFound):
            return await site.server.mesh.space(space).call("a.ping")

    await site.run(agent, await site.connect(issuer.token(groups=BOTH)))
    assert await answers("team")

    await post(site, issuer.token())
    await until(lambda: answers("user/ada"))
    with pytest.raises((hw.Unavailable, hw.NotFound, TimeoutError)):
        await asyncio.wait_for(site.server.mesh.space("team").call("a.ping"), 1)


@pytest.mark.parametrize("backend", ["nats", "two-servers"], indirect=True)
async def test_a_key_expires_on_a_broker_and_on_other_servers(hailwire):
    request = {"name": "k", "grants": ["*"], "ttl_seconds": 2}
    made = await ask(hailwire.server.mesh, "KeyService/CreateKey", **request)
    mesh = await hailwire.connect(made.secret)

    with pytest.raises(hw.Unauthenticated, match="expired"):
        await ask(mesh, "InboxService/WatchInbox", follows=True)
    with pytest.raises(hw.FailedPrecondition, match="expired"):
        await ask(hailwire.server.mesh, "KeyService/RotateKey", key="k")


async def test_a_narrow_token_gets_no_wider_secret(unstarted, issuer):
    site = await unstarted.set(oidc=issuer.table(TEAM)).start()
    narrow, wide = issuer.token(groups=["team"]), issuer.token(groups=BOTH)
    asking = {"method": "KeyService/CreateAgentKey", "agent": "a"}
    assert [await status(site, each, **asking) for each in (wide, narrow)] == [200, 403]


async def test_people_follow_the_settings_and_outlast_the_server_key(unstarted, issuer):
    old, new = secrets.token_hex(32), secrets.token_hex(32)
    site = await unstarted.set(oidc=issuer.table(TEAM), server_key=old).start()
    for name in ("ada", "bob"):
        await post(site, issuer.token(name, groups=BOTH))
    await ask(site.server.mesh, "KeyService/RevokeKey", key="person/bob")

    for keys in (f"{new},{old}", new):
        await site.set(oidc=issuer.table(), server_key=keys).restart()
    assert (await people(site))["person/ada"].spaces == ["user/ada"]
    assert [await status(site, issuer.token(each)) for each in ("ada", "bob")] == [200, 401]

    await site.set(oidc={}).restart()
    assert (await people(site))["person/ada"].grants == STAFF["grants"]
    assert "[oidc]" in (await post(site, issuer.token())).text


async def test_a_restore_keeps_revoked_people_out(hailwire, issuer, tmp_path):
    await post(hailwire, issuer.token("ada"))
    await asyncio.to_thread(backups.back_up, hailwire.settings, tmp_path / "backup")
    for name in ("ada", "bob"):
        await post(hailwire, issuer.token(name))
        await ask(hailwire.server.mesh, "KeyService/RevokeKey", key=f"person/{name}")

    async with Installation(tmp_path / "new", oidc=issuer.table()) as new:
        newer = backups.Place(None, hailwire.settings.data)
        await asyncio.to_thread(backups.restore, tmp_path / "backup", new.settings, newer)
        await new.start()
        assert [await status(new, issuer.token(e)) for e in ("ada", "bob", "cy")] == [401, 401, 200]


async def test_the_commands(hailwire, issuer, shell):
    shell.env |= {"HAILWIRE_URL": hailwire.grpc_url, "HAILWIRE_KEY": hailwire.key}
    await shell.hailwire("memory", "save", "tea", "--key", issuer.token())
    await ask(hailwire.server.mesh, "KeyService/RevokeKey", key="person/ada")

    assert "may sign in again" in await shell.hailwire("keys", "readmit", "person/ada")
    assert "tea" in (await post(hailwire, issuer.token())).text
