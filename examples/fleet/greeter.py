"""Run with `hailwire run greeter.py`. HAILWIRE_URL alone picks the wire, for all three files."""

from hailwire import Agent, Effect, Event

agent = Agent("greeter", description="Greets people.", capabilities=["greeting"])


@agent.tool(effect=Effect.READ_ONLY)
async def greet(name: str) -> str:
    """Greet someone by name."""
    return f"{agent.config.get('greeting', 'Hello')}, {name}!"


@agent.on("visitors.*")
async def note(event: Event) -> None:
    print(f"{event.topic}: {event.data['name']}")
