"""Resolves type hints one at a time, so that a name that is missing at run time spoils no other."""

import functools
import inspect
import sys
import types
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal


class Unresolved(type):
    """Stands in a hint for a name that cannot be found, such as one under TYPE_CHECKING."""

    def __getattr__(cls, name: str) -> "Unresolved":
        if name.startswith("_"):
            raise AttributeError(name)
        return _unresolved(f"{cls.__name__}.{name}")

    def __getitem__(cls, arguments: Any) -> "Unresolved":
        return cls


@functools.lru_cache(maxsize=1024)
def _unresolved(name: str) -> Unresolved:
    return Unresolved(name, (), {})


def annotated_function(function: Any) -> Any:
    """What carries the hints of a partial, a bound method or a callable object."""
    while not isinstance(function, types.FunctionType | type):
        if isinstance(function, functools.partial):
            function = function.func
        elif isinstance(function, types.MethodType):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif callable(function) and isinstance(type(function).__call__, types.FunctionType):
            function = type(function).__call__
        else:
            break
    return function


def return_annotation(function: Any) -> Any:
    """As it was written, so perhaps text."""
    inner = annotated_function(function)
    if isinstance(inner, type):
        return inner
    if "return" in (annotations := getattr(inner, "__annotations__", {})):
        return annotations["return"]
    return return_annotation(inner.__wrapped__) if hasattr(inner, "__wrapped__") else Any


def resolve_hint(hint: Any, function: Any, known: Mapping[str, Any] | None = None) -> Any:
    """A hint of this function. `known` has names to fall back on."""
    if isinstance(hint, type):
        return hint
    inner = _undecorated(function)
    names = captured_names(inner)
    module = getattr(inner, "__globals__", None) or _module_names(inner)
    # A method's hints can name its class, and the classes inside that.
    owner = getattr(function, "__self__", function)
    known = _names_inside(owner if isinstance(owner, type) else type(owner)) | dict(known or {})
    return _evaluate(hint, module, names, known)


def captured_names(function: Any) -> dict[str, Any]:
    """The variables of a closure, which is where a local class can be found."""
    names, function = {}, _undecorated(function)
    if cells := getattr(function, "__closure__", None):
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with suppress(ValueError):  # Not assigned yet.
                names[name] = cell.cell_contents
    return names


def class_hints(kind: type) -> dict[str, Any]:
    return {
        name: _evaluate(hint, _module_names(base), {base.__name__: base}, vars(base))
        for base in reversed(kind.__mro__)
        for name, hint in inspect.get_annotations(base).items()
    }


def alternatives(hint: Any, depth: int = 0) -> list[Any]:
    """The members of a union, without aliases and annotations."""
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin in (Annotated, typing.Required, typing.NotRequired, typing.Final):
        inner = inner[:1]
    elif type(origin or hint).__name__ == "TypeAliasType":
        inner = (hint.__value__, *inner) if depth < 10 else (Any,)
    elif isinstance(hint, typing.NewType):
        inner = (hint.__supertype__,)
    elif origin not in (typing.Union, types.UnionType):
        return [types.NoneType if hint is None else hint]
    return [each for member in inner for each in alternatives(member, depth + 1)]


def classes_in(hint: Any, depth: int = 0) -> Iterator[type]:
    """The classes that a hint names, at any depth."""
    for member in alternatives(hint):
        origin, inner = typing.get_origin(member), typing.get_args(member)
        if origin is Literal:
            yield from map(type, inner)
            continue
        if isinstance(kind := origin or member, type):
            yield kind
        for each in inner if depth < 6 else ():  # An alias can contain itself.
            yield from classes_in(each, depth + 1)


def unresolved_name(hint: Any) -> str | None:
    return next((each.__name__ for each in classes_in(hint) if isinstance(each, Unresolved)), None)


def _undecorated(function: Any) -> Any:
    function = annotated_function(function)
    return _undecorated(function.__wrapped__) if hasattr(function, "__wrapped__") else function


@functools.lru_cache(maxsize=1024)
def _names_inside(cls: type) -> dict[str, Any]:
    members = (each for base in reversed(cls.__mro__) for each in vars(base).items())
    return {name: each for name, each in members if isinstance(each, type)} | {cls.__name__: cls}


def _module_names(owner: Any) -> dict[str, Any]:
    return getattr(sys.modules.get(getattr(owner, "__module__", "")), "__dict__", {})


def _evaluate(
    hint: Any, module: dict[str, Any], names: dict[str, Any], known: Mapping[str, Any]
) -> Any:
    with suppress(Exception):  # Several times faster, and a closure's hint is resolved each step.
        found = eval(_compiled(hint), module, names) if isinstance(hint, str) else hint
        if isinstance(found, type) or not _has_text(found):
            return found
    holder = types.SimpleNamespace(__annotations__={"hint": hint})
    while True:
        try:
            return typing.get_type_hints(holder, module, names, include_extras=True)["hint"]
        except Exception as error:  # A hint is an expression, so it can raise anything.
            name = error.name if isinstance(error, NameError) else None
            if not name or name in names:
                return _unresolved(str(hint))
            names[name] = known[name] if name in known else _unresolved(name)


@functools.lru_cache(maxsize=1024)
def _compiled(hint: str) -> types.CodeType:
    return compile(hint, "<hint>", "eval")


@functools.lru_cache(maxsize=1024)
def _has_text(hint: Any) -> bool:
    return "'" in repr(hint)
