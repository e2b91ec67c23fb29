import pytest

import hailwire as hw
from hailwire.v1.key_pb2 import CreateKeyRequest, ListKeysRequest, RevokeKeyRequest
from hailwire.v1.key_pb2_grpc import KeyServiceStub


async def create(mesh, name, grants, spaces=()):
    request = CreateKeyRequest(name=name, grants=grants, spaces=spaces)
    return (await KeyServiceStub(mesh.channel).CreateKey(request)).secret


async def listed(mesh):
    return [
        key.name for key in (await KeyServiceStub(mesh.channel).ListKeys(ListKeysRequest())).keys
    ]


async def revoke(mesh, name):
    await KeyServiceStub(mesh.channel).RevokeKey(RevokeKeyRequest(key=name))


async def test_a_wrong_key_is_refused_with_the_reason(hailwire):
    unknown = hailwire.key[:5] + ("B" if hailwire.key[5] == "A" else "A") + hailwire.key[6:]

    for key, reason in [
        ("secret", "not a Hailwire key"),
        (unknown, "unknown here"),
        ("hw_" + "A" * 86, r"another Hailwire installation|damaged"),
    ]:
        with pytest.raises(hw.Unauthenticated, match=reason):
            await hailwire.connect(key)


async def test_grants_and_spaces_bound_a_key(hailwire):
    backend = await hailwire.connect_as(["method:MemoryService/Save*"], ["user/*"])

    await backend.space("user/ada").call("save_memory", content="tea")
    with pytest.raises(hw.PermissionDenied, match="MemoryService/ListMemories"):
        await backend.space("user/ada").call("list_memories")
    for space in ("", "team/x"):
        with pytest.raises(hw.PermissionDenied, match="may not use the space"):
            await backend.space(space).call("save_memory", content="tea")
    with pytest.raises(hw.InvalidArgument, match="not a space name"):
        await backend.space("user/*").call("save_memory", content="tea")


async def test_a_key_hands_on_only_what_it_has(hailwire):
    lead = await hailwire.connect_as(["method:KeyService/*", "tool:a.*"], ["team/*"], "lead")

    await create(lead, "member", ["tool:a.b"], ["team/x"])
    with pytest.raises(hw.PermissionDenied, match=r"tool:\*"):
        await create(lead, "wide", ["tool:*"], ["team/x"])
    with pytest.raises(hw.PermissionDenied, match="space"):
        await create(lead, "wide", ["tool:a.b"], ["*"])
    with pytest.raises(hw.NotFound):
        await revoke(lead, "owner")
    assert await listed(lead) == ["lead", "member"]


async def test_mistakes_in_a_new_key_are_named(mesh):
    await create(mesh, "web", ["*"])

    with pytest.raises(hw.AlreadyExists, match="'web'"):
        await create(mesh, "web", ["*"])
    with pytest.raises(hw.InvalidArgument) as error:
        await create(mesh, "app", ["greeter.*", "method:MemoryService/SaveMemry"], ["a*b"])
    assert list(error.value.fields) == ["grants[0]", "grants[1]", "spaces[0]"]
    assert "did you mean 'method:MemoryService/SaveMemory'" in str(error.value)


async def test_a_revoked_keys_children_stay_revoked_after_a_restart(hailwire, mesh):
    await hailwire.run(hw.Agent("greeter"))
    parent = await hailwire.connect_as(["*"], name="parent")
    secret = await create(parent, "child", ["*"])

    await revoke(mesh, "parent")

    assert await listed(mesh) == ["owner", "agent/greeter"]
    await hailwire.restart()
    with pytest.raises(hw.Unauthenticated, match="revoked"):
        await hailwire.connect(secret)
