"""Reads a task handler's schemas from its hints, and turns a message into its input."""

import functools
import inspect
import typing
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from typing import Any

import pydantic

from hailwire.rpc.errors import InvalidArgument
from hailwire.rpc.schemas.json_text import dump_json, field_path
from hailwire.sdk.hints import (
    alternatives,
    classes_in,
    resolve_hint,
    return_annotation,
    unresolved_name,
)
from hailwire.sdk.tasks.handler_runner import TaskHandler, UnfitInput
from hailwire.sdk.tasks.task import Restart, Task
from hailwire.sdk.type_adapters import result_adapter, result_schema
from hailwire.v1.file_pb2 import File
from hailwire.v1.message_pb2 import Message, Part

Parameter = inspect.Parameter

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NOT_RESULTS = (Message, Restart, typing.NoReturn, typing.Never)


class HandlerSignature:
    """Raises TypeError for a function that could not be called with a task and its input."""

    def __init__(self, name: str, function: Callable[..., Coroutine[Any, Any, Any]]) -> None:
        self._name, self._function = name, function
        self._input = _input_parameter(name, function)
        self.input_schema_json = self.output_schema_json = ""
        if self._input:
            hint = self._input.annotation
            hint = Any if hint is Parameter.empty else resolve_hint(hint, function)
            if self._input.default is not Parameter.empty:
                hint = typing.Optional[hint]  # noqa: UP045  Not every hint supports `|`.
            self.input_schema_json = self._input_schema(hint)
            self._adapter = result_adapter(hint)
        self.result_type = _result_type(function)
        try:
            self.output_schema_json = self._schema("returns", self.result_type, "serialization")
        except Exception:
            if self._input:
                raise
            self.result_type = Any  # A handler that takes only the task may have any return hint.

    @property
    def needs_input(self) -> bool:
        return self._input is not None and self._input.default is Parameter.empty

    def handler(self) -> TaskHandler:
        """The function, as one that takes only the task."""
        if not self._input:
            return self._function

        @functools.wraps(self._function)
        async def with_input(task: Task) -> Any:
            result = await self._function(task, self._read(task.message))
            if isinstance(result, Restart) and result.message is task.message:
                return Restart(self._without_unknown_keys(task.message))
            return result

        return with_input

    def _without_unknown_keys(self, message: Message) -> Message:
        """An input that was stored under an older schema would be refused at the restart."""
        from hailwire.rpc.schemas.task_input import input_schema

        assert self._adapter is not None
        with suppress(InvalidArgument):
            input_schema(self._name, self.input_schema_json).check_message(message)
            return message
        known = self._adapter.dump_json(
            (self._read(message),), by_alias=True, exclude_unset=True, round_trip=True
        )
        cleaned = Message()
        cleaned.CopyFrom(message)
        data = next((part for part in cleaned.parts if part.HasField("data_json")), None)
        (data or cleaned.parts.add()).data_json = known[1:-1].decode()
        return cleaned

    def _read(self, message: Message) -> Any:
        from hailwire.rpc.schemas.task_input import (
            input_schema,  # Only typed handlers need its library.
        )

        assert self._input is not None
        assert self._adapter is not None
        schema = input_schema(self._name, self.input_schema_json)
        try:
            text = schema.input_json(message)
            value = self._adapter.validate_json(f"[{text}]")[0]
        except Exception as fault:  # A validator may raise anything.
            try:
                schema.check_message(message)
            except InvalidArgument as error:  # The server took it under another schema.
                raise UnfitInput(error, has_schema_changed=True) from None
            if isinstance(fault, pydantic.ValidationError):
                faults = [(field_path(e["loc"][1:], schema.ROOT), e["msg"]) for e in fault.errors()]
                raise UnfitInput(schema.refuse(faults)) from None
            raise
        has_default = self._input.default is not Parameter.empty
        return self._input.default if value is None and has_default else value

    def _input_schema(self, hint: Any) -> str:
        kinds = set(classes_in(hint))
        if not kinds.isdisjoint((File, Part, Message)) or bytes in alternatives(hint):
            raise TypeError(
                f"{self._name} cannot take bytes, files or parts as its input, which is JSON; "
                "read them from task.message"
            )
        text = self._schema("takes", hint, "validation")
        if '"format":"password"' in text:
            raise TypeError(
                f"{self._name} takes a secret, which a client would send as asterisks; "
                "a task's input is stored in its journal, so look secrets up inside a step"
            )
        return text

    def _schema(self, verb: str, hint: Any, mode: Any) -> str:
        if missing := unresolved_name(hint):
            raise TypeError(
                f"{self._name} {verb} {missing}, which is not defined at run time; define or "
                "import it above the handler, at the top level and outside `if TYPE_CHECKING`"
            )
        try:
            schema = result_schema(hint, mode)
        except TypeError as error:
            raise TypeError(f"{self._name} {verb} a type that JSON cannot carry: {error}") from None
        if schema is None and not {Any, object}.intersection(_bare(hint)):
            shown = getattr(hint, "__qualname__", hint) if isinstance(hint, type) else hint
            raise TypeError(f"{self._name} {verb} {shown}, which JSON cannot carry")
        return dump_json(schema).decode() if schema else ""


def _bare(hint: Any) -> Iterator[Any]:
    return (typing.get_origin(each) or each for each in alternatives(hint))


def _input_parameter(name: str, function: Callable[..., Any]) -> Parameter | None:
    signature = inspect.signature(function, follow_wrapped=False)
    # A decorator that names its own parameters may supply the inner function's others.
    if any(each.kind is Parameter.VAR_POSITIONAL for each in signature.parameters.values()):
        signature = inspect.signature(function)
    positional = (each for each in signature.parameters.values() if each.kind in _POSITIONAL)
    first, second = next(positional, None), next(positional, None)
    if second and second.annotation is Parameter.empty and second.default is not Parameter.empty:
        second = None  # As in `name=name`, which binds a loop's variable.
    try:
        signature.bind(*[None] * (2 if second else 1))
        if first and first.name != "task" and not _may_be_task(first, function):
            raise TypeError(f"its first parameter, {first.name}, is not a Task")
    except TypeError as error:
        raise TypeError(
            f"{name} must take the task and at most one input, as in "
            f"`async def refund(task: Task, ticket: Ticket)`: {error}"
        ) from None
    return second


def _may_be_task(parameter: Parameter, function: Any) -> bool:
    hint = resolve_hint(parameter.annotation, function, {"Task": Task})
    is_data = isinstance(hint, type) and hint not in (Any, object) and result_adapter(hint)
    return parameter.annotation is Parameter.empty or not is_data


def _result_type(function: Any) -> Any:
    hint = resolve_hint(return_annotation(function), function)
    members = alternatives(hint)
    results = [each for each in members if each not in _NOT_RESULTS]
    if len(results) == len(members):
        return hint
    if Message in members:  # A reply leaves the result empty.
        results = [*results, None] if results else []
    return typing.Union[tuple(results)] if results else Any  # noqa: UP007
