"""Puts together what encoder.py took apart. No constructor or validator runs a second time."""

import base64
import json
import sys
import types
from collections import defaultdict, deque
from collections.abc import Collection
from datetime import datetime, time
from typing import Any

import pydantic
from google.protobuf import json_format
from pydantic_core import PydanticUndefined

from hailwire.sdk.tasks.codec.classes import Classes, ClassName
from hailwire.sdk.tasks.codec.encoder import FACTORIES, RETURN_DATA
from hailwire.sdk.tasks.codec.kinds import (
    BUILT_IN,
    COLLECTIONS,
    MAPPINGS,
    Unrestorable,
    fields_checksum,
    fields_of,
    fits,
    kind_of,
    slots_of,
)
from hailwire.sdk.tasks.codec.scalars import SCALARS_BY_NAME, make_zone

ROLL_BACK = "deploy the earlier code again"
_SECRETS: tuple[Any, ...] = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)


class Decoder:
    def __init__(self, shapes: list[list[Any]], classes: Classes) -> None:
        self._shapes, self._classes = shapes, classes
        self._found: dict[int, Any] = {}
        self._changed: set[type] = set()

    def decode(self, data: Any, index: int) -> Any:
        if not index:
            return data
        kind, *details = self._shapes[index]
        match kind:
            case "list" | "tuple" | "set" | "frozenset" | "deque":
                items = self._items(data, details[0])
                return deque(items, details[1]) if kind == "deque" else FACTORIES[kind](items)
            case "dict" | "OrderedDict" | "defaultdict":
                return self._mapping(data, kind, *details)
            case "scalar":
                return SCALARS_BY_NAME[details[0]].read(self.decode(data, details[1]))
            case "datetime" | "time":
                clock = (datetime if kind == "datetime" else time).fromisoformat(data)
                return clock.replace(tzinfo=make_zone(details[0]), fold=details[1])
            case "surrogates":
                return "".join(chr(each) if isinstance(each, int) else each for each in data)
            case "inline":
                return self.decode(json.loads(details[0]), details[1])
            case "numpy":
                dtype, size, shape = details
                array = sys.modules["numpy"].array(self.decode(data, shape), dtype)
                return array[()] if size is None else array.reshape(size)
            case "refused":
                raise Unrestorable(details[0])
        return self._instance(data, kind, self._class(details[0], kind), details[1:])

    def _instance(self, data: Any, kind: str, cls: Any, details: list[Any]) -> Any:
        match kind, details:
            case "model", _:
                return self._model(data, cls, *details)
            case "record", [shape, others]:
                value = cls() if cls is types.SimpleNamespace else object.__new__(cls)
                return _with_attributes(value, self._fields(cls, self.decode(data, shape), *others))
            case "enum", [name]:
                if name is not None and name not in cls.__members__:
                    raise Unrestorable(f"{cls.__qualname__} has lost {name}; add that member again")
                if name is None and cls(data).value != data:
                    raise Unrestorable(f"{cls.__qualname__} has no member of that value; add one")
                return cls(data) if name is None else cls[name]
            case "message", [is_binary]:
                if is_binary:
                    return cls.FromString(base64.urlsafe_b64decode(data))
                return json_format.ParseDict(data, cls())
            case "url", [shape]:
                return cls(self.decode(data, shape))
            case "secret", [shape]:
                value = object.__new__(cls)
                base = next(each for each in _SECRETS if issubclass(cls, each))
                base.__init__(value, self.decode(data, shape))
                return value
            case "namedtuple", [names, shape, state]:
                found = self._fields(cls, dict(zip(names, self.decode(data, shape), strict=True)))
                value = tuple.__new__(cls, [found[name] for name in cls._fields])
                return _with_attributes(value, self._aside(state))
            case "subclass", [shape, state]:
                return _with_attributes(_as(cls, self.decode(data, shape)), self._aside(state))
        raise Unrestorable(f"a newer Hailwire stored a value of the kind {kind}; upgrade Hailwire")

    def _model(
        self,
        data: Any,
        cls: Any,
        shape: int,
        others: list[list[str]],
        is_root: bool,
        extra_shape: list[int] | None,
        fields_set: list[str] | None,
        private_shape: int | None,
    ) -> Any:
        extra: Any = {} if cls.model_config.get("extra") == "allow" else None
        if extra_shape:
            members, at = list(data.items()), len(data) - extra_shape[0]
            data, extra = dict(members[:at]), self.decode(dict(members[at:]), extra_shape[1])
        stored = {"root": self.decode(data, shape)} if is_root else self.decode(data, shape)
        given = set(stored if fields_set is None else fields_set)
        if extra and cls in self._changed:  # An extra may have become a field.
            stored |= {name: extra.pop(name) for name in fields_of(cls) if name in extra}
        private = self._aside(private_shape)
        for name, attribute in cls.__private_attributes__.items():
            if name not in private and cls in self._changed:
                default = attribute.get_default(call_default_factory=True)
                private |= {} if default is PydanticUndefined else {name: default}
        value = object.__new__(cls)
        object.__setattr__(value, "__pydantic_fields_set__", given)
        if not issubclass(cls, pydantic.RootModel):
            object.__setattr__(value, "__pydantic_extra__", extra)
            has_private = private or cls.__private_attributes__
            object.__setattr__(value, "__pydantic_private__", private if has_private else None)
        return _with_attributes(value, self._fields(cls, stored, *others))

    def _fields(
        self,
        cls: type,
        stored: dict[str, Any],
        not_fields: Collection[str] = (),
        not_set: Collection[str] = (),
    ) -> dict[str, Any]:
        """The stored attributes, checked against the class as it is now, with new defaults."""
        if cls not in self._changed:
            return stored
        fields, name = fields_of(cls), cls.__qualname__
        for key in stored:
            if key not in fields and key not in not_fields:
                raise Unrestorable(f"{name} has lost the field {key}; add it again, or {ROLL_BACK}")
        for key, field in fields.items():
            if key in stored:
                is_default = field.make_default and stored[key] is None is field.make_default()
                if not is_default and not fits(stored[key], field.hint):
                    raise Unrestorable(
                        f"the stored {type(stored[key]).__name__} no longer fits the type of "
                        f"{name}.{key}; make the field accept it, or {ROLL_BACK}"
                    )
            elif key not in not_set:
                if not field.make_default:
                    raise Unrestorable(
                        f"{name} has a new required field, {key}, which the stored value lacks; "
                        f"give the field a default, or {ROLL_BACK}"
                    )
                stored[key] = field.make_default()
        return {key: stored[key] for key in fields if key in stored} | stored

    def _class(self, index: int, kind: str) -> Any:
        if index not in self._found:
            tag, *details = self._shapes[index]
            if tag == "refused":
                raise Unrestorable(details[0])
            cls = self._found[index] = self._classes.find(ClassName(*details[1:]))
            if fields_checksum(cls) != details[0]:
                self._changed.add(cls)
        cls = self._found[index]
        if kind_of(cls) == "object":
            raise Unrestorable(
                f"a value of type {cls.__qualname__} is not data; make the class a dataclass, "
                f"or {RETURN_DATA}"
            )
        if kind_of(cls) != kind:
            raise Unrestorable(f"{cls.__qualname__} is now another kind of class; {ROLL_BACK}")
        return cls

    def _mapping(self, data: Any, kind: str, runs: Any, key_shape: Any, factory: Any) -> Any:
        keys = data
        if key_shape is not None:
            keys = map(int, data) if key_shape == "int" else self.decode(None, key_shape)
        members = zip(keys, self._items(list(data.values()), runs), strict=True)
        if kind == "defaultdict":
            return defaultdict(factory and FACTORIES[factory], members)
        return FACTORIES[kind](members)

    def _items(self, data: list[Any], runs: list[list[int]]) -> list[Any]:
        shapes = [shape for count, shape in runs for _ in range(count)]
        return list(map(self.decode, data, shapes)) if runs else data

    def _aside(self, shape: int | None) -> Any:
        return self.decode(None, shape) if shape else {}


def _as(cls: Any, content: Any) -> Any:
    """An instance of a subclass of a built-in type, made without the subclass's own code."""
    base: Any = next(each for each in cls.__mro__ if each in BUILT_IN)
    if base is not type(content):
        raise Unrestorable(f"{cls.__qualname__} now has another base class; {ROLL_BACK}")
    if base not in (*COLLECTIONS, *MAPPINGS) or base in (tuple, frozenset):
        return base.__new__(cls, content)
    value: Any = base.__new__(cls)  # type: ignore[call-overload]
    if base in COLLECTIONS:
        base.__init__(value, content, *([content.maxlen] if base is deque else []))
        return value
    if base is defaultdict:
        base.__init__(value, content.default_factory)
    for key, each in content.items():
        base.__setitem__(value, key, each)
    return value


def _with_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    cls: type = type(value)
    for name, slot in slots_of(cls).items():
        if name in attributes:
            slot.__set__(value, attributes.pop(name))
    if attributes:
        vars(value).update(attributes)
    return value
