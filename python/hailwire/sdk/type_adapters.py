"""Validators and JSON Schemas for type hints, including those that hold protobuf messages."""

import functools
import inspect
import operator
import types
import typing
from typing import Annotated, Any

import pydantic
from google.protobuf.message import Message
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode

from hailwire.rpc.schemas.proto_schema import message_schema, parse_message
from hailwire.sdk.hints import unresolved_name

Schema = dict[str, Any]

BASE64_BYTES = pydantic.ConfigDict(val_json_bytes="base64", ser_json_bytes="base64")


class UntitledSchema(GenerateJsonSchema):
    """A title only repeats the name, and costs a model tokens."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def generate(self, schema: Any, mode: JsonSchemaMode = "validation") -> Schema:
        # pydantic 2.12 drops an adapter's config.
        with self._config_wrapper_stack.push(BASE64_BYTES):
            return super().generate(schema, mode)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def decimal_schema(self, schema: Any) -> Schema:
        return {"type": "string"}  # A JSON number would be rounded on its way.

    def bytes_schema(self, schema: Any) -> Schema:
        if self._config.ser_json_bytes != "base64":
            raise TypeError(
                "a model with bytes in it needs model_config = "
                'ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")'
            )
        return super().bytes_schema(schema)

    def model_schema(self, schema: Any) -> Schema:
        return self._closed(super().model_schema(schema), schema)

    def dataclass_schema(self, schema: Any) -> Schema:
        return self._closed(super().dataclass_schema(schema), schema)

    def typed_dict_schema(self, schema: Any) -> Schema:
        return self._closed(super().typed_dict_schema(schema), schema)

    def _closed(self, described: Schema, schema: Any) -> Schema:
        """Has the server refuse a misspelt key, which pydantic would drop.

        The validator stays lenient, so a task whose stored input has such a key still replays.
        """
        if self.mode == "validation" and _knows_only(described.get("properties", {}), schema):
            described.setdefault("additionalProperties", False)
        return described


def _knows_only(properties: Schema, schema: Any) -> bool:
    """False if the class has its own rule for other keys, or may read or write some."""
    config, body = schema.get("config", {}), schema.get("schema", schema)
    if config.get("extra_fields_behavior") or not properties or "fields" not in body:
        return False
    decorators = getattr(schema.get("cls"), "__pydantic_decorators__", None)
    validators = decorators.model_validators.values() if decorators else ()
    if schema.get("custom_init") or any(each.info.mode != "after" for each in validators):
        return False
    if decorators and decorators.model_serializers:
        return False
    fields = body["fields"]
    by_name = fields if isinstance(fields, dict) else {each["name"]: each for each in fields}
    keys = [field.get("validation_alias", name) for name, field in by_name.items()]
    keys += by_name if config.get("validate_by_name") else ()
    keys += (each["property_name"] for each in body.get("computed_fields", ()))
    return all(isinstance(key, str) and key in properties for key in keys)


def with_messages(hint: Any) -> Any:
    """The same type, with each protobuf message in it made known to pydantic."""
    if hint is inspect.Parameter.empty:
        return Any
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin is None and isinstance(hint, type) and issubclass(hint, Message):
        parse = pydantic.PlainValidator(functools.partial(parse_message, hint))
        return Annotated[Any, parse, pydantic.WithJsonSchema(message_schema(hint.DESCRIPTOR))]
    changed = tuple(map(with_messages, inner))
    if all(map(operator.is_, changed, inner)):
        return hint
    return (typing.Union if origin is types.UnionType else origin)[changed]


def result_adapter(hint: Any) -> pydantic.TypeAdapter[Any] | None:
    """For a tuple of one such value, because a model by itself takes no config."""
    if unresolved_name(hint):
        return None
    try:
        in_tuple: Any = types.GenericAlias(tuple, with_messages(hint))
        return pydantic.TypeAdapter(in_tuple, config=BASE64_BYTES)
    except pydantic.PydanticUserError:
        return None


def result_schema(hint: Any, mode: JsonSchemaMode) -> Schema | None:
    try:
        if not (adapter := result_adapter(hint)):
            return None
        wrapped = adapter.json_schema(mode=mode, schema_generator=UntitledSchema)
    except pydantic.PydanticUserError:
        return None
    definitions = {"$defs": wrapped["$defs"]} if "$defs" in wrapped else {}
    return wrapped["prefixItems"][0] | definitions or None
