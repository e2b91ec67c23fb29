"""The audit record: who did what to which thing, and how it ended."""

import json
import logging
from collections.abc import Awaitable, Iterable
from typing import Any
from weakref import WeakSet

from google.protobuf.message import Message

from hailwire.rpc.call import IN_PROCESS, Call, Handler
from hailwire.rpc.errors import clip, code_name
from hailwire.rpc.method import Method
from hailwire.v1 import options_pb2

# The fields to record of each request and response. A field that is not named here is never
# written, which is what keeps content and secrets out.
_ACTIONS = {
    "KeyService/CreateKey": ("name grants spaces", "key.id"),
    "KeyService/CreateAgentKey": ("agent spaces", "key.id"),
    "KeyService/RotateKey": ("key overlap_seconds", "key.id"),
    "KeyService/RevokeKey": ("key", "key.id"),
    "KeyService/ReadmitPerson": ("key", "key.id"),
    "ControlService/PauseAgent": ("agent", ""),
    "ControlService/ResumeAgent": ("agent", ""),
    "ControlService/ShutDownAgent": ("agent", ""),
    "ControlService/ConfigureAgent": ("agent", ""),
    "ControlService/RunAgentAction": ("agent action", ""),
    "RegistryService/DeleteAgent": ("name", ""),
    "TaskService/ApproveCall": ("id prompt_id more_prompt_ids is_approved choice_id", ""),
    "TaskService/CancelTask": ("id is_forced", ""),
    "TaskService/RetryTask": ("id", ""),
    "TaskService/ForkTask": ("id step may_repeat_effects is_dry_run", "task.id"),
    "TaskService/ResolveStep": ("id prompt_id resolution", ""),
    "TaskService/GetSignalUrl": ("id name rotates", ""),
    "ApprovalService/CreateApproval": ("approval.tool", "approval.id"),
    "ApprovalService/RevokeApproval": ("id", ""),
    "PinService/SetPin": ("pin.agent", ""),
    "ToolkitStateService/SetRecord": ("toolkit record.name record.space", ""),
    "ScheduleService/SaveSchedule": ("name approvals.tool", ""),
    "SpaceService/EraseSpace": ("space", ""),
    "MemoryService/ForgetMemory": ("id is_dry_run", ""),
    "MemoryService/DeleteMemory": ("id", ""),
    "ConversationService/ForgetConversation": ("conversation_id is_dry_run", ""),
    "TaskService/ErasePayloads": ("id", ""),
    "TaskService/DeleteTask": ("id", ""),
    "TaskService/PruneTasks": ("filter.agent filter.all_spaces is_dry_run", "task_ids"),
    "FileService/DeleteFile": ("id", ""),
}
ACTIONS = {f"/hailwire.v1.{name}": fields for name, fields in _ACTIONS.items()}
CALL_TOOL = "/hailwire.v1.ToolService/CallTool"
CREATE_AGENT_KEY = "/hailwire.v1.KeyService/CreateAgentKey"
SAVE_SCHEDULE = "/hailwire.v1.ScheduleService/SaveSchedule"
MAX_VALUE_BYTES = 300
MAX_VALUES = 200
MAX_KEY_NAME = 70

log = logging.getLogger("hailwire.audit")


class Audit:
    """Middleware. It stands before the guard, so that it sees refusals."""

    def __init__(self) -> None:
        self._paths_by_tool: dict[str, str] = {}
        self._recorded: WeakSet[BaseException] = WeakSet()

    def note_tools(self, methods: Iterable[Method]) -> None:
        for method in methods:
            name = method.descriptor.GetOptions().Extensions[options_pb2.tool].name
            if name and method.path in ACTIONS:
                self._paths_by_tool[name] = method.path

    def record(self, request: Any, call: Call, proceed: Handler) -> Awaitable[Any]:
        """Not a coroutine, so that other calls pay only for the look-up."""
        path = call.method.path
        if path in ACTIONS and (path != SAVE_SCHEDULE or request.approvals):
            return self._record_method(request, call, proceed)
        if path == CALL_TOOL and request.tool in self._paths_by_tool:
            return self._record_refused_tool(request, call, proceed)
        return proceed(request, call)

    async def _record_method(self, request: Any, call: Call, proceed: Handler) -> Any:
        asked, answered = ACTIONS[call.method.path]
        target = _pick(request, asked)
        if len(target.get("key", "")) > MAX_KEY_NAME:
            target["key"] = "(withheld)"  # Perhaps the secret, pasted in place of the name.
        try:
            response = await proceed(request, call)
        except BaseException as fault:
            self._recorded.add(fault)
            _write(call.method.path, call, target, code_name(fault))
            raise
        # A hosted agent's key stays in the server, which asks for it again at each start.
        if (call.method.path, call.transport) != (CREATE_AGENT_KEY, IN_PROCESS):
            _write(call.method.path, call, target | _pick(response, answered), "OK")
        return response

    async def _record_refused_tool(self, request: Any, call: Call, proceed: Handler) -> Any:
        """A tool's method passes through the router too, unless the call is refused before."""
        try:
            return await proceed(request, call)
        except Exception as fault:
            if fault not in self._recorded:
                path = self._paths_by_tool[request.tool]
                _write(path, call, {"tool": request.tool}, code_name(fault))
            raise


def _write(path: str, call: Call, target: dict[str, Any], outcome: str) -> None:
    who = call.identity  # Not `call.caller`, which is the sender's word until the guard has run.
    record = {
        "action": path.removeprefix("/hailwire.v1."),
        "caller": who.name,
        "key_id": who.key_id,
        "is_delegated": bool(call.acting_for or who.task),
        "task_id": who.task.info.id if who.task else "",
        "space": _plain(call.space or who.usual_space) if call.method.needs_space else "",
        "target": target,
        "outcome": outcome,
    }
    log.info("%s", json.dumps(record), extra={"audit": record})


def _pick(message: Message, paths: str) -> dict[str, Any]:
    return {path: _value_at(message, path) for path in paths.split()}


def _value_at(message: Message, path: str) -> Any:
    name, _, rest = path.partition(".")
    field, value = message.DESCRIPTOR.fields_by_name[name], getattr(message, name)
    if field.is_repeated:
        return [_value_at(each, rest) if rest else _plain(each) for each in value[:MAX_VALUES]]
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return _value_at(value, rest) if rest else _plain(value)


def _plain(value: Any) -> Any:
    """A refused request has passed no check of its size."""
    return clip(value, MAX_VALUE_BYTES) if isinstance(value, str) else value
