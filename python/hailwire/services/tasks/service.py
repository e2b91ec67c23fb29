import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from google.rpc.error_details_pb2 import ResourceInfo

from hailwire.cluster.partitions import partition_of
from hailwire.cluster.peers import Peers
from hailwire.rpc.call import Call
from hailwire.rpc.content import FINAL_STATES
from hailwire.rpc.errors import (
    Cancelled,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    OutOfRange,
    PermissionDenied,
    ResourceExhausted,
)
from hailwire.rpc.ids import new_id
from hailwire.rpc.request_ids import RequestId
from hailwire.services.tasks.deletion import payloads, removal
from hailwire.services.tasks.dream_access import hides_results
from hailwire.services.tasks.engine import Engine
from hailwire.services.tasks.holder import EngineHolder
from hailwire.services.tasks.human_input import replies
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.rerunning import forks
from hailwire.services.tasks.restarts import latest_in_chain, latest_of
from hailwire.services.tasks.search import listing
from hailwire.services.tasks.storage.journal_reader import JournalReader
from hailwire.services.tasks.validation import check_start
from hailwire.services.tasks.views import with_content
from hailwire.services.tasks.waiting import signal_urls
from hailwire.store.store import Store
from hailwire.v1 import task_pb2 as pb
from hailwire.v1.journal_pb2 import (
    ENTRY_KIND_FINISHED,
    ENTRY_KIND_OUTCOME,
    ENTRY_KIND_RESULT,
    TASK_STATE_CANCELED,
)

BACKLOG_RETRY_SECONDS = 5

_RESULTS = (ENTRY_KIND_RESULT, ENTRY_KIND_OUTCOME)
_QUOTING = (*_RESULTS, ENTRY_KIND_FINISHED)


