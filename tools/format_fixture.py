"""Writes a small data folder of today's format, as `tests/formats/NAME.zip`.

Make one for each release, and never make it again: every later version must open it. Its keys
guard nothing else.
"""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

from hailwire import Agent, Task
from hailwire.server.backups import back_up
from hailwire.server.server import Server
from hailwire.settings import Settings
from hailwire.v1.conversation_pb2 import AppendTurnsRequest, Turn
from hailwire.v1.schedule_pb2 import SaveScheduleRequest

FOLDER = Path(__file__).parent.parent / "tests" / "formats"


def shop_agent(payments: list[str]) -> Agent:
    shop = Agent("shop")

    @shop.task
    async def order(task: Task) -> str:
        await task.step("pay", payments.append, task.text)
        return f"{task.text} to {(await task.ask('Where to?')).text}"

    return shop


async def fill(settings: Settings) -> None:
    async with Server(settings, [shop_agent([])], listens=False) as server:
        mesh = server.mesh
        cat = (await mesh.call("save_memory", content="Ada has a cat"))["memory"]["id"]
        await mesh.call("update_memory", id=cat, content="Ada has a grey cat")
        await mesh.call(
            "save_triple", subject="Ada", predicate="has", object="cat", source_ids=[cat]
        )
        await mesh.call("save_skill", name="tea", summary="Brew tea", body="Boil water.")
        await mesh.call("add_rule", text="Be brief")
        said = AppendTurnsRequest(conversation_id="c", turns=[Turn(content="Hello")])
        await mesh.send("ConversationService/AppendTurns", said)
        await mesh.upload(b"a,b", name="table.csv")
        plan = SaveScheduleRequest(name="far", agent="shop", local_time="2999-01-01T00:00Z")
        await mesh.send("ScheduleService/SaveSchedule", plan)
        await (await mesh.start("shop", "tea")).wait()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(fill(settings := Settings(data=Path(scratch) / "data")))
        back_up(settings, Path(scratch) / "backup")
        shutil.make_archive(str(FOLDER / sys.argv[1]), "zip", Path(scratch) / "backup")


if __name__ == "__main__":
    main()
