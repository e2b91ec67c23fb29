"""The list of tasks, and its search."""

import re
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urlencode

from google.protobuf.timestamp_pb2 import Timestamp
from starlette.responses import Response

from hailwire.gateways.console.request_context import PAGE_SIZE, RequestContext, get
from hailwire.gateways.console.timeline import took_seconds
from hailwire.rpc.content import state_name
from hailwire.rpc.errors import InvalidArgument
from hailwire.settings import seconds_in
from hailwire.v1.journal_pb2 import TaskState
from hailwire.v1.task_pb2 import ListTasksRequest, ListTasksResponse, Task
from hailwire.views.task_filter import describe_labels, labels_in, task_filter

STATES = [state_name(state) for state in TaskState.values() if state]
FILTERS = ("q", "agent", "state", "labels", "conversation", "parent", "newer", "older")
# Instants, as in a link from the overview.
BOUNDS = ("since", "before")
# No index has the inputs, so a search for text reads this many at a time.
SEARCHED_TASKS = 1000

_ID_PREFIX = re.compile(r"[0-9a-f]{4,64}")
_BETWEEN_LABELS = re.compile(r"\s*,\s*(?=[\w./-]+=)")

Value = TypeVar("Value")


@get("/tasks")
async def tasks(ctx: RequestContext) -> Response:
    matching, found, searched_count, fault = ListTasksRequest(), ListTasksResponse(), None, None
    try:
        matching = _matching(ctx)
        found, searched_count = await _search(ctx, matching, ctx["q"].strip())
    except InvalidArgument as error:  # Shown beside the form, so that what was typed is kept.
        fault = error
    cards = [e.card for e in await ctx.mesh.discover(include_down=True) if e.card.handlers]
    targets = [n for c in cards for n in (c.name, *(f"{c.name}.{h.name}" for h in c.handlers))]
    query = {name: ctx[name] for name in (*FILTERS, *BOUNDS, "page") if ctx[name]}
    response = ctx.page(
        "tasks",
        matching=matching,
        found=found,
        searched_count=searched_count,
        fault=fault,
        targets=dict.fromkeys([*targets, *filter(None, [ctx["agent"]])]),
        may_start=any(ctx.may(f"task:{card.name}") for card in cards),
        states=STATES,
        is_filtered=bool(query.keys() - {"page"}),
        query=urlencode(query),
        took_seconds=took_seconds,
    )
    response.status_code = 400 if fault else 200
    return response


def list_url(ctx: RequestContext, matching: ListTasksRequest) -> str:
    return ctx.url(
        "/tasks",
        agent=".".join(filter(None, [matching.agent, matching.handler])),
        state=matching.state and state_name(matching.state),
        labels=describe_labels(matching),
        conversation=matching.conversation_id,
    )


def typed_labels(ctx: RequestContext) -> dict[str, str]:
    return _typed(ctx, "labels", lambda text: labels_in(_BETWEEN_LABELS.split(text))) or {}


def _matching(ctx: RequestContext) -> ListTasksRequest:
    newer, older = (_typed(ctx, name, seconds_in) for name in ("newer", "older"))
    matching = task_filter(ctx["agent"], ctx["state"], newer, older)
    for name, bound in zip(BOUNDS, (matching.since_time, matching.before_time), strict=True):
        if instant := _typed(ctx, name, _instant):
            bound.CopyFrom(instant)
    matching.labels.update(typed_labels(ctx))
    matching.conversation_id = ctx["conversation"].strip()
    matching.parent_id = ctx["parent"].strip()
    matching.page_token, matching.wants_inputs = ctx["page"], True
    return matching


def _instant(text: str) -> Timestamp:
    instant = Timestamp()
    try:
        instant.FromJsonString(text)
    except ValueError:
        raise ValueError("takes a time such as 2030-01-31T12:00:00Z") from None
    return instant


def _typed(ctx: RequestContext, name: str, parse: Callable[[str], Value]) -> Value | None:
    try:
        return parse(text) if (text := ctx[name].strip()) else None
    except ValueError as fault:
        raise InvalidArgument(f"The field “{name.capitalize()}” {fault}.") from None


async def _search(
    ctx: RequestContext, matching: ListTasksRequest, text: str
) -> tuple[ListTasksResponse, int | None]:
    """Those whose ids start with the text, or else those with its words and how many were read."""

    async def ask(request: ListTasksRequest) -> ListTasksResponse:
        request.MergeFrom(matching)
        response: ListTasksResponse = await ctx.mesh.send("TaskService/ListTasks", request)
        return response

    if not text or _ID_PREFIX.fullmatch(text):
        found = await ask(ListTasksRequest(id_prefix=text, page_size=PAGE_SIZE, wants_total=True))
        if found.tasks or not text:
            return found, None
    read = await ask(ListTasksRequest(page_size=SEARCHED_TASKS))
    matches = [number for number, task in enumerate(read.tasks, 1) if _has_words(task, text)]
    if len(matches) > PAGE_SIZE:  # Only the server can make the token that follows the last shown.
        read = await ask(ListTasksRequest(page_size=matches[PAGE_SIZE - 1]))
    shown = [task for task in read.tasks if _has_words(task, text)]
    return ListTasksResponse(tasks=shown, next_page_token=read.next_page_token), len(read.tasks)


def _has_words(task: Task, text: str) -> bool:
    known = f"{task.agent}.{task.handler} {task.input_excerpt} {describe_labels(task)}".casefold()
    return all(word in known for word in text.casefold().split())