class TaskService:
    def __init__(
        self,
        holder: EngineHolder,
        store: Store,
        peers: Peers,
        max_queued: int,
        http_url: Callable[[], str],
    ) -> None:
        self._holder = holder
        self._store = store
        self._max_queued = max_queued
        self._http_url = http_url
        self._peers = peers
        peers.serve_as_owner(
            removal.REMOVE_TASKS,
            lambda page, _: removal.remove_listed(holder.engine.task_store, page),
        )

    async def start_task(self, request: pb.StartTaskRequest, call: Call) -> pb.StartTaskResponse:
        if call.identity.task:
            raise PermissionDenied(
                "a task starts others with delegate or spawn, which its allowance counts"
            )
        call.identity.require(f"task:{request.agent}")
        check_start(request)
        engine, task = self._holder.engine, None
        if request.request_id:
            request_id = RequestId.of(call, request.request_id)
            task_id = _task_id(call.space, request.agent, request_id.scoped)
            # Earlier versions made a task's id from the request id alone.
            unscoped = _task_id(call.space, request.agent, request_id.given), call.identity.key_id
            if task := await engine.task_store.load(task_id, unscoped):
                if not await _is_saved(engine, task):
                    return await self.start_task(request, call)
                is_same = await _was_started_by(request, task, engine)
                first = ResourceInfo(resource_type="task", resource_name=task.id)
                request_id.require_same(is_same, "", "task", first)
        else:
            task_id = new_id()
        if not (task or call.acting_for):
            self._check_backlog(engine, call)
        task = task or engine.lifecycle.create(
            task_id,
            request,
            call.identity,
            call.space,
            traceparent=call.traceparent,
            partition=partition_of(task_id) if request.request_id else None,
        )
        if not await _is_saved(engine, task):
            return await self.start_task(request, call)
        # A repeat may have found the task of an agent's other key.
        waits = request.wait_ms and is_visible(task.task, call)
        # The task has been accepted. An error now would be repeated, and start a second task.
        with suppress(TimeoutError, Error):
            has_ended = waits and await _ends_within(engine, task, request.wait_ms / 1000, call)
            # Revoking a key ends its streams, but not this wait.
            if has_ended and call.identity.key_id not in engine.task_store.keyring.revoked_ids:
                return pb.StartTaskResponse(
                    task=await self._read(engine, task, call), has_ended=True
                )
        return pb.StartTaskResponse(task=task.saved_task())

    async def get_task(self, request: pb.GetTaskRequest, call: Call) -> pb.GetTaskResponse:
        find = self._find_latest if request.wants_latest else self._find
        engine, task = await find(request.id, call)
        while not task.saved:  # A successor that has only just been made.
            await engine.task_store.committed()
            task = await latest_of(engine.task_store, task)
        return pb.GetTaskResponse(task=await self._read(engine, task, call))

    async def await_task(self, request: pb.AwaitTaskRequest, call: Call) -> None:
        engine, task = await self._find_latest(request.id, call)
        while True:
            if task.task.next_id:
                task = await latest_of(engine.task_store, task)
            if task.is_finished or (request.or_prompt and task.task.prompts):
                saved = task.saved_task()
                if saved.state in FINAL_STATES or (request.or_prompt and saved.prompts):
                    break
            await engine.task_store.grown(task)
        await call.send(pb.AwaitTaskResponse(task=await self._read(engine, task, call)))

    async def watch_task(self, request: pb.WatchTaskRequest, call: Call) -> None:
        (engine, task), after = await self._find(request.id, call), request.after_sequence
        if after > task.saved_sequence:
            raise OutOfRange(f"task {task.id} has only {task.saved_sequence} entries")
        if request.wants_worker_data:
            call.identity.require(f"agent:{task.task.agent}")
            if call.identity.task:
                raise PermissionDenied("a task cannot read the data that is kept for workers")
        reader = JournalReader(engine.task_store, task)
        is_hidden = hides_results(task.task, call)
        while True:
            saved = task.saved_task()
            if after < saved.last_sequence:
                entries = await reader.read(after, saved.last_sequence)
                if not entries:
                    raise NotFound(f"task {task.id} has been deleted")
                _pass_on_mark(task, call)
                after, open_ids = entries[-1].sequence, [prompt.id for prompt in saved.prompts]
                response = pb.WatchTaskResponse(entries=entries, open_prompt_ids=open_ids)
                for entry in () if request.wants_worker_data else response.entries:
                    if entry.kind in _RESULTS and entry.HasField("payload"):
                        entry.payload.ClearField("worker_data")
                for entry in response.entries if is_hidden else ():
                    if entry.kind in _QUOTING and entry.payload.json:
                        entry.payload.json = ""
                    if entry.payload.step_arguments_json:
                        entry.payload.ClearField("step_arguments_json")
                await call.send(response)
                if entries[-1].kind == ENTRY_KIND_FINISHED:  # Even if a retry has come since.
                    return
            elif saved.state in FINAL_STATES and task.is_finished:
                return
            else:
                await engine.task_store.grown(task)

    async def list_tasks(self, request: pb.ListTasksRequest, call: Call) -> pb.ListTasksResponse:
        for verb in ("task", "oversee") if request.needs_oversight else ():
            call.identity.require(f"{verb}:{request.agent or '*'}")
        # Otherwise a task that changes state meanwhile could be missed, or listed twice.
        return await self._store.read_snapshot(listing.page, listing.query_of(request, call))

    async def answer_task(self, request: pb.AnswerTaskRequest, call: Call) -> pb.AnswerTaskResponse:
        engine, task = await self._find_latest(request.id, call)
        async with _refusing_once_saved(engine):
            await replies.answer(engine, task, request, call)
        return pb.AnswerTaskResponse(task=await _once_saved(engine, task))

    async def approve_call(
        self, request: pb.ApproveCallRequest, call: Call
    ) -> pb.ApproveCallResponse:
        engine, task = await self._find_latest(request.id, call)
        async with _refusing_once_saved(engine):
            await replies.approve(engine, task, request, call)
        return pb.ApproveCallResponse(task=await _once_saved(engine, task))

    async def resolve_step(
        self, request: pb.ResolveStepRequest, call: Call
    ) -> pb.ResolveStepResponse:
        engine, task = await self._find_latest(request.id, call)
        async with _refusing_once_saved(engine):
            warning = await replies.resolve(engine, task, request, call)
        return pb.ResolveStepResponse(task=await _once_saved(engine, task), warning=warning)

    async def signal_task(self, request: pb.SignalTaskRequest, call: Call) -> pb.SignalTaskResponse:
        engine, task = await self._find_latest(request.id, call)
        return pb.SignalTaskResponse(is_repeat=not await engine.signals.send(task, request, call))

    async def get_signal_url(
        self, request: pb.GetSignalUrlRequest, call: Call
    ) -> pb.GetSignalUrlResponse:
        engine, task = await self._find_latest(request.id, call)
        path = await signal_urls.path_for(engine.task_store, task, request, call.identity.key_id)
        return pb.GetSignalUrlResponse(url=self._http_url() + path)

    async def cancel_task(self, request: pb.CancelTaskRequest, call: Call) -> pb.CancelTaskResponse:
        engine, task = await self._find_latest(request.id, call)
        async with _refusing_once_saved(engine):
            replies.require_unfinished(task, "cancel")
        reason = f"cancelled by {call.caller}"
        if request.is_forced:
            replies.require_authority(task, f"{task.task.agent}.*", call)
            reason += " with force"
        error = Cancelled(reason + (f": {request.reason}" if request.reason else ""))
        engine.lifecycle.stop(task, TASK_STATE_CANCELED, error, call.caller, not request.is_forced)
        return pb.CancelTaskResponse(task=await engine.once_ended(task))

    async def retry_task(self, request: pb.RetryTaskRequest, call: Call) -> pb.RetryTaskResponse:
        engine, task = await self._find_latest(request.id, call)
        _refuse_tasks(call, "retry")
        if task.task.caller_id != call.identity.key_id:
            replies.require_authority(task, f"{task.task.agent}.{task.task.handler}", call)
        if request.is_dry_run:
            return await engine.reruns.preview(task)
        self._check_backlog(engine, call)
        async with _refusing_once_saved(engine):
            await engine.reruns.retry(task, call.caller, request.last_sequence)
        return pb.RetryTaskResponse(task=await _once_saved(engine, task))

    async def fork_task(self, request: pb.ForkTaskRequest, call: Call) -> pb.ForkTaskResponse:
        engine, source = await self._find(request.id, call)
        _refuse_tasks(call, "fork")
        fork = await forks.prepare(engine, source, request.step, call)
        response = fork.repeated()
        if not request.is_dry_run:
            scoped = RequestId.of(call, request.request_id).scoped
            origin = f"{source.id}\0{fork.step}"
            task_id = _task_id(call.space, origin, scoped) if scoped else new_id()
            if not (task := await engine.task_store.load(task_id)):
                self._check_backlog(engine, call)
                task = fork.create(engine, task_id, request.may_repeat_effects, call)
            response.task.CopyFrom(await _once_saved(engine, task))
        return response

    async def delete_task(self, request: pb.DeleteTaskRequest, call: Call) -> pb.DeleteTaskResponse:
        engine, task = await self._find(request.id, call)
        if not task.is_finished:
            raise FailedPrecondition(f"task {task.id} has not finished; cancel it first")
        if task.record.parent_step:
            raise FailedPrecondition(
                f"task {task.id} goes with task {task.task.root_id}; delete that"
            )
        await asyncio.shield(engine.task_store.background.start(engine.remove(task)))
        return pb.DeleteTaskResponse()

    async def prune_tasks(self, request: pb.PruneTasksRequest, call: Call) -> pb.PruneTasksResponse:
        if not request.filter.HasField("before_time"):
            raise InvalidArgument.for_fields("bad filter", [("filter.before_time", "is required")])
        query = listing.query_of(request.filter, call)
        return await removal.prune(self._store, self._peers, query, request.is_dry_run)

    async def erase_payloads(
        self, request: pb.ErasePayloadsRequest, call: Call
    ) -> pb.ErasePayloadsResponse:
        engine, task = await self._find(request.id, call, or_successor=True)
        erasure = payloads.erase_payloads(
            engine, request.id, call.space, task.partition, set(request.source_ids)
        )
        erased_count = await asyncio.shield(engine.task_store.background.start(erasure))
        await self._store.scrub()
        return pb.ErasePayloadsResponse(erased_count=erased_count)

    def _check_backlog(self, engine: Engine, call: Call) -> None:
        if not engine.claims.queue.shares.has_room(
            call.identity.key_id, call.space, self._max_queued
        ):
            fault = f"too many tasks are queued, and key {call.caller!r} has its share"
            raise ResourceExhausted.for_now(fault, BACKLOG_RETRY_SECONDS)

    async def _find_latest(self, task_id: str, call: Call) -> tuple[Engine, LiveTask]:
        """The task, or what it has gone on as."""
        engine, task = await self._find(task_id, call, or_successor=True)
        if task.task.next_id and (task := await latest_of(engine.task_store, task)).task.next_id:
            raise NotFound(f"task {task.id} went on as {task.task.next_id}, which has been deleted")
        return engine, task

    async def _find(
        self, task_id: str, call: Call, or_successor: bool = False
    ) -> tuple[Engine, LiveTask]:
        engine = self._holder.engine
        task = await engine.task_store.load(task_id)
        if not task and or_successor:
            task = await latest_in_chain(engine.task_store, task_id)
        if not task or not is_visible(task.task, call):
            raise NotFound(f"this space has no task {task_id!r}")
        if call.identity.task and not call.identity.task.may_reach(
            each.id for each in task.lineage()
        ):
            raise PermissionDenied(
                "a task whose allowance names its tools can reach only its own tree"
            )
        if not (task.saved or await _is_saved(engine, task)):
            return await self._find(task_id, call, or_successor)
        return engine, task

    async def _read(self, engine: Engine, task: LiveTask, call: Call) -> pb.Task:
        shown = await with_content(engine.task_store, task)
        if hides_results(shown, call):
            shown.result_json = ""
        _pass_on_mark(task, call)
        return shown


