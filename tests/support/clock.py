"""A wall clock that tests move by hand, and schedules that go by it."""

import datetime

from tests.support.calls import ask


class Clock:
    def __init__(self, installation, start):
        self._installation = installation
        self.now = datetime.datetime.fromisoformat(start).timestamp()

    def __call__(self):
        return self.now

    def move_to(self, instant):
        self.now = datetime.datetime.fromisoformat(instant).timestamp()
        if server := self._installation.server:  # Or it would look only two seconds later.
            server.services.schedules.alarm.note(0)


async def schedule(mesh, name, **fields):
    return (await ask(mesh, "ScheduleService/SaveSchedule", name=name, **fields)).schedule


async def schedules(mesh):
    found = (await ask(mesh, "ScheduleService/ListSchedules")).schedules
    return {each.definition.name: each for each in found}


async def runs_of(mesh, name):
    """Oldest first."""
    return (await ask(mesh, "TaskService/ListTasks", conversation_id=f"schedule/{name}")).tasks[
        ::-1
    ]


async def inbox(mesh):
    return [each.entry for each in await ask(mesh, "InboxService/WatchInbox")]
