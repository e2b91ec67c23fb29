"""A remote agent as one of ours: each task sends a message there, and follows the remote task."""

import asyncio
import hashlib
import io
import re
import time
from contextlib import aclosing, suppress
from typing import Any

from a2a.types import a2a_pb2 as a2a
from a2a.utils.errors import TaskNotCancelableError, UnsupportedOperationError
from pydantic import BaseModel
from pydantic_core import from_json

from hailwire.rpc.content import text_of
from hailwire.rpc.errors import DeadlineExceeded, Error, FailedPrecondition, Unavailable, clip
from hailwire.sdk.agent import Agent
from hailwire.sdk.effect import Effect
from hailwire.sdk.tasks.task import Task
from hailwire.toolkits.a2a.parts import artifact_in, json_out, message_in, message_out
from hailwire.toolkits.a2a.remote import Remote
from hailwire.v1.message_pb2 import Message, Part

# A step follows for no longer than this, so that a stopping server need not wait long for it.
FOLLOW_SECONDS = 10
LONGEST_POLL_SECONDS = 30
RUNNING = (a2a.TASK_STATE_SUBMITTED, a2a.TASK_STATE_WORKING)
ASKING = (a2a.TASK_STATE_INPUT_REQUIRED, a2a.TASK_STATE_AUTH_REQUIRED)


class Standing(BaseModel):
    """Where the remote task stood at the end of a step."""

    task_id: str = ""
    context_id: str = ""
    state: int = a2a.TASK_STATE_SUBMITTED
    said: str = ""
    """Its status message, serialized, in hex."""
    copied: dict[str, tuple[int, str]] = {}
    """For each artifact, how many parts we have, and their digest."""
    value: Any = None
    changed_at: float = 0
    looked_at: float = 0

    @property
    def message(self) -> Message:
        return Message.FromString(bytes.fromhex(self.said))


def relay_agent(remote: Remote, silence_seconds: float) -> Agent:
    card, relay = remote.card, _Relay(remote, silence_seconds)
    tags = [tag[:100] for skill in card.skills for tag in skill.tags if tag]
    description = clip(remote.peer.description or card.description, 20_000)
    agent = Agent(
        remote.peer.name, description, [*dict.fromkeys(tags)][:100], task_concurrency=1000
    )
    agent.card.is_untrusted = True
    for skill in card.skills[:100] or [a2a.AgentSkill()]:
        name = re.sub(r"[^A-Za-z0-9_-]", "_", skill.id)[:100] or "default"
        if name not in relay.skills:
            relay.skills[name] = skill.id
            agent.task(name=name, description=clip(skill.description, 20_000))(relay.run)
    agent.on_cancel(relay.cancel)
    return agent


