"""What an agent offers. `running` puts it on the mesh."""

from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar, overload

from hailwire.rpc.errors import InvalidArgument
from hailwire.rpc.rules import check_rules
from hailwire.sdk.definition import Definition
from hailwire.sdk.effect import Effect
from hailwire.sdk.mesh import Mesh
from hailwire.sdk.running import DRAIN_SECONDS, RunningAgent, run_agent
from hailwire.sdk.tools import FunctionTool, ToolMiddleware
from hailwire.v1.registry_pb2 import AgentCard

Function = TypeVar("Function", bound=Callable[..., Any])


class Agent:
    def __init__(self, name: str, description: str = "", capabilities: Iterable[str] = ()) -> None:
        labels = [capabilities] if isinstance(capabilities, str) else capabilities
        card = AgentCard(name=name, description=description, capabilities=labels)
        _check(card)
        self.name = name
        self._definition = Definition(card)

    @property
    def card(self) -> AgentCard:
        return self._definition.card

    @overload
    def tool(self, function: Function, /) -> Function: ...

    @overload
    def tool(
        self,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        effect: Effect = Effect.UNSAFE,
        schema: dict[str, Any] | None = None,
    ) -> Callable[[Function], Function]: ...

    def tool(
        self,
        function: Function | None = None,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        effect: Effect = Effect.UNSAFE,
        schema: dict[str, Any] | None = None,
    ) -> Function | Callable[[Function], Function]:
        """Offers a sync or async function as the tool `AGENT.NAME`.

        Its schema comes from its type hints and docstring, unless `schema` gives a JSON Schema.
        """

        def add(function: Function) -> Function:
            full_name = f"{self.name}.{name or function.__name__}"
            if full_name in self._definition.tools:
                raise ValueError(f"there is already a tool {full_name}; pass another name=")
            tool = FunctionTool(full_name, function, description, effect, schema)
            _check(tool.tool)
            self._definition.tools[full_name] = tool
            self.card.tools.append(tool.tool)
            return function

        return add(function) if function else add

    def middleware(self, function: ToolMiddleware) -> ToolMiddleware:
        """Runs `async def function(call, proceed)` around each tool. The first is outermost."""
        self._definition.middleware.append(function)
        return function

    def on_start(self, function: Function) -> Function:
        """Runs before the first call arrives. The function may take the agent's `Mesh`."""
        self._definition.start_hooks.append(function)
        return function

    def on_stop(self, function: Function) -> Function:
        """Runs after the last call has finished. The function may take the agent's `Mesh`."""
        self._definition.stop_hooks.append(function)
        return function

    def serve(
        self, mesh: Mesh, *, drain_seconds: float = DRAIN_SECONDS
    ) -> AbstractAsyncContextManager[RunningAgent]:
        """Runs the agent, under a key of its own, for as long as the `async with` block lasts."""
        return run_agent(self._definition, mesh, drain_seconds)


def _check(message: Any) -> None:
    try:
        check_rules(message)
    except InvalidArgument as error:
        raise ValueError(f"{message.name!r} is not a valid {error}") from None
