"""Bo calls every method with the names and ids of Ada's things, and learns and changes nothing."""

import asyncio
import importlib
import pkgutil
from contextlib import suppress
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from google.protobuf.descriptor_pb2 import MethodOptions

import hailwire as hw
from hailwire import v1
from hailwire.rpc.method import method_at
from hailwire.store.schema import metadata
from tests.support.calls import ask
from tests.support.journals import parked
from tests.support.sql import sql

SECRET = "zugzwang"
TEXT = f"plum {SECRET}"
STREAM_SECONDS = 0.2
ENDLESS = ("WatchAgents", "WatchRecords", "LendAuthority")

NOT_CALLED = {
    "BusService/Exchange": "It carries all the other calls of this test.",
    "EventHandlerService/HandleEvent": "Agents serve it, and the server does not.",
}
# These answers change with time, or with what anyone does.
UNSTEADY = ("GetMetrics", "GetActivity", "GetLocalTime", "IssuePass", "ReadNews")
# Every other method that reads must show Ada something of hers, or the walk would prove nothing.
NOTHING_TO_READ = ("GetAccount", "GetUsage", "ListModels", "ExecuteScript", "ReadJournal")
TABLES_WITHOUT_SPACE = {
    "keys": "A key has a set of spaces, and is reached only by the keys above it.",
    "public_keys": "Reached through its key.",
    "server_keys": "The server's own.",
    "servers": "The servers' own.",
    "cache_topics": "The servers' own.",
    "brokers_in_use": "Holds only the addresses of brokers.",
    "console_sessions": "Reached only by its own token.",
    "pending_scrub": "The server's own.",
    "journal": "Reached through its task.",
    "citations": "Reached through its task.",
    "signal_ids": "Reached through its task.",
    "forks": "Reached through its task.",
    "successors": "Reached through its task.",
    "permits": "Reached through its task. Those of no task are a deployment's, and name no space.",
    "file_parts": "Reached through its file.",
    "agents": "One row for each set of spaces.",
    "subscriptions": "One row for each set of spaces.",
    "events": "Reached through its subscription.",
}


