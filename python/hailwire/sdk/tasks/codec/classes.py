"""Names a class for the journal, and finds it again without importing anything."""

import functools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from hailwire.sdk.hints import Unresolved, captured_names, classes_in
from hailwire.sdk.tasks.codec.kinds import BUILT_IN, Unrestorable, checksum, fields_of, subclasses


class ClassName(NamedTuple):
    module: str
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
        if issubclass(cls, pydantic.BaseModel):
            about = cls.__pydantic_generic_metadata__
            if about["origin"] and all(isinstance(each, type) for each in about["args"]):
                generic = tuple(map(self.name_of, (about["origin"], *about["args"])))
        return ClassName(_module_of(cls), cls.__qualname__, self._places.get(cls), generic)

    def find(self, name: ClassName) -> Any:
        imported = _imported(name.module, name.qualname)
        if imported in self._places:
            return imported
        short = _short(name.qualname)
        captured = (c for c in captured_names(self._function).values() if isinstance(c, type))
        local = [c for c in (*self._places, *captured) if _short(c.__qualname__) == short]
        found = _only(c for c in local if _has_name(c, name)) or imported
        if not found and name.generic:
            origin, *arguments = (self.find(ClassName(*each)) for each in name.generic)
            found = origin[tuple(arguments)] if issubclass(origin, pydantic.BaseModel) else None
        if not found:
            bases = [c for c in self._places if c.__module__ not in sys.stdlib_module_names]
            if origin := _imported(name.module, name.qualname.partition("[")[0]):
                bases.append(origin)
            below = [c for b in bases for c in subclasses(b) if _short(c.__qualname__) == short]
            found = _only(c for c in below if _has_name(c, name)) or _only(local or below)
        if not found and name.place is not None:
            found = _only(cls for cls, place in self._places.items() if place == name.place)
        if not found:
            raise Unrestorable(
                f"the class {name.module}.{name.qualname} cannot be found; define it at the top "
                "level of a module that the agent imports, or name it in the step's return hint"
            )
        return found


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
    for name in ("__main__", module) if module == _main_name() else (module,):
        found: Any = sys.modules.get(name)
        for part in qualname.split("."):  # Not getattr, with which a module can import lazily.
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type):
            return found
    return None
