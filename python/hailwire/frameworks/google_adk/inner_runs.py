"""Guards and charges a `Runner` that a tool or callback starts by itself.

Such a runner lacks Hailwire's plugin, so this wraps the methods through which every runner calls
its plugins. Outside a task, the wrappers pass each call on unchanged.
"""

from functools import cache, wraps
from typing import Any

from google.adk.plugins import PluginManager

from hailwire.frameworks.durable_run import current_run, inner_call_check
from hailwire.frameworks.google_adk.model_calls import tokens_in


@cache
def guard_inner_runs() -> None:
    before_tool = PluginManager.run_before_tool_callback
    after_model = PluginManager.run_after_model_callback

    @wraps(before_tool)
    async def check_approval(self: PluginManager, **call: Any) -> Any:
        if (check := inner_call_check()) and not self.get_plugin("hailwire"):
            check(call["tool"].name)
        return await before_tool(self, **call)

    @wraps(after_model)
    async def charge_tokens(self: PluginManager, **call: Any) -> Any:
        response = call["llm_response"]
        if (run := current_run.get()) and not (self.get_plugin("hailwire") or response.partial):
            run.charge_after_step(tokens_in(response.usage_metadata))
        return await after_model(self, **call)

    PluginManager.run_before_tool_callback = check_approval  # type: ignore[method-assign]
    PluginManager.run_after_model_callback = charge_tokens  # type: ignore[method-assign]
