"""Arguments and results of steps, as the journal keeps them."""

import dataclasses
import functools
import hashlib
import json
import typing
from collections.abc import Callable, Set
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pydantic
from google.protobuf.message import Message
from pydantic_core import from_json, to_jsonable_python

from hailwire.rpc.errors import DataLoss, Error
from hailwire.v1.journal_pb2 import JournalEntry

_PLAIN: tuple[Any, ...] = (None, Any, str, int, float, bool, dict, list)
_PLAIN += ("None", "Any", "str", "int", "float", "bool", "dict", "list")


def digest_of(arguments: Any) -> bytes:
    """The same in every process. Of what is not data, such as a client, only the type counts."""
    try:
        text = _SORTED.encode(arguments)
    except TypeError:  # Keys that cannot be sorted, or are no text.
        text = json.dumps(arguments, default=_plain, skipkeys=True)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def bound_arguments(function: Any, with_closure: bool) -> list[Any]:
    """What a partial would pass unseen, and the text and numbers in defaults and closures."""
    bound: list[Any] = []
    while isinstance(function, functools.partial):
        bound += function.args, function.keywords
        function = function.func
    if getattr(function, "__name__", "") == "<lambda>" or "<locals>" in getattr(
        function, "__qualname__", ""
    ):
        held = list(getattr(function, "__defaults__", None) or ())
        for cell in getattr(function, "__closure__", None) or () if with_closure else ():
            with suppress(ValueError):  # Not assigned yet.
                held.append(cell.cell_contents)
        bound += [each for each in held if isinstance(each, str | int | float | bytes | Decimal)]
    return bound


def value_of(entry: JournalEntry, made_by: Callable[..., Any] | None = None) -> Any:
    """Raises the recorded error, if there is one. A function's return type is restored."""
    raise_recorded(entry)
    text = entry.payload.json or "null"
    if getattr(made_by, "__annotations__", {}).get("return") not in _PLAIN:
        function = getattr(made_by, "__func__", made_by)
        if restore := _restorer(function):
            try:
                return restore(text)
            except pydantic.ValidationError:
                pass
    return from_json(text)


def raise_recorded(entry: JournalEntry) -> None:
    if entry.is_erased:
        raise DataLoss(f"the result of {entry.step} has been erased")
    if entry.payload.HasField("error"):
        raise Error.from_status(entry.payload.error)


def is_erasure(error: Error) -> bool:
    return isinstance(error, DataLoss) and str(error).endswith("been erased")


def _restorer(function: Any) -> Callable[[str], Any] | None:
    try:
        return _restorer_of_type(typing.get_type_hints(function)["return"])
    except (NameError, TypeError):
        return None


@functools.lru_cache(maxsize=1024)
def _restorer_of_type(hint: Any) -> Callable[[str], Any] | None:
    from hailwire.sdk.signature import result_adapter  # Slow to import.

    adapter = result_adapter(hint)
    return (lambda text: adapter.validate_json(f"[{text}]")[0]) if adapter else None


def _plain(value: Any) -> Any:
    if isinstance(value, Set):
        return sorted(map(_SORTED.encode, value))
    if isinstance(value, pydantic.BaseModel):
        return dict(value)
    if isinstance(value, Message):
        return value.SerializeToString(deterministic=True).hex()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "__next__"):  # Reading it would use it up.
        return type(value).__qualname__
    return to_jsonable_python(
        value, bytes_mode="hex", fallback=lambda other: type(other).__qualname__
    )


_SORTED = json.JSONEncoder(sort_keys=True, default=_plain)