def requests(ids):
    """A valid request for each method, which names Ada's things wherever it can."""
    agent, task, memory = {"agent": "helper"}, {"id": ids.task}, {"id": ids.memory}
    named, query, chat = {"name": "mine"}, {"query": "plum"}, {"conversation_id": "mine"}
    lease, claim, letter = {"lease_id": ids.lease}, {"claim_id": ids.task}, {"id": ids.letter}
    event, said = {"event": {"id": "e", "topic": "jobs"}}, {"parts": [{"text": "x"}]}
    entry, prompt = {"namespace": "mine", "key": "mine"}, task | {"prompt_id": ids.prompt}
    by_service = {
        "Account": {"GetAccount": {}},
        "Approval": {
            "ListApprovals": {},
            "RevokeApproval": {"id": ids.approval},
            "CreateApproval": {"approval": {"id": ids.approval, "tool": "helper.tell"}},
        },
        "Bus": {
            "ListSubscriptions": {},
            "DeleteSubscription": {"name": ids.subscription},
            "PublishEvents": {"events": [{"topic": "jobs"}]},
            "ListDeadLetters": {},
            "GetDeadLetter": letter,
            "RedriveDeadLetter": letter,
            "DeleteDeadLetter": letter,
            "OpenQueue": agent,
            "CreateDeadLetter": agent | event,
            "ReturnEvent": agent | event,
            "LendAuthority": {"agent_key_id": ids.key},
        },
        "Control": {
            "GetAgentStatus": agent,
            "ResumeAgent": agent,
            "PauseAgent": agent,
            "ConfigureAgent": agent | {"config_json": "{}"},
            "RunAgentAction": agent | {"action": "flush"},
            "ShutDownAgent": agent,
        },
        "Conversation": {
            "ListTurns": chat,
            "SearchTurns": query,
            "ListConversations": {},
            "AppendTurns": chat | {"turns": [{"role": "ROLE_USER", "content": "x"}]},
            "ForgetConversation": chat,
        },
        "Dream": {
            "ReadNews": {"pass_name": "p", "kinds": ["memory"], "max_characters": 10_000},
            "ApplyDream": {"pass_name": "p", "cursor": {"end_sequence": 1}},
            "ListDreams": {},
            "GetDream": {"id": ids.dream},
            "UndoDream": {"id": ids.dream},
        },
        "Feedback": {"ListFeedback": {}, "RecordFeedback": {"task_id": ids.task}},
        "File": {
            "DownloadFile": {"id": ids.file},
            "GetFile": {"id": ids.file},
            "ListFiles": {},
            "UploadFile": {"id": ids.file, "data": b"x"},
            "DeleteFile": {"id": ids.file},
        },
        "Graph": {
            "ListEntities": {},
            "ListTriples": {},
            "ExpandGraph": {"text": "plum"},
            "DeleteEntity": {"id": ids.entity},
            "DeleteTriple": {"id": ids.triple},
            "SaveEntity": {"name": "plum"},
            "SaveTriple": {"subject": "plum", "predicate": "is", "object": "x"},
        },
        "Inbox": {"WatchInbox": {}, "DismissInboxEntry": {"task_id": ids.task}},
        "Key": {
            "ListKeys": {},
            "RotateKey": {"key": ids.key},
            "RevokeKey": {"key": ids.key},
            "ReadmitPerson": {"key": ids.key},
            "CreateKey": {"name": "wider", "grants": ["*"], "spaces": ["user/ada"]},
            "CreateAgentKey": agent,
            "IssuePass": {},
        },
        "Memory": {
            "GetMemory": memory,
            "ListMemories": {},
            "ListCategories": {},
            "SearchMemories": query,
            "UpdateMemory": memory | {"content": "x"},
            "DeleteMemory": memory,
            "ForgetMemory": memory,
            "SaveMemory": {"content": "x", "request_id": "mine"},
            "BatchSaveMemories": {"requests": [{"content": "y"}]},
        },
        "Metrics": {"GetMetrics": {}, "GetActivity": {}},
        "Model": {
            "Chat": {"messages": [{"role": "user", "text": "x"}]},
            "ListModels": {},
            "GetUsage": {},
        },
        "ToolkitState": {
            "ListRecords": {"toolkit": "mcp"},
            "SetRecord": {"toolkit": "mcp", "record": named | {"value": "x"}},
            "WatchRecords": {"toolkit": "mcp"},
        },
        "Pin": {"GetPin": agent, "SetPin": {"pin": agent}},
        "Rule": {"ListRules": {}, "RemoveRule": {"id_or_text": ids.rule}, "AddRule": {"text": "x"}},
        "Schedule": {
            "ListSchedules": {},
            "PauseSchedule": named,
            "RunSchedule": named,
            "DeleteSchedule": named,
            "SaveSchedule": named | agent | {"description": "x", "cron": "0 0 1 1 *"},
        },
        "Script": {"ExecuteScript": {"script": "pass", "file_ids": [ids.file]}},
        "Skill": {
            "GetSkill": named,
            "UseSkill": named,
            "ListSkills": {},
            "SearchSkills": query,
            "DeleteSkill": named,
            "SaveSkill": named | {"body": "x"},
        },
        "Task": {
            "StartTask": agent,
            "GetTask": task,
            "AwaitTask": task | {"or_prompt": True},
            "ListTasks": {},
            "WatchTask": task,
            "AnswerTask": task | {"message": said},
            "ApproveCall": prompt,
            "ResolveStep": prompt | {"resolution": 1},
            "SignalTask": task | named,
            "GetSignalUrl": task | named,
            "CancelTask": task,
            "RetryTask": task,
            "ForkTask": task | {"step": "ask"},
            "ErasePayloads": task,
            "DeleteTask": task,
            "PruneTasks": {"filter": {"before_time": {"seconds": 2**33}}},
        },
        "Tool": {
            "ListTools": {},
            "CallTool": {"tool": "helper.tell"},
            "ListGuides": {},
            "GetGuide": {"name": "helper"},
        },
        "Worker": {
            "ClaimTasks": lease,
            "ReadJournal": claim,
            "AppendJournal": claim | {"entries": [{"kind": "ENTRY_KIND_OUTCOME"}]},
            "ResumeClaim": claim,
        },
        "WorkingMemory": {
            "GetEntry": entry,
            "ListEntries": {"namespace": "mine"},
            "SearchEntries": query | {"namespace": "mine"},
            "DeleteEntry": entry,
            "SaveEntry": entry | {"value": "x"},
        },
        "Registry": {
            "DiscoverAgents": {"include_down": True},
            "GetAgent": {"name": "helper"},
            "WatchAgents": {},
            "RenewLease": lease,
            "ReleaseLease": lease,
            "DeleteAgent": {"name": SECRET[:-1]},
            "RegisterAgent": {"card": {"name": "helper"}},
        },
        "Space": {
            "GetItems": {"items": [memory]},
            "ExportItems": {},
            "ImportItems": {"file_id": ids.file},
            "GetLocalTime": {},
            "SetTimeZone": {"timezone_id": "Asia/Tokyo"},
            "EraseSpace": {"space": "user/bo"},
        },
    }
    return {
        f"{service}Service/{method}": fields
        for service, methods in by_service.items()
        for method, fields in methods.items()
    }