def _refuse_tasks(call: Call, verb: str) -> None:
    if call.identity.task or call.acting_for:
        raise PermissionDenied(
            f"only a caller with its own key can {verb} a task, since no allowance counts that"
        )


def _task_id(space: str, agent: str, request_id: str) -> str:
    return hashlib.blake2b(f"{space}\0{agent}\0{request_id}".encode(), digest_size=15).hexdigest()


async def _was_started_by(request: pb.StartTaskRequest, task: LiveTask, engine: Engine) -> bool:
    """The allowance is not compared, since a retry may work its deadline out again."""
    if not (entries := await engine.task_store.entries(task, 0, 1)):
        raise NotFound(f"task {task.id} has been deleted")
    said = entries[0].payload.message, entries[0].payload.json
    return (
        request.handler in ("", task.task.handler)
        and request.conversation_id == task.task.conversation_id
        and (entries[0].is_erased or said == (request.message, request.metadata_json))
    )


async def _is_saved(engine: Engine, task: LiveTask) -> bool:
    """False if another server has saved a task with its id first, which a new look will find."""
    await engine.task_store.committed()
    return bool(task.saved)


async def _ends_within(engine: Engine, task: LiveTask, seconds: float, call: Call) -> bool:
    if call.deadline:
        seconds = min(seconds, (call.deadline - time.monotonic()) / 2)
    async with asyncio.timeout(seconds):
        while not (task.is_finished or task.task.prompts) or task.has_unsaved_entries:
            # Otherwise the call might be cut off, as if it had failed.
            if engine.calls.is_draining:
                return False
            await engine.task_store.grown(task)
    return task.is_finished and not task.task.next_id


@asynccontextmanager
async def _refusing_once_saved(engine: Engine) -> AsyncIterator[None]:
    """A caller takes "no open prompt" to mean that its earlier try counted, which must be true."""
    try:
        yield
    except FailedPrecondition:
        await engine.task_store.committed()
        raise


async def _once_saved(engine: Engine, task: LiveTask) -> pb.Task:
    await engine.task_store.committed()
    return task.saved_task()


def is_visible(task: pb.Task, call: Call) -> bool:
    is_own = task.caller_id == call.identity.key_id
    return (
        task.space == call.space
        and f"task:{task.agent}" in call.identity.grants
        and (is_own or f"oversee:{task.agent}" in call.identity.grants)
    )


def _pass_on_mark(task: LiveTask, call: Call) -> None:
    if task.task.is_untrusted and call.identity.task:
        call.identity.task.taint()
