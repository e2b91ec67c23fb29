"""The memory commands. Each start of one is slow, so the SDK sets up and checks what it can."""

import asyncio
import json
import os
import pty
import re
import subprocess

import pytest

from hailwire import connect
from hailwire.settings import load_settings
from hailwire.v1.conversation_pb2 import AppendTurnsRequest, ListConversationsRequest, Turn
from hailwire.v1.file_pb2 import ListFilesRequest
from hailwire.v1.memory_pb2 import ListMemoriesRequest, SaveMemoryRequest
from tests.support.commands import HAILWIRE


@pytest.fixture
async def client(shell):
    await shell.serve()
    async with connect(settings=load_settings(data=shell.folder / ".hailwire")) as mesh:
        yield mesh


async def save(client, content, **fields):
    request = SaveMemoryRequest(content=content, **fields)
    return (await client.send("MemoryService/SaveMemory", request)).memory.id


async def contents(client):
    page = await client.send("MemoryService/ListMemories", ListMemoriesRequest())
    return [memory.content for memory in page.memories]


async def answering(shell, answer, *arguments):
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal) as stdin:
        keys.write(f"{answer}\n".encode())
        options = {"cwd": shell.folder, "env": shell.env, "capture_output": True, "text": True}
        command = [*HAILWIRE, *arguments]
        return await asyncio.to_thread(subprocess.run, command, stdin=stdin, **options)


async def test_a_memory_is_saved_found_traced_and_forgotten(shell, client):
    ticket = await save(client, "Ticket \x1b[2J")
    old = await save(client, "Gate 9", source_ids=[ticket])
    details = ["--category", "trip/air", "--importance", "0.9", "--time", "2026-03-01T10:00+01:00"]
    links = ["--supersedes", old, "--source", old]
    gate = (await shell.hailwire("memory", "save", "Gate 12", *details, *links)).strip()
    await shell.hailwire("memory", "update", gate, "Gate 14")
    await save(client, "Gate of the garden")

    filters = ["--category", "trip", "--min-importance", "0.8", "--since", "2026-03-01T09:00Z"]
    found, older, categories, shown, refusal = await asyncio.gather(
        shell.hailwire("memory", "search", "gate", *filters, "--json"),
        shell.hailwire("memory", "--superseded"),
        shell.hailwire("memory", "categories"),
        shell.hailwire("memory", "show", gate),
        shell.failure("memory", "forget", ticket),
    )
    assert [hit["memory"]["eventTime"] for hit in json.loads(found)] == ["2026-03-01T09:00:00Z"]
    assert "(superseded) Gate 9" in older
    assert categories.split()[2:] == ["trip/air", "1"]
    assert "Gate 12" in shown
    assert f"  {ticket}  memory  Ticket \\u001b[2J" in shown
    assert "--yes" in refusal

    declined = await answering(shell, "n", "memory", "forget", ticket)
    assert (declined.returncode, gate in declined.stdout) == (1, True)
    assert "Gate 14" in await contents(client)
    agreed = await answering(shell, "y", "memory", "forget", ticket, gate, "--json")
    assert json.loads(agreed.stdout)[ticket]["itemCount"] == 3
    assert await contents(client) == ["Gate of the garden"]


async def test_a_space_is_moved_and_erased(shell, client):
    await save(client, "Café\nat 12", tags=["trip"])
    export = shell.folder / "all.jsonl"
    await shell.hailwire("memory", "export", export)
    lines = export.read_text()
    respelt = re.sub(r'T([0-9:.]+)Z"', r' \1+0000"', lines)

    _, fault, _ = await asyncio.gather(
        shell.hailwire("memory", "import", "-", "--space", "copy", stdin=respelt),
        shell.run(*HAILWIRE, "memory", "import", "-", stdin=lines + "{oops\n"),
        shell.failure("memory", "export", export, "--space", "\n"),
    )
    assert "line 2: is not one JSON object" in fault.stderr
    assert (export.read_text(), export.stat().st_mode & 0o777) == (lines, 0o600)
    assert sorted(path.name for path in shell.folder.iterdir()) == [".hailwire", "all.jsonl"]
    assert await shell.hailwire("memory", "export", "--space", "copy") == lines
    for mesh in (client, client.space("copy")):
        assert not (await mesh.send("FileService/ListFiles", ListFilesRequest())).files

    assert "--yes" in await shell.failure("memory", "erase-space", "copy")
    await shell.hailwire("memory", "erase-space", "copy", "--yes")
    assert (await contents(client.space("copy")), await contents(client)) == ([], ["Café\nat 12"])


async def test_conversations_and_rules(shell, client):
    turns = [Turn(speaker="Ada", content="Which gate?\x1b[2J"), Turn(content="Twelve")]
    request = AppendTurnsRequest(conversation_id="trip", turns=turns)
    await client.send("ConversationService/AppendTurns", request)

    listed, shown, found, preview, rule = await asyncio.gather(
        shell.hailwire("conversations"),
        shell.hailwire("conversations", "show", "trip"),
        shell.hailwire("conversations", "search", "gate"),
        shell.hailwire("conversations", "forget", "trip", "--dry-run"),
        shell.hailwire("rules", "add", "Be brief"),
    )
    assert all("gate?\\u001b" in text for text in (listed, shown, found, preview))
    assert rule.strip() in await shell.hailwire("rules")

    forgot, _ = await asyncio.gather(
        shell.hailwire("conversations", "forget", "trip", "--yes"),
        shell.hailwire("rules", "remove", "Be brief"),
    )
    assert "Forgot trip: 3 item(s)" in forgot
    left = await client.send("ConversationService/ListConversations", ListConversationsRequest())
    assert not left.conversations


async def test_skills_come_from_folders_and_go_back(shell, client):
    text = "---\nname: digest\ndescription: Weekly mail\nlicense: MIT\n---\n\nRead it.\n"
    file = shell.folder / "in/mail/digest/SKILL.md"
    file.parent.mkdir(parents=True)
    file.write_text(text.replace("Read", "Skim"))
    file.with_name("run.py").touch()

    assert "left out run.py" in (await shell.run(*HAILWIRE, "skills", "import", "in")).stderr
    file.write_text(text)
    await shell.hailwire("skills", "import", "in")
    first, found, _ = await asyncio.gather(
        shell.hailwire("skills", "show", "mail/digest", "--version", "1"),
        shell.hailwire("skills", "search", "weekly"),
        shell.hailwire("skills", "export", "out"),
    )

    assert first.endswith("\nSkim it.\n")
    assert found.splitlines()[1].split()[:2] == ["mail/digest", "2"]
    assert (shell.folder / "out/mail/digest/SKILL.md").read_text() == text
    await shell.hailwire("skills", "delete", "mail/digest")
    assert json.loads(await shell.hailwire("skills", "--json")) == []
