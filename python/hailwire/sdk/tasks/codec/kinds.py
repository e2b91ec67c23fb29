"""Says which classes can be restored, what fields they have, and whether a value fits a hint."""

import dataclasses
import enum
import functools
import inspect
import io
import re
import sys
import types
import typing
import zlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, time
from typing import Any, Literal, NamedTuple

import pydantic
from google.protobuf.message import Message
from typing_extensions import is_protocol, is_typeddict

from hailwire.sdk.hints import Unresolved, alternatives, class_hints, classes_in
from hailwire.sdk.tasks.codec.scalars import SCALARS

COLLECTIONS: tuple[type, ...] = (list, tuple, set, frozenset, deque)
MAPPINGS: tuple[type, ...] = (OrderedDict, defaultdict, dict)
BUILT_IN = (*COLLECTIONS, *MAPPINGS, str, int, float, bytes)
# Ordinary classes whose attributes are known to be all of their state.
_RECORDS = {"types.SimpleNamespace", "langgraph.types.Send", "langgraph.types.TimeoutPolicy"}


class Unrestorable(Exception):
    """A step's value cannot be given back exactly. The text names the type, cause and fix."""


class Field(NamedTuple):
    hint: Any
    make_default: Callable[[], Any] | None


_NO_VALUE: tuple[Any, ...] = (typing.NoReturn, typing.Never)


@functools.lru_cache(maxsize=4096)
def kind_of(cls: type) -> str:
    """How instances are taken apart and made again. "object" means that they cannot be."""
    if cls in (*BUILT_IN, bool, types.NoneType):
        return "built-in"
    if cls in SCALARS:
        return "scalar"
    if cls in (datetime, time):
        return "clock"
    if cls.__module__ == "numpy" and issubclass(cls, _numpy_classes()):
        return "numpy"
    bases: dict[str, Any] = {
        "enum": enum.Enum,
        "model": pydantic.BaseModel,
        "message": Message,
        "secret": (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret),
        "url": pydantic.AnyUrl,
    }
    for kind, base in bases.items():
        if issubclass(cls, base):
            return kind
    if issubclass(cls, BUILT_IN):
        return "namedtuple" if issubclass(cls, tuple) and hasattr(cls, "_fields") else "subclass"
    is_record = dataclasses.is_dataclass(cls) or f"{cls.__module__}.{cls.__name__}" in _RECORDS
    return "record" if is_record and not issubclass(cls, BaseException) else "object"


def _numpy_classes() -> tuple[type, type]:
    return sys.modules["numpy"].ndarray, sys.modules["numpy"].generic


@functools.lru_cache(maxsize=4096)
def fields_of(cls: Any) -> dict[str, Field]:
    if issubclass(cls, pydantic.BaseModel):
        return {
            name: Field(each.annotation, None if each.is_required() else _model_default(each))
            for name, each in cls.model_fields.items()
        }
    if dataclasses.is_dataclass(cls):
        hints = class_hints(typing.cast(type, cls))
        return {
            f.name: Field(hints[f.name], _dataclass_default(f)) for f in dataclasses.fields(cls)
        }
    if kind_of(cls) == "namedtuple":
        hints, defaults = class_hints(cls), cls._field_defaults
        return {
            name: Field(
                hints.get(name, Any),
                functools.partial(defaults.get, name) if name in defaults else None,
            )
            for name in cls._fields
        }
    if is_typeddict(cls):
        return {name: Field(hint, None) for name, hint in class_hints(cls).items()}
    return {}


def _model_default(field: Any) -> Callable[[], Any] | None:
    if field.is_required() or field.default_factory_takes_validated_data:
        return None
    return functools.partial(field.get_default, call_default_factory=True)


def _dataclass_default(field: dataclasses.Field[Any]) -> Callable[[], Any] | None:
    if isinstance(field.default, pydantic.fields.FieldInfo):
        return _model_default(field.default)
    if field.default is not dataclasses.MISSING:
        return lambda: field.default
    return None if field.default_factory is dataclasses.MISSING else field.default_factory


