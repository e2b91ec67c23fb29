"""Finds the tool calls that a model has written as text, in the forms that open models use."""

import json
import re
from collections.abc import Collection
from typing import Any

from hailwire.rpc.ids import new_id
from hailwire.v1.model_pb2 import ChatMessage

# Bare JSON counts only at the start of a line, so that a call quoted in a sentence is not run.
_OPENING = re.compile(
    r"(?:<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|```\w*|<function=(?P<name>[\w-]+)>|^)"
    r"[ \t]*\n?[ \t]*(?=[{\[])",
    re.MULTILINE,
)
_CLOSING = re.compile(r"\s*(</tool_call>|</function>|```(?!\w))?")
_DECODER = json.JSONDecoder()


def move_calls_out_of_text(message: ChatMessage, offered: Collection[str]) -> None:
    """Anything that is not a call of an offered tool stays text."""
    text, kept, end = message.text, [], 0
    for opening in _OPENING.finditer(text):
        if opening.start() < end:
            continue
        try:
            value, after = _DECODER.raw_decode(text, opening.end())
        except (ValueError, RecursionError):
            continue
        if opening["name"]:
            value = {"name": opening["name"], "arguments": value}
        calls = [_call(each) for each in (value if isinstance(value, list) else [value])]
        if calls and all(name in offered for name, _ in calls):
            for name, arguments in calls:
                message.tool_calls.add(id=f"call_{new_id()}", name=name, arguments_json=arguments)
            kept.append(text[end : opening.start()])
            end = closing.end() if (closing := _CLOSING.match(text, after)) else after
    if kept:
        message.text = "".join([*kept, text[end:]]).strip()


def _call(value: Any) -> tuple[str, str]:
    match value:
        case {"function": dict(inner)}:
            return _call(inner)
        case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
            return name, given if isinstance(given, str) else json.dumps(given)
    return "", ""
