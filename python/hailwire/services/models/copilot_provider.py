"""GitHub Copilot, through its official SDK, as a bare model: none of its agent is let loose."""

import asyncio
import json
import re
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from tempfile import gettempdir

from hailwire.process import environment_without_secrets
from hailwire.rpc.errors import (
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    Unavailable,
    clip,
)
from hailwire.rpc.model_errors import (
    BadModelRequest,
    ContextTooLong,
    KeyRefused,
    NoCredit,
    UnknownModel,
)
from hailwire.services.models.copilot_history import write_session
from hailwire.services.models.providers import Busy, Model, OnText
from hailwire.settings import variables
from hailwire.staging import staging_folder
from hailwire.v1.model_pb2 import ChatMessage, ChatReply, ChatRequest, ModelTool

try:
    import copilot
    from copilot import rpc
    from copilot import session_events as events
except ModuleNotFoundError:
    raise FailedPrecondition(
        "LLM_PROVIDER=copilot needs: pip install 'hailwire[copilot]'"
    ) from None

MAX_QUOTED_BYTES = 400
TOKEN_VARIABLES = ("COPILOT_GITHUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN")

_OVERFLOW = re.compile(r"(?i)context.(length|limit|window)|prompt.tokens?.(count|exceeded)")
_NO_LOGIN = re.compile(
    r"(?i)^authentication|^authorization|not authenticated|no github oauth token"
)
_NO_MODEL = re.compile(r"(?i)model \S* ?is not (available|supported)|model_not_")


class CopilotProvider:
    async def chat(self, model: Model, request: ChatRequest, on_text: OnText) -> ChatReply:
        """Each call has a runtime and a folder of its own, so nothing outlasts it."""
        cleanup = ExitStack()
        home = cleanup.enter_context(staging_folder(Path(gettempdir())))
        heard: asyncio.Queue[object] = asyncio.Queue()  # It holds one reply at most.
        client = turn = None
        try:
            async with asyncio.timeout(model.timeout_seconds):
                client = await asyncio.to_thread(_client, model, str(home))  # It may download.
                session = await _session(client, model, request, home)
        except TimeoutError:
            raise _late(model) from None
        except Exception as error:  # The SDK's errors share no class.
            raise _error_of(model, str(error)) from None
        else:
            session.on(lambda event: heard.put_nowait(event.data))
            turn = asyncio.create_task(_run(session, request, heard))
            return await _reply(heard, model, on_text)
        finally:
            if turn:
                turn.cancel()
            await asyncio.shield(_end(client, cleanup))

    async def context_tokens(self, model: Model) -> None:
        """Only a running runtime could tell, and starting one is slow."""

    async def close(self) -> None:
        pass


def new_provider() -> CopilotProvider:
    return CopilotProvider()


def _tokens() -> dict[str, str]:
    return {name: value for name, value in variables().items() if name in TOKEN_VARIABLES}


def _client(model: Model, home: str) -> copilot.CopilotClient:
    return copilot.CopilotClient(
        connection=copilot.RuntimeConnection.for_stdio(),
        mode="empty",  # No skills, hooks, plugins, memory, git or instruction files.
        base_directory=home,
        working_directory=home,
        github_token=model.api_key or None,
        env=environment_without_secrets()
        | _tokens()
        | {"COPILOT_GITHUB_TELEMETRY_DISABLED": "true"},
    )


async def _session(
    client: copilot.CopilotClient, model: Model, request: ChatRequest, home: Path
) -> copilot.CopilotSession:
    instructions = "\n\n".join(each.text for each in request.messages if each.role == "system")
    await client.start()
    return await client.resume_session(
        await asyncio.to_thread(write_session, home, request.messages),
        model=model.id,
        system_message={"mode": "replace", "content": instructions or "Answer the user."},
        tools=[] if request.forbids_tool_calls else [*map(_declaration, request.tools)],
        available_tools=["custom:*"],
        tool_search={"enabled": False},
        enable_config_discovery=False,
        disabled_mcp_servers=["github-mcp-server"],  # It is built in.
        infinite_sessions={"enabled": False},
        on_permission_request=lambda *_: rpc.PermissionDecisionReject(),
        streaming=True,
    )


