"""Makes any tool's schema acceptable, since a provider refuses a whole request for one bad tool.

The result may allow more than the tool does. Arguments are checked when the tool is called.
"""

import functools
import re
from contextlib import suppress
from typing import Any

import jsonschema_rs
from pydantic_ai.profiles import JsonSchemaTransformer
from pydantic_ai.tools import ToolDefinition
from pydantic_core import from_json

# llama.cpp unrolls a bound into its grammar, and drops the whole grammar if that gets too long.
LARGEST_BOUND = 200

_UPPER_BOUNDS = ("maxLength", "maxItems")
_CHOICES = ("anyOf", "oneOf", "allOf")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_NESTED = (
    "items",
    "additionalProperties",
    "contains",
    "propertyNames",
    "not",
    "if",
    "then",
    "else",
)
_NOT_AT_THE_TOP = (*_CHOICES, "$ref", "enum", "const", "not", "if", "then", "else")
_CLAUDE_PROPERTY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


@functools.lru_cache(maxsize=1024)
def definition(
    name: str,
    description: str,
    schema_json: str,
    transformer: type[JsonSchemaTransformer] | None,
    is_claude: bool,
) -> ToolDefinition:
    """A schema that cannot be repaired is shown to the model in the description instead."""
    with suppress(Exception):  # A transformer may fail in any way on a schema that it cannot take.
        root = from_json(schema_json or "{}")
        schema = _as_object(_repaired(root, root))
        if transformer:
            transformer(schema, strict=False).walk()
        if not is_claude or all(map(_CLAUDE_PROPERTY.fullmatch, schema["properties"])):
            return ToolDefinition(
                name=name, description=description, parameters_json_schema=schema, strict=False
            )
    return ToolDefinition(
        name=name,
        description=f"{description}\nIts arguments follow this JSON Schema: {schema_json}",
        parameters_json_schema={"type": "object", "properties": {}, "additionalProperties": True},
        strict=False,
    )


def _repaired(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(schema, dict):
        return {}
    repaired: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            value = {name: _repaired(each, root) for name, each in value.items()}
        elif keyword in (*_CHOICES, "prefixItems") and isinstance(value, list):
            value = [_repaired(each, root) for each in value]
        elif keyword in _NESTED and isinstance(value, dict):
            value = _repaired(value, root)
        elif keyword in ("$schema", "$id") or (keyword == "$ref" and not _target(value, root)):
            continue
        if keyword in _UPPER_BOUNDS and isinstance(value, int) and value > LARGEST_BOUND:
            continue
        if jsonschema_rs.meta.is_valid({keyword: value}):
            repaired[keyword] = value
    if "array" in repaired.get("type", ()) and not isinstance(repaired.get("items"), dict):
        repaired["items"] = {}
    return repaired


def _target(reference: Any, root: dict[str, Any]) -> Any:
    if not (isinstance(reference, str) and re.match(r"#(/|$)", reference)):
        return None
    found: Any = root
    try:
        for step in reference.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return found


def _as_object(schema: dict[str, Any], root: dict[str, Any] | None = None) -> dict[str, Any]:
    """One object with the properties of all its alternatives."""
    root = root or schema
    properties, required = dict(schema.get("properties", {})), [*schema.get("required", ())]
    groups = {keyword: schema.get(keyword, []) for keyword in _CHOICES}
    if "$ref" in schema:
        groups["allOf"] = [*groups["allOf"], _target(schema["$ref"], root)]
    for keyword, group in groups.items():
        branches = [_as_object(each, root) for each in group]
        for branch in branches:
            for name, value in branch["properties"].items():
                if properties.setdefault(name, value) != value:
                    properties[name] = {"anyOf": [properties[name], value]}
            required += [
                name
                for name in branch.get("required", ())
                if keyword == "allOf" or all(name in each.get("required", ()) for each in branches)
            ]
    rest = {keyword: value for keyword, value in schema.items() if keyword not in _NOT_AT_THE_TOP}
    rest |= {"required": [*dict.fromkeys(required)]} if required else {}
    return rest | {"type": "object", "properties": properties}
