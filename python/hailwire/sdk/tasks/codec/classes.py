"""Names a class for the journal, and finds it again without importing anything."""

import functools
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pydantic
from google.protobuf import descriptor_pool
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from hailwire.sdk.hints import Unresolved, captured_names, classes_in
from hailwire.sdk.tasks.codec.kinds import BUILT_IN, Unrestorable, checksum, fields_of, subclasses


class ClassName(NamedTuple):
    module: str
    """Empty for a protobuf message, whose qualname is then its full name."""
    qualname: str
    place: str | None
    """Where the return hint had the class, which is how it is found after a rename."""
    generic: Any
    """For a generic model, the names of its origin and its arguments."""


class Classes:
    """The classes within reach of one step's function."""

    def __init__(self, hint: Any, function: Any) -> None:
        self._hint, self._function = hint, function

    @functools.cached_property
    def _places(self) -> dict[type, str]:
        try:
            return _places_in(self._hint)
        except TypeError:  # The hint cannot be hashed.
            return _places_in.__wrapped__(self._hint)

    def name_of(self, cls: type) -> ClassName:
        generic = None
        if issubclass(cls, Message):  # Its __module__ is often not a name that it is imported by.
            full_name = cls.DESCRIPTOR.full_name
            if _imported("", full_name) is cls:
                return ClassName("", full_name, self._places.get(cls), None)
        if issubclass(cls, pydantic.BaseModel):
            about = cls.__pydantic_generic_metadata__
            if about["origin"] and all(isinstance(each, type) for each in about["args"]):
                generic = tuple(map(self.name_of, (about["origin"], *about["args"])))
        return ClassName(_module_of(cls), cls.__qualname__, self._places.get(cls), generic)

    def find(self, name: ClassName) -> Any:
        if found := self._by_name(name) or self._moved_or_renamed(name):
            return found
        raise Unrestorable(
            f"the class {name.qualname} of {name.module or 'a protobuf module'} cannot be found; "
            "define it at the top level of a module that the agent imports when it starts, "
            "or name it in the step's return hint"
        )

    def _by_name(self, name: ClassName) -> type | None:
        imported = _imported(name.module, name.qualname)
        if imported in self._places:
            return imported
        captured = (c for c in captured_names(self._function).values() if isinstance(c, type))
        found = _only(c for c in (*self._places, *captured) if _has_name(c, name)) or imported
        if not found and name.generic:
            origin: Any
            origin, *arguments = (self._by_name(ClassName(*each)) for each in name.generic)
            if origin and all(arguments) and issubclass(origin, pydantic.BaseModel):
                found = origin[tuple(arguments)]
        return found or _only(each for each in self._subclasses(name) if _has_name(each, name))

    def _moved_or_renamed(self, name: ClassName) -> type | None:
        """A class that the hint did not name is never taken for one that it names."""
        candidates = self._subclasses(name) if name.place is None else self._places
        moved = _only(c for c in candidates if _short(c.__qualname__) == _short(name.qualname))
        return moved or _only(cls for cls, place in self._places.items() if place == name.place)

    def _subclasses(self, name: ClassName) -> set[type]:
        bases = [each for each in self._places if each.__module__ not in sys.stdlib_module_names]
        if origin := _imported(name.module, name.qualname.partition("[")[0]):
            bases.append(origin)
        return {each for base in bases for each in subclasses(base)} - self._places.keys()


@functools.lru_cache(maxsize=1024)
def _places_in(hint: Any) -> dict[type, str]:
    """A place is the path of fields to a class, and the other classes that could be there."""
    places: dict[type, str] = {}
    pending = [("", hint)]
    for path, each in pending:
        here = [c for c in classes_in(each) if c not in (*BUILT_IN, Any, object, type(None))]
        for cls in here:
            if cls not in places and not isinstance(cls, Unresolved):
                others = sorted({other.__name__ for other in here if other is not cls})
                places[cls] = checksum([path, others])
                pending += [(f"{path}.{name}", f.hint) for name, f in fields_of(cls).items()]
    return places


def _only(classes: Iterable[type]) -> type | None:
    found = set(classes)
    return found.pop() if len(found) == 1 else None


def _short(qualname: str) -> str:
    name, bracket, arguments = qualname.partition("[")
    return name.rpartition(".")[2] + bracket + arguments


def _has_name(cls: type, name: ClassName) -> bool:
    return (_module_of(cls), cls.__qualname__) == (name.module, name.qualname)


def _module_of(cls: type) -> str:
    return _main_name() if cls.__module__ == "__main__" else cls.__module__


@functools.cache
def _main_name() -> str:
    """The name that the main script has when another process imports it."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    return Path(getattr(main, "__file__", "__main__")).stem


def _imported(module: str, qualname: str) -> type | None:
    if not module:
        with suppress(KeyError):
            return GetMessageClass(descriptor_pool.Default().FindMessageTypeByName(qualname))
    for name in ("__main__", module) if module == _main_name() else (module,):
        found: Any = sys.modules.get(name)
        for part in qualname.split("."):  # Not getattr, with which a module can import lazily.
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type):
            return found
    return None
