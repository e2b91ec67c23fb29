"""Follows a turn of a chat from its beginning."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from hailwire.gateways.a2a.callers import Caller
from hailwire.gateways.chat.events import CaughtUp, End, Event, Waiting
from hailwire.gateways.chat.journal import JournalEvents
from hailwire.rpc.call import pull
from hailwire.v1.task_pb2 import Task, WatchTaskRequest


async def follow(caller: Caller, task: Task) -> AsyncGenerator[Event]:
    """The turn's events up to its End, through the task's restarts. Leaving cancels nothing.

    `task` is as it was just read or started. An Error is raised if the server stops or the key is
    revoked, and following again then gives the same events.
    """
    journal = JournalEvents(task.id, is_successor=bool(task.first_id))
    is_caught_up = False
    while True:
        request, next_id = WatchTaskRequest(id=journal.task_id), ""
        stream = pull(caller.router.dispatch, request, caller.call("TaskService/WatchTask"))
        async with aclosing(stream):
            async for response in stream:
                for entry in response.entries:
                    for event in journal.of(entry):
                        if not is_caught_up and isinstance(event, End):
                            yield CaughtUp()
                        yield event
                        if isinstance(event, End):
                            return
                last = response.entries[-1]
                next_id = last.child_id if last.is_restart else ""
                is_behind = journal.task_id == task.id and last.sequence < task.last_sequence
                if is_behind or next_id:
                    continue
                if not is_caught_up:
                    is_caught_up = True
                    yield CaughtUp()
                # The two differ while entries that open or close a prompt are yet to be read.
                if journal.prompts and journal.prompts.keys() == set(response.open_prompt_ids):
                    yield Waiting(journal.task_id, tuple(journal.prompts.values()))
        if not next_id:
            return
        journal = JournalEvents(next_id, is_successor=True, usage=journal.usage)