class _Relay:
    def __init__(self, remote: Remote, silence_seconds: float) -> None:
        self._remote = remote
        self._silence_seconds = silence_seconds
        self.skills: dict[str, str] = {}

    async def run(self, task: Task) -> Any:
        now: Standing = await task.step("send", self._send, task, task.message, Standing())
        pause, is_copied = 0.05, not now.task_id
        while now.state in (*RUNNING, *ASKING) or not is_copied:
            if now.state in ASKING and is_copied:
                answer = await task.ask(
                    now.message, sign_in=now.state == a2a.TASK_STATE_AUTH_REQUIRED
                )
                now, is_copied = (
                    await task.step("answer", self._send, task, answer.message, now),
                    False,
                )
                continue
            if is_copied:
                await task.sleep(pause)
            before, now = (
                now,
                await task.step("follow", self._follow, task, now, effect=Effect.READ_ONLY),
            )
            is_quiet = (
                now.changed_at == before.changed_at
                and now.looked_at - before.looked_at < FOLLOW_SECONDS + pause
            )
            pause, is_copied = min(pause * 2, LONGEST_POLL_SECONDS) if is_quiet else 0.05, True
            if now.state in RUNNING and now.looked_at - now.changed_at > self._silence_seconds:
                raise DeadlineExceeded(
                    f"{task.info.agent} gave no news for {self._silence_seconds:g} s"
                )
        return self._ending(task, now)

    async def cancel(self, task: Task) -> None:
        if remote_id := await task.step("find", self._remote_id, task, effect=Effect.READ_ONLY):
            await task.step("cancel", self._cancel, remote_id, effect=Effect.IDEMPOTENT)

    def _ending(self, task: Task, now: Standing) -> Any:
        reason = text_of(now.message.parts) or "it gave no reason"
        if now.state == a2a.TASK_STATE_REJECTED:
            task.reject(reason)
        if now.state != a2a.TASK_STATE_COMPLETED:
            ending = "was cancelled" if now.state == a2a.TASK_STATE_CANCELED else "failed"
            raise Error(f"the task of remote agent {task.info.agent!r} {ending}: {reason}")
        return now.message if now.value is None and now.said else now.value

    async def _send(self, task: Task, message: Message, before: Standing) -> Standing:
        request = a2a.SendMessageRequest()
        message_out(await _with_files_inline(task, message), request.message, "")
        request.message.message_id = hashlib.sha256(task.idempotency_key.encode()).hexdigest()[:32]
        request.message.role = a2a.ROLE_USER
        request.message.task_id = before.task_id
        if (
            conversation := task.info.conversation_id
        ):  # The same text in two spaces must differ there.
            request.message.context_id = hashlib.sha256(
                f"{task.info.space} {conversation}".encode()
            ).hexdigest()[:32]
        request.message.context_id = before.context_id or request.message.context_id
        json_out(task.metadata_json or "{}", request.metadata)
        if skill := self.skills[task.info.handler]:
            request.metadata["skill"] = skill
        now = before.model_copy(update={"state": a2a.TASK_STATE_WORKING, "changed_at": time.time()})
        with self._remote.translated():
            try:
                async with asyncio.timeout(self._remote.answer_seconds):
                    [reply] = [
                        each
                        async for each in self._remote.client.send_message(
                            request, context=self._remote.context
                        )
                    ]
            except UnsupportedOperationError:
                if not before.task_id:
                    raise
                return now  # It has moved on by itself, as after a sign-in.
        if reply.HasField("message"):
            now.state, now.said = a2a.TASK_STATE_COMPLETED, _hex(reply.message)
        elif not reply.task.id:
            raise FailedPrecondition(f"remote agent {task.info.agent!r} gave a task with no id")
        else:
            now.task_id, now.context_id = reply.task.id, reply.task.context_id
        return now

    async def _follow(self, task: Task, before: Standing) -> Standing:
        now, remote = before.model_copy(deep=True), self._remote
        artifacts: dict[str, a2a.Artifact] = {}
        with suppress(Unavailable, DeadlineExceeded), remote.translated():  # Then look again later.
            if remote.card.capabilities.streaming:
                with suppress(UnsupportedOperationError, TimeoutError):
                    async with asyncio.timeout(FOLLOW_SECONDS):
                        await self._stream(task, now, artifacts)
            if now.state not in RUNNING or not artifacts:
                request = a2a.GetTaskRequest(id=now.task_id, history_length=0)
                now.state = a2a.TASK_STATE_WORKING
                async with asyncio.timeout(remote.answer_seconds):
                    snapshot = await remote.client.get_task(request, context=remote.context)
                await _copy_snapshot(task, now, snapshot, artifacts)
        for artifact in artifacts.values():
            now.copied[artifact.artifact_id] = len(artifact.parts), _digest(artifact.parts)
        now.looked_at = time.time()
        if (now.state, now.said, now.copied) != (before.state, before.said, before.copied):
            now.changed_at = now.looked_at
        if now.state == a2a.TASK_STATE_COMPLETED:
            now.value = _value_of(list(artifacts.values()))
        return now

    async def _stream(self, task: Task, now: Standing, artifacts: dict[str, a2a.Artifact]) -> None:
        request = a2a.SubscribeToTaskRequest(id=now.task_id)
        events: Any = self._remote.streaming_client.subscribe(request, context=self._remote.context)
        async with aclosing(events):
            async for event in events:
                if event.HasField("task"):
                    await _copy_snapshot(task, now, event.task, artifacts)
                elif event.HasField("status_update"):
                    await _copy_status(task, now, event.status_update.status)
                elif event.HasField("artifact_update"):
                    update = event.artifact_update
                    is_added = update.append and update.artifact.artifact_id in artifacts
                    if is_added:
                        artifacts[update.artifact.artifact_id].parts.extend(update.artifact.parts)
                    else:
                        artifacts[update.artifact.artifact_id] = update.artifact
                    await task.emit(
                        artifact_in(update.artifact), replace=not is_added, close=update.last_chunk
                    )
                if now.state not in RUNNING:
                    return

    async def _remote_id(self, task: Task) -> str:
        async for update in task.mesh.task(task.text):
            if (
                update.kind == "result"
                and update.entry.step == "send#1"
                and update.entry.payload.json
            ):
                return Standing.model_validate_json(update.entry.payload.json).task_id
        return ""

    async def _cancel(self, remote_id: str) -> None:
        with self._remote.translated(), suppress(TaskNotCancelableError):
            await self._remote.client.cancel_task(
                a2a.CancelTaskRequest(id=remote_id), context=self._remote.context
            )


async def _copy_snapshot(
    task: Task, now: Standing, snapshot: a2a.Task, artifacts: dict[str, a2a.Artifact]
) -> None:
    """Emits only what we lack."""
    for artifact in snapshot.artifacts:
        name, parts = artifact.artifact_id, artifact.parts
        seen = artifacts.get(name)
        count, digest = (
            (len(seen.parts), _digest(seen.parts)) if seen else now.copied.get(name, (0, ""))
        )
        is_continued = _digest(parts[:count]) == digest
        update = artifact_in(artifact)
        del update.parts[: count if is_continued else 0]
        if update.parts:
            await task.emit(update, replace=not is_continued)
        artifacts[name] = artifact
    await _copy_status(task, now, snapshot.status)


async def _copy_status(task: Task, now: Standing, status: a2a.TaskStatus) -> None:
    said = _hex(status.message) if status.HasField("message") else ""
    is_news, now.state, now.said = said not in ("", now.said), status.state, said
    if is_news and status.state in RUNNING:
        await task.progress(now.message)


async def _with_files_inline(task: Task, message: Message) -> Message:
    """The remote agent has no key for our files."""
    whole = Message()
    whole.CopyFrom(message)
    for part in whole.parts:
        if part.HasField("file_id"):
            await task.mesh.download(part.file_id, content := io.BytesIO())
            part.raw = content.getvalue()
    return whole


def _value_of(artifacts: list[a2a.Artifact]) -> Any:
    """What a delegating task gets: a final artifact's lone data part, or else its text."""
    parts: list[Part] = list(artifact_in(artifacts[-1]).parts) if artifacts else []
    if len(parts) == 1 and parts[0].HasField("data_json"):
        return from_json(parts[0].data_json)
    return text_of(parts, "") or None


def _hex(message: a2a.Message) -> str:
    return message_in(message).SerializeToString().hex()


def _digest(parts: Any) -> str:
    return hashlib.sha256(
        b"".join(part.SerializeToString(deterministic=True) for part in parts)
    ).hexdigest()[:32]
