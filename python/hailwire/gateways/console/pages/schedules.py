from starlette.responses import Response

from hailwire.gateways.console.visit import Visit, get, post


@get("/schedules")
async def schedules(visit: Visit) -> Response:
    return visit.page("schedules", found=await visit.ask_page("ScheduleService/ListSchedules"))


@post("/schedules/pause")
async def pause(visit: Visit) -> Response:
    await visit.ask(
        "ScheduleService/PauseSchedule", name=visit["name"], resumes=bool(visit["resumes"])
    )
    return visit.back()


@post("/schedules/run")
async def run(visit: Visit) -> Response:
    started = await visit.ask("ScheduleService/RunSchedule", name=visit["name"])
    return visit.go(visit.url(f"/tasks/{started.task_id}"))


@post("/schedules/remove")
async def remove(visit: Visit) -> Response:
    await visit.ask("ScheduleService/DeleteSchedule", name=visit["name"])
    return visit.back("The schedule is removed.")