async def fill_with_markers(hailwire, ada):
    """Gives Ada one of each thing. A reply shows her data if it has SECRET or a returned id."""
    agent, down = hw.Agent("helper", TEXT, guide=TEXT), hw.Agent(SECRET)
    agent.tool(name="tell", description=TEXT)(lambda: TEXT)
    agent.action(name="flush", description=TEXT)(lambda: TEXT)
    down.on("jobs")(lambda event: None)

    @agent.task(notifies=True)
    async def work(task):
        await task.ask(TEXT)

    await hailwire.run(agent, ada)
    async with down.serve(ada):
        pass
    task = await parked(await ada.start("helper", TEXT))
    event = {"id": "e", "topic": "jobs", "data_json": f'"{TEXT}"'}
    made = {}
    for method, fields in {
        "ControlService/ConfigureAgent": {"agent": "helper", "config_json": f'{{"{SECRET}": 1}}'},
        "ApprovalService/CreateApproval": {"approval": {"tool": f"{SECRET}.*"}},
        "BusService/CreateDeadLetter": {"agent": SECRET, "event": event},
        "ConversationService/AppendTurns": {
            "conversation_id": "mine",
            "turns": [{"role": "ROLE_USER", "content": TEXT}],
        },
        "FeedbackService/RecordFeedback": {"task_id": task.id, "comment": TEXT},
        "GraphService/SaveEntity": {"name": "plum", "aliases": [SECRET]},
        "GraphService/SaveTriple": {"subject": "plum", "predicate": "is", "object": SECRET},
        "KeyService/CreateKey": {"name": SECRET, "grants": ["task:*"]},
        "MemoryService/SaveMemory": {"content": TEXT, "category": SECRET, "request_id": "mine"},
        "PinService/SetPin": {"pin": {"agent": "helper", "accepted": {"guide": TEXT}}},
        "ToolkitStateService/SetRecord": {
            "toolkit": "mcp",
            "record": {"name": "mine", "space": "user/ada", "value": TEXT},
        },
        "RuleService/AddRule": {"text": TEXT},
        "ScheduleService/SaveSchedule": {
            "name": "mine",
            "agent": "helper",
            "description": TEXT,
            "cron": "0 0 1 1 *",
        },
        "SkillService/SaveSkill": {"name": "mine", "summary": TEXT, "body": TEXT},
        "WorkingMemoryService/SaveEntry": {
            "namespace": "mine",
            "key": "mine",
            "value": TEXT,
            "tags": [SECRET],
        },
        "BusService/ListSubscriptions": {},
        "BusService/ListDeadLetters": {},
        "RegistryService/GetAgent": {"name": "helper"},
    }.items():
        made[method.partition("/")[2]] = await ask(ada, method, **fields)
    news = await ask(
        ada, "DreamService/ReadNews", pass_name="q", kinds=["memory"], max_characters=9999
    )
    proposal = {
        "item": {
            "memory": {
                "content": f"{TEXT} again",
                "provenance": {"source_ids": [made["SaveMemory"].memory.id]},
            }
        }
    }
    dream = await ask(
        ada, "DreamService/ApplyDream", pass_name="q", cursor=news.cursor, proposals=[proposal]
    )
    return SimpleNamespace(
        task=task.id,
        prompt=task.prompts[0].id,
        file=(await ada.upload(TEXT.encode(), name=SECRET)).id,
        dream=dream.dream.id,
        memory=made["SaveMemory"].memory.id,
        approval=made["CreateApproval"].approval.id,
        entity=made["SaveEntity"].entity.id,
        triple=made["SaveTriple"].triple.id,
        key=made["CreateKey"].key.id,
        rule=made["AddRule"].rule.id,
        subscription=made["ListSubscriptions"].subscriptions[0].name,
        letter=made["ListDeadLetters"].dead_letters[0].id,
        lease=made["GetAgent"].agent.instances[0].id,
    )