async def _run(
    session: copilot.CopilotSession, request: ChatRequest, heard: asyncio.Queue[object]
) -> None:
    # The log already ends with what to answer. Waiting is how a runtime that dies is noticed.
    turn = rpc.SendMessagesRequest(messages=[], wait=True)
    if request.output_schema_json:
        schema = rpc.JSONSchemaResponseFormat("reply", json.loads(request.output_schema_json))
        turn.response_format = rpc.ResponseFormat(schema, rpc.ResponseFormatType.JSON_SCHEMA)
    try:
        await session.rpc.send_messages(turn)
    except Exception as error:
        heard.put_nowait(error)


def _declaration(tool: ModelTool) -> copilot.Tool:
    """With no handler, Copilot can only wait for its result."""
    schema = {"type": "object", "properties": {}} | json.loads(tool.input_schema_json or "{}")
    return copilot.Tool(
        tool.name,
        tool.description,
        parameters=schema,
        overrides_built_in_tool=True,  # Otherwise it refuses a name that one of its own has.
        skip_permission=True,  # A refusal would send it back to the model, at a cost.
    )


async def _reply(heard: asyncio.Queue[object], model: Model, on_text: OnText) -> ChatReply:
    """The model's first answer. Left alone, Copilot might go on from there."""
    reply, texts = ChatReply(message=ChatMessage(role="assistant")), []
    written: defaultdict[str, str] = defaultdict(str)  # Copilot turns broken arguments into {}.
    while True:
        try:
            event = await asyncio.wait_for(heard.get(), model.timeout_seconds)
        except TimeoutError:
            raise _late(model) from None
        match event:
            case events.AssistantMessageDeltaData():
                texts.append(event.delta_content)
                await on_text(event.delta_content)
            case events.AssistantToolCallDeltaData():
                written[event.tool_call_id] += event.input_delta
            case events.AssistantUsageData():
                reply.usage.input_tokens = event.input_tokens or 0
                reply.usage.output_tokens = event.output_tokens or 0
                reply.usage.cached_tokens = event.cache_read_tokens or 0
                reply.is_cut_short = event.finish_reason == "length"
            case events.AssistantMessageData():
                if event.content and not texts:
                    await on_text(event.content)
                reply.message.text += "".join(texts) or event.content
                texts = []
                for call in event.tool_requests or ():
                    text = written[call.tool_call_id] or json.dumps(call.arguments or {})
                    reply.message.tool_calls.add(
                        id=call.tool_call_id, name=call.name, arguments_json=text
                    )
                if (event.chunk_index or 0) + 1 >= (event.chunk_count or 1):
                    return reply
            # The caller knows better than Copilot what to leave out.
            case events.ModelCallFailureData(error_message=str(said)) if _OVERFLOW.search(said):
                raise _error_of(model, said)
            case events.SessionCompactionStartData() | events.SessionTruncationData():
                raise ContextTooLong(f"the request is too long for the model {model.id}")
            case events.ModelCallFailureData():
                written.clear()
                if texts:  # Its next try would repeat the text.
                    raise Unavailable("the reply from Copilot was cut off")
            case events.SessionErrorData():
                raise _error_of(model, f"{event.error_type}: {event.message}", event.status_code)
            case events.SessionIdleData():
                raise Unavailable("Copilot ended its turn with no reply")
            case Exception():
                raise _error_of(model, str(event))


async def _end(client: copilot.CopilotClient | None, cleanup: ExitStack) -> None:
    try:
        if client:
            await client.force_stop()
    finally:
        await asyncio.to_thread(cleanup.close)


def _late(model: Model) -> Error:
    return DeadlineExceeded(f"the model {model.id} did not answer in time")


def _error_of(model: Model, said: str, status: int | None = None) -> Error:
    for token in filter(None, (model.api_key, *_tokens().values())):
        said = said.replace(token, "[key]")
    said = clip(said, MAX_QUOTED_BYTES)
    if status == 402 or said.startswith("quota"):
        return NoCredit(f"the Copilot account has no quota left: {said}")
    if status == 429 or said.startswith("rate_limit"):
        return Busy(f"Copilot is limiting the rate of calls: {said}")
    if status in (401, 403) or _NO_LOGIN.search(said):  # Its words may quote a part of the token.
        return KeyRefused("Copilot has no token that it accepts; check LLM_API_KEY or GITHUB_TOKEN")
    if status == 413 or _OVERFLOW.search(said):
        return ContextTooLong(f"the request is too long for the model {model.id}: {said}")
    if status == 404 or _NO_MODEL.search(said):
        return UnknownModel(f"Copilot has no model {model.id!r}; check LLM_MODEL_ID: {said}")
    if status in (400, 422):
        return BadModelRequest(f"the model {model.id} refused the request: {said}")
    return Unavailable(f"Copilot failed: {said}")
