"""A space dreams some hours after it has been talked to, so an idle one costs nothing."""

import datetime
import time
from collections import OrderedDict
from contextlib import suppress

from hailwire.rpc.errors import PermissionDenied, ResourceExhausted
from hailwire.sdk.tasks.task import Task
from hailwire.v1.schedule_pb2 import SaveScheduleRequest

KEPT_SPACES = 10_000


class DreamTimes:
    def __init__(self, hours: float) -> None:
        self._hours = hours
        self._due: OrderedDict[str, float] = OrderedDict()

    async def ensure(self, task: Task) -> None:
        if time.time() >= self._due.get(task.info.space, 0) and not task.info.is_untrusted:
            await self.set(task, keeps_existing=True)

    async def set(self, task: Task, keeps_existing: bool = False) -> None:
        if not self._hours:
            return
        due = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=self._hours)
        request = SaveScheduleRequest(
            name=f"{task.info.agent}'s dream",
            agent=f"{task.info.agent}.dream",
            local_time=due.isoformat(timespec="seconds"),
            is_patrol=True,
            keeps_existing=keeps_existing,
        )
        with suppress(PermissionDenied, ResourceExhausted):
            saved = (await task.mesh.send("ScheduleService/SaveSchedule", request)).schedule
            for text in saved.next_times[:1]:
                self._due[task.info.space] = datetime.datetime.fromisoformat(text).timestamp()
        if len(self._due) > KEPT_SPACES:
            self._due.popitem(last=False)
