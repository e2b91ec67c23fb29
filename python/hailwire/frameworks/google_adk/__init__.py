"""Google ADK. A plugin makes each model call and tool call, so that it can make them as steps."""

from hailwire.frameworks.durable_run import Adapter, Options
from hailwire.frameworks.google_adk.adapter import AdkAdapter


def adapt(agent: object, options: Options) -> Adapter:
    return AdkAdapter(agent, options)
