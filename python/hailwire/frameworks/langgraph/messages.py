"""Gives messages the same ids on every replay.

LangChain makes up random ones, and a recorded node that edits or removes a message by its id
would then miss it.
"""

import dataclasses
import itertools
import re
import uuid
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph.graph import add_messages
from langgraph.pregel import Pregel
from langgraph.types import Command, Send
from pydantic import BaseModel

_RANDOM_ID = re.compile(r"lc_[-0-9a-f]{36}")


def message_keys(graph: Pregel[Any, Any, Any, Any]) -> frozenset[str]:
    """The keys of the state whose reducer makes messages out of text, tuples and dicts."""
    reducers = {key: getattr(each, "operator", None) for key, each in graph.channels.items()}
    return frozenset(
        k for k, each in reducers.items() if getattr(each, "func", each) is add_messages
    )


def identify(update: Any, seed: str, keys: frozenset[str] = frozenset()) -> Any:
    numbers = itertools.count()
    renamed: dict[str, str] = {}

    def visit(value: Any, key: object = None) -> Any:
        if key in keys and isinstance(value, list | tuple | dict | str):
            value = convert_to_messages(value if isinstance(value, list) else [value])
        if isinstance(value, BaseMessage):
            if not value.id or _RANDOM_ID.fullmatch(value.id):
                new = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{seed}/{next(numbers)}"))
                value.id = renamed.setdefault(value.id, new) if value.id else new
        elif type(value) is str:
            return renamed.get(value, value)
        elif isinstance(value, Command):
            return dataclasses.replace(value, update=visit(value.update), goto=visit(value.goto))
        elif isinstance(value, Send):
            visit(value.arg)
        elif type(value) is dict:
            return {name: visit(each, name) for name, each in value.items()}
        elif type(value) is list:
            return [visit(each) for each in value]
        elif isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
            for each in fields_of(value).values():
                visit(each)
        return value

    update = visit(update)
    return visit(update) if renamed else update  # Other keys may name a message by its old id.


def fields_of(state: Any) -> dict[str, Any]:
    """A state or an update may be a dict, a dataclass or a pydantic model."""
    if isinstance(state, dict | BaseModel):
        return dict(state)
    if dataclasses.is_dataclass(state):
        return {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    return {}
