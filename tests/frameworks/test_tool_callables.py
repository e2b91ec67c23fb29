"""Each framework's own schema builder and validator, on the callables from `task.tools()`."""

import json

import pytest

from hailwire.sdk.tasks.tool_callables import is_journaled, tool_callable

SCHEMA = {
    "type": "object",
    "properties": {
        "from": {"type": "string", "description": "Who sends it", "pattern": "^[a-z]+$"},
        "box": {"$ref": "#/$defs/Box"},
        "speed": {"enum": ["slow", "fast"], "type": "string", "default": "slow"},
        "max-cost": {"type": "integer", "minimum": 7},
        "schema": {"type": "string"},
        "note": {"type": ["string", "null"], "description": "Null erases the note"},
    },
    "required": ["from", "box"],
    "$defs": {
        "Box": {
            "type": "object",
            "properties": {
                "weight-kg": {"type": "number", "description": "With packing"},
                "inside": {"type": "array", "items": {"$ref": "#/$defs/Box"}},
            },
            "required": ["weight-kg"],
        }
    },
}


async def echo(tool, arguments):
    return arguments


def ship(schema=SCHEMA):
    return tool_callable(echo, "post.ship", "post__ship", "Ships a box.", json.dumps(schema))


async def through_pydantic_ai(function, arguments):
    from pydantic_ai import Tool

    tool = Tool(function)
    valid = tool.function_schema.validator.validate_python(arguments)
    return tool.tool_def.parameters_json_schema, await tool.function_schema.call(valid, None)


async def through_openai_agents(function, arguments):
    from agents import function_tool
    from agents.tool_context import ToolContext

    tool, text = function_tool(function, failure_error_function=None), json.dumps(arguments)
    context = ToolContext(None, tool_name=tool.name, tool_call_id="1", tool_arguments=text)
    return tool.params_json_schema, await tool.on_invoke_tool(context, text)


async def through_langchain(function, arguments):
    from langchain_core.tools import tool
    from langchain_core.utils.function_calling import convert_to_openai_tool

    made = tool(function)
    return convert_to_openai_tool(made)["function"]["parameters"], await made.ainvoke(arguments)


async def through_adk(function, arguments):
    from google.adk.models import LlmRequest
    from google.adk.tools import FunctionTool

    tool, request = FunctionTool(function), LlmRequest()
    request.append_tools([tool])
    [declared] = request.config.tools[0].function_declarations
    return declared.parameters_json_schema, await tool.run_async(args=arguments, tool_context=None)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*EXPERIMENTAL")
@pytest.mark.parametrize(
    "through", [through_pydantic_ai, through_openai_agents, through_langchain, through_adk]
)
async def test_a_framework_sees_the_whole_schema_and_the_tool_gets_its_own_names(through):
    box = {"weight-kg": 2.5, "inside": [{"weight-kg": 1.5, "inside": None}]}

    shown, got = await through(ship(), {"from_": "ann", "box": box, "max_cost": 9})

    assert list(shown["properties"]) == ["from_", "box", "speed", "max_cost", "schema_", "note"]
    for detail in ("Who sends it", "^[a-z]+$", "With packing", "fast", '"minimum": 7', "erases"):
        assert detail in json.dumps(shown)
    assert got.pop("speed", "slow") == "slow"
    assert got == {
        "from": "ann",
        "box": {"weight-kg": 2.5, "inside": [{"weight-kg": 1.5}]},
        "max-cost": 9,
    }
    _, got = await through(ship(), {"from_": "ann", "box": box, "note": None})
    assert got["note"] is None


async def test_a_direct_call_passes_the_tools_own_names_unchanged():
    function, arguments = ship(), {"from": "ann", "note": None, "unknown": None}

    assert await function(**arguments) == arguments
    assert (function.__name__, function.__doc__) == ("post__ship", "Ships a box.")
    assert function.schema == SCHEMA
    assert is_journaled(function)
    assert not is_journaled(echo)


@pytest.mark.parametrize(
    "odd",
    [
        True,
        {"$ref": "#/properties/a"},
        {"$ref": "#/missing"},
        {"anyOf": [{"$ref": "#/properties/a"}]},
    ],
)
async def test_a_schema_that_names_no_type_allows_anything(odd):
    assert await ship({"properties": {"a": odd}})(a=[{"b": None}]) == {"a": [{"b": None}]}
