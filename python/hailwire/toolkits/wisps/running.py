"""Runs a batch of wisps inside a task. Each step is one of the task's own."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from pydantic_core import to_json

from hailwire.rpc.errors import DataLoss, Error, InvalidArgument
from hailwire.rpc.json_text import load_json
from hailwire.rpc.model_errors import ACCOUNT_PROBLEMS, Moderated, RateLimited
from hailwire.sdk.effect import Effect
from hailwire.sdk.models import complete
from hailwire.sdk.tasks.task import Task
from hailwire.sdk.tasks.values import is_erasure
from hailwire.toolkits.wisps.definitions import TEMPLATE, Step, Wisp, faults_in
from hailwire.v1.model_pb2 import TIER_LOW, ChatMessage, ChatRequest
from hailwire.v1.tool_pb2 import Tool

AT_ONCE = 10
MAX_ITEMS = 100
MAX_FILLED_CHARACTERS = 2**21

ListTools = Callable[[], Awaitable[Mapping[str, Tool]]]


async def run_wisps(task: Task, wisps: Sequence[Wisp], list_tools: ListTools) -> dict[str, Any]:
    """One that fails does not stop the others."""

    async def check(wisps: Sequence[Wisp]) -> Any:
        tools = await list_tools()
        names = {s.tool: tools[s.tool].name for w in wisps for s in w.steps if s.tool in tools}
        return names, ["; ".join(faults_in(wisp, tools)) for wisp in wisps]

    names, faults = await task.step("check wisps", check, wisps, effect=Effect.READ_ONLY)
    outcomes = [_failure("structural", "", fault) for fault in faults]
    waiting = (position for position, fault in enumerate(faults) if not fault)

    async def work() -> None:
        for position in waiting:
            outcomes[position] = await _run(task, wisps[position], names)

    workers = [work() for _ in range(min(AT_ONCE, len(wisps)))]
    for ending in filter(None, await asyncio.gather(*workers, return_exceptions=True)):
        raise ending
    failed = sum(each["status"] == "failed" for each in outcomes)
    described = [{"description": w.description} | o for w, o in zip(wisps, outcomes, strict=True)]
    return {"succeeded": len(wisps) - failed, "failed": failed, "wisps": described}


async def _run(task: Task, wisp: Wisp, names: Mapping[str, str]) -> dict[str, Any]:
    known: dict[str, Any] = {"steps": {}}
    result, skip_to, skipped = None, "", {}
    for step in wisp.steps:
        if skip_to not in ("", step.id):
            continue
        try:
            result, skip_to = await _perform(task, step, known, names), ""
            known["steps"][step.id] = {"result": result}
        except Error as error:
            if is_erasure(error):
                raise
            # Skipping for these would pass over input that nothing is wrong with.
            is_blocked = isinstance(error, (*ACCOUNT_PROBLEMS, RateLimited))
            if is_blocked or not (skip_to := step.skip_to):
                return _failure(_class_of(error, step), step.id, str(error))
            skipped[step.id] = str(error)
    return {"status": "succeeded", "result": result} | (
        {"failed_steps": skipped} if skipped else {}
    )


async def _perform(task: Task, step: Step, known: dict[str, Any], names: Mapping[str, str]) -> Any:
    if step.for_each and "item" not in known:
        items = _filled(step.for_each, known)
        if not isinstance(items, list) or len(items) > MAX_ITEMS:
            raise InvalidArgument(f"for_each needs a list of at most {MAX_ITEMS} items")
        return [await _perform(task, step, known | {"item": item}, names) for item in items]
    if step.tool:
        return await task.call(names[step.tool], _filled(step.arguments, known))

    async def ask(prompt: str, schema: dict[str, Any]) -> Any:
        request = ChatRequest(messages=[ChatMessage(role="user", text=prompt)], tier=TIER_LOW)
        request.output_schema_json = to_json(schema).decode() if schema else ""
        text = (await complete(task.mesh, request)).message.text
        return load_json(text, "the reply") if schema else text

    await task.saved()
    prompt = _text_of(_filled(step.prompt, known))
    return await task.step("wisp model", ask, prompt, step.output_schema, effect=Effect.READ_ONLY)


def _filled(value: Any, known: dict[str, Any]) -> Any:
    """A template that stands alone keeps its value's type. What is filled in is not read again."""
    if isinstance(value, dict):
        return {name: _filled(each, known) for name, each in value.items()}
    if isinstance(value, list):
        return [_filled(each, known) for each in value]
    if not isinstance(value, str) or "{{" not in value:
        return value
    if whole := TEMPLATE.fullmatch(value):
        return _at(whole[1], known)
    pieces, room = TEMPLATE.split(value), MAX_FILLED_CHARACTERS
    for position in range(1, len(pieces), 2):
        pieces[position] = _text_of(_at(pieces[position], known))
        if (room := room - len(pieces[position])) < 0:
            raise InvalidArgument(f"a filled template is over {MAX_FILLED_CHARACTERS:,} characters")
    return "".join(pieces)


def _at(path: str, value: Any) -> Any:
    try:
        for name in path.split("."):
            value = value[int(name)] if isinstance(value, list) else value[name]
    except (LookupError, TypeError, ValueError):
        raise InvalidArgument(f"there is nothing at {{{{{path}}}}}") from None
    return value


def _text_of(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value).decode()


def _class_of(error: Error, step: Step) -> str:
    if isinstance(error, InvalidArgument | Moderated):
        return "data"
    return "judgment" if step.prompt and isinstance(error, DataLoss) else "external"


def _failure(failure_class: str, step_id: str, cause: str) -> dict[str, Any]:
    return {"status": "failed", "failure": failure_class, "step": step_id, "error": cause}