async def outcome(mesh, name, fields):
    """All that comes back, with the error last if there is one."""
    method, said = method_at(f"/hailwire.v1.{name}"), []

    async def receive(item):
        said.append(item)

    try:
        call = mesh.send(name, method.request_type(**fields), receive)
        if not method.streams_responses:
            return [await call]
        with suppress(TimeoutError):  # Some never end, and what must not come cannot be awaited.
            await asyncio.wait_for(call, STREAM_SECONDS if method.name in ENDLESS else None)
    except hw.Error as error:
        said.append(error)
    return said


async def everything_read_by(mesh, ids):
    def only_reads(name):
        method = method_at(f"/hailwire.v1.{name}")
        is_read = method.descriptor.GetOptions().idempotency_level == MethodOptions.NO_SIDE_EFFECTS
        return is_read and not (method.streams_responses or method.name in UNSTEADY)

    reads = {name: fields for name, fields in requests(ids).items() if only_reads(name)}
    return {name: str(await outcome(mesh, name, fields)) for name, fields in reads.items()}


def test_every_method_has_a_request():
    modules = (
        each.name for each in pkgutil.iter_modules(v1.__path__) if each.name.endswith("_pb2")
    )
    files = [importlib.import_module(f"hailwire.v1.{name}").DESCRIPTOR for name in modules]
    services = [service for file in files for service in file.services_by_name.values()]

    class AnyIds:
        def __getattr__(self, name):
            return name

    declared = {f"{each.name}/{method.name}" for each in services for method in each.methods}
    declared = {
        each for each in declared if not each.startswith(("ClusterService/", "OwnerService/"))
    }  # No endpoint has it.
    assert declared == {*requests(AnyIds()), *NOT_CALLED}


def test_every_table_has_a_space_or_a_reason():
    importlib.import_module("hailwire.server.server")

    without = {name for name, table in metadata.tables.items() if "space" not in table.c}

    assert without == set(TABLES_WITHOUT_SPACE)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
async def test_an_erased_space_leaves_no_row(hailwire, ada):
    await fill_with_markers(hailwire, ada)
    await ask(ada, "PinService/SetPin", pin={"agent": SECRET, "accepted": {"guide": TEXT}})

    await ask(ada, "SpaceService/EraseSpace", space="user/ada")

    tables = [each for each in metadata.tables.values() if "space" in each.c]
    running = await ask(ada, "PinService/GetPin", agent="helper")
    left = {t.name: await sql(hailwire, sa.delete(t).filter_by(space="user/ada")) for t in tables}
    assert {name: count for name, count in left.items() if count} == {"pins": 1}
    assert running.pin.version == 1


@pytest.mark.slow
@pytest.mark.parametrize("spaces", [["user/bo"], ["user/*"]], ids=["own-space", "wildcard"])
async def test_no_method_crosses_spaces(hailwire, ada, spaces):
    ids = await fill_with_markers(hailwire, ada)
    bo = (await hailwire.connect_as(["*"], spaces)).space("user/bo")
    before = await everything_read_by(ada, ids)
    markers = [SECRET, *vars(ids).values()]
    blind = {name for name, said in before.items() if not any(each in said for each in markers)}
    assert {name.partition("/")[2] for name in blind} <= set(NOTHING_TO_READ), str(blind)

    for name, fields in requests(ids).items():
        said = await outcome(bo, name, fields)
        assert not any(isinstance(each, hw.InvalidArgument | hw.Internal) for each in said), (
            name,
            said,
        )
        unsent = [each for each in markers if each not in str(fields)]
        assert not any(each in str(said) for each in unsent), (name, said)
        if spaces == ["user/bo"] and method_at(f"/hailwire.v1.{name}").needs_space:
            [refusal] = await outcome(bo.space("user/ada"), name, fields)
            assert isinstance(refusal, hw.PermissionDenied | hw.Unimplemented), name

    # A wildcard key may use Ada's space, so it finds her task when it asks for all of its spaces.
    listed = await outcome(bo, "TaskService/ListTasks", {"all_spaces": True})
    assert (ids.task in str(listed)) == (spaces == ["user/*"])
    assert await everything_read_by(ada, ids) == before
