"""Finds a greeter by its capability, calls it and tells the fleet."""

import asyncio

import hailwire


async def main() -> None:
    async with hailwire.connect() as mesh:
        greeter, *_ = await mesh.discover("greeting")
        print(await mesh.call(f"{greeter.card.name}.greet", name="Ada"))
        await mesh.publish("visitors.greeted", {"name": "Ada"})


asyncio.run(main())
