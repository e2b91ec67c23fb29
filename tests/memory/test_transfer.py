import pytest

import hailwire as hw
from tests.support.calls import ask, exported, found, save, say, turns_of


async def imported(mesh, data):
    file = await mesh.upload(data)
    last = (await ask(mesh, "SpaceService/ImportItems", file_id=file.id))[-1]
    assert last.is_applied
    return last.added_count, last.skipped_count


async def test_an_export_is_imported_without_loss(mesh):
    said = await say(mesh, "c", "one\0\u2028", {"content": "two", "detail_json": '{"a": 1}'})
    old = await save(mesh, "tea", tags=["é"], importance=0, source_ids=[said.ids[0]])
    await mesh.call("update_memory", id=old.id, content="green tea")
    await save(mesh, "coffee " * 14_000, supersedes=old.id)
    await mesh.call("save_to_working_memory", key="k", value="𝄞" * 999_999, is_untrusted=True)
    await mesh.call("save_entity", name="Ada", aliases=["A. L."])
    await mesh.call("save_triple", subject="Ada", predicate="likes", object="tea", confidence=0.1)
    for body in ("Boil", "Steep"):
        await mesh.call("save_skill", name="brew", body=body)
    await mesh.call("get_skill", name="brew")
    await mesh.call("add_rule", text="Be brief")
    data, other = await exported(mesh), mesh.space("other")

    assert await imported(other, data) == (10, 0)

    assert await exported(other) == data
    assert await imported(other, data) == (0, 10)
    assert (await say(other, "c", "three")).last_number == 3
    forgotten = await other.call("forget_conversation", conversation_id="c")
    assert old.id in [each["id"] for each in forgotten["forgotten"]["items"]]
    assert await exported(mesh) == data


async def test_an_import_brings_back_what_was_deleted(mesh):
    tea = await save(mesh, "tea")
    data = await exported(mesh)
    assert await found(mesh, "tea") == ["tea"]
    await mesh.call("delete_memory", id=tea.id)

    await imported(mesh, data)

    assert await found(mesh, "tea") == ["tea"]


async def test_lines_written_by_hand_need_little(mesh):
    data = (
        '\ufeff{"memory": {"content": "tea"}}\r\n\r\n{"memory": {"content": "tea"}}\r\n'
        '{"turn": {"conversationId": "c", "number": 4, "content": "hello"}}'
    )

    assert await imported(mesh, data.encode()) == (2, 1)

    assert await found(mesh, "tea") == ["tea"]
    await say(mesh, "c", "again")
    assert [turn.number for turn in await turns_of(mesh, "c")] == [4, 5]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"memory": {"content": "x"', "JSON"),
        (b'{"content": "x"}', "content"),
        (b"{}", "has no item"),
        (b"[1]", ""),
        (b'{"memory": {}}', "content: is required"),
        (b'{"memory": {"content": "x", "importance": 2}}', "importance"),
        (b'{"memory": {"content": "\xe9"}}', "UTF-8"),
        (b'{"memory": {"content": "\\ud800"}}', "surrogate"),
        (b'{"memory": {"id": "a", "content": "y"}}', "same id as line 1"),
        (b'{"memory": {"id": "b", "content": "y"}, "is_earlier_version": true}', "later one"),
        (b'{"skill": {"name": "brew"}}', "another skill"),
        (b'{"turn": {"content": "x"}}', "conversation_id"),
        pytest.param(b"[" * 100_000, "", id="deep"),
    ],
)
async def test_a_bad_line_is_named_and_nothing_is_applied(mesh, line, reason):
    await mesh.call("save_skill", name="brew", body="Boil")
    before = await exported(mesh)

    with pytest.raises(hw.InvalidArgument, match=f"line 3: .*{reason}"):
        await imported(mesh, b'{"memory": {"id": "a", "content": "x"}}\n\n' + line + b"\n")

    assert await exported(mesh) == before