@functools.lru_cache(maxsize=4096)
def slots_of(cls: type) -> dict[str, Any]:
    return {
        name: slot
        for base in cls.__mro__
        if "__slots__" in vars(base) and base is not pydantic.BaseModel
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


def checksum(hints: Any) -> str:
    """Changes when the hints do. Only then is a stored value checked against them."""
    return f"{zlib.crc32(re.sub(' at 0x[0-9a-fA-F]+', '', ascii(hints)).encode()):08x}"


@functools.lru_cache(maxsize=4096)
def fields_checksum(cls: type) -> str:
    fields = {name: with_keys(each.hint) for name, each in fields_of(cls).items()}
    return checksum([fields, list(getattr(cls, "__private_attributes__", ()))])


def with_keys(hint: Any) -> list[Any]:
    """A TypedDict leaves no trace in its value, so its keys count as part of the hint."""
    from_hint = [hint, *(each for each in classes_in(hint) if is_typeddict(each))]
    for each in from_hint:
        for field in fields_of(each).values() if is_typeddict(each) else ():
            from_hint += [
                c for c in classes_in(field.hint) if is_typeddict(c) and c not in from_hint
            ]
    return [hint, *(class_hints(each) for each in from_hint[1:])]


def fits(value: Any, hint: Any) -> bool:
    """False only if the value is clearly of another type. It converts and validates nothing."""
    return any(_fits(value, member) for member in alternatives(hint))


def _fits(value: Any, hint: Any) -> bool:
    cls, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if cls is Literal:
        return value in inner
    if is_typeddict(cls):
        return isinstance(value, dict) and all(
            fits(value[name], field.hint) if name in value else _is_optional(cls, name)
            for name, field in fields_of(cls).items()
        )
    if cls is Any or not isinstance(cls, type) or isinstance(cls, Unresolved) or is_protocol(cls):
        return True
    if issubclass(cls, pydantic.BaseModel):
        cls = cls.__pydantic_generic_metadata__["origin"] or cls
    if not isinstance(value, (int, float) if cls is float else cls):
        # With use_enum_values, a model holds the value and not the member.
        return issubclass(cls, enum.Enum) and value in [each.value for each in cls]
    if isinstance(value, Mapping) and len(inner) == 2:
        return all(fits(key, inner[0]) and fits(each, inner[1]) for key, each in value.items())
    if isinstance(value, tuple) and cls is tuple and inner and inner[-1] is not ...:
        return len(value) == len(inner) and all(map(fits, value, inner))
    items: Any = value if inner and type(value) in COLLECTIONS else ()
    return all(fits(each, inner[0]) for each in items)


def _is_optional(cls: Any, key: str) -> bool:
    # __optional_keys__ misses NotRequired in a hint that is text.
    origin = typing.get_origin(fields_of(cls)[key].hint)
    return key in cls.__optional_keys__ or origin is typing.NotRequired


def obstacle_in(hint: Any, outer: tuple[type, ...] = ()) -> str | None:
    """The name of a class because of which no value of this type could be restored."""
    found = [_obstacle(typing.get_origin(each) or each, each, outer) for each in alternatives(hint)]
    return found[0] if all(found) else None


def _obstacle(cls: Any, hint: Any, outer: tuple[type, ...]) -> str | None:
    if cls in (Any, object) or not isinstance(cls, type) or isinstance(cls, Unresolved):
        return None
    if cls in outer or cls in _NO_VALUE:
        return None
    if kind_of(cls) != "object":
        parts = [each.hint for each in fields_of(cls).values() if not each.make_default]
        if cls is tuple and ... not in typing.get_args(hint):
            parts += typing.get_args(hint)
        parts = [] if is_typeddict(cls) else parts
        return next(filter(None, (obstacle_in(each, (*outer, cls)) for each in parts)), None)
    is_stream = issubclass(cls, io.IOBase | typing.IO | Iterator | typing.AsyncIterator)
    if not is_stream and cls is not typing.get_origin(typing.Callable):
        if inspect.isabstract(cls) or is_protocol(cls):
            return None
        if any(kind_of(each) != "object" for each in subclasses(cls)):
            return None
    return cls.__qualname__


def subclasses(cls: type) -> Iterator[type]:
    each: type
    for each in type.__subclasses__(cls):
        yield each
        yield from subclasses(each)
