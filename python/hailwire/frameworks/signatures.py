"""What the signatures of tools and of frameworks' runs say."""

import inspect
from collections.abc import Callable
from typing import Any, get_origin

from pydantic_core import to_jsonable_python

from hailwire.sdk.hints import alternatives, resolve_hint
from hailwire.sdk.tasks.codec.kinds import obstacle_in


def keywords_of(function: Callable[..., Any], *taken: str) -> set[str]:
    """Its named parameters, without those that the adapter fills."""
    parameters = inspect.signature(function).parameters.values()
    named = (each for each in parameters if each.kind is not each.VAR_KEYWORD)
    return {each.name for each in named} - {"self", *taken}


def return_hint(function: Callable[..., Any] | None, *wrappers: type) -> Any:
    """What a person's result is checked against. Nobody can give the framework's wrappers."""
    if not inspect.isroutine(function):
        return Any
    hint = resolve_hint(getattr(function, "__annotations__", {}).get("return", Any), function)
    is_wrapped = any((get_origin(each) or each) in wrappers for each in alternatives(hint))
    return Any if is_wrapped or obstacle_in(hint) else hint


def as_shown(value: Any) -> Any:
    """As JSON that is the same in every process."""
    return to_jsonable_python(value, fallback=lambda other: type(other).__name__)
