from hailwire import Agent, Effect

agent = Agent("greeter", description="Greets people.", capabilities=["greeting"])


@agent.tool(effect=Effect.READ_ONLY)
async def greet(name: str, greeting: str = "Hello") -> str:
    """Greet someone by name."""
    return f"{greeting}, {name}!"
