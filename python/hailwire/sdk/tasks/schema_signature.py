"""A tool's JSON Schema as a Python signature, which is where frameworks look for it."""

import keyword
import re
from collections.abc import Iterator, Mapping
from inspect import Parameter, Signature
from typing import Annotated, Any, Literal, NotRequired, Union

from pydantic import BaseModel, Field, GetJsonSchemaHandler
from pydantic_core import CoreSchema
from typing_extensions import TypedDict  # Before Python 3.12, pydantic refuses the one in typing.

_SCALARS = {"string": str, "integer": int, "number": float, "boolean": bool, "null": type(None)}
_CONSTRAINTS = re.compile(
    r"(min|max)(imum|Length|Items|Properties)|exclusiveM(in|ax)imum"
    r"|multipleOf|pattern|format|uniqueItems|contentEncoding|examples"
)
# A framework hides a parameter with one of these names, or fills it in itself.
_RESERVED = {"self", "cls", "args", "kwargs", "callbacks", "run_manager", "runtime"}
_RESERVED |= {"tool_context", "input_stream", *dir(BaseModel)}
_OMITTED = object()


class SchemaSignature:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._root = schema
        self._referred: dict[str, Any] = {}
        self._unfilled: list[tuple[Any, Mapping[str, Any]]] = []
        self._properties: dict[str, str] = {}
        self.signature = Signature(list(self._parameters(self._resolved(schema))))
        while self._unfilled:  # Filled in last, so that an object can contain itself.
            kind, described = self._unfilled.pop()
            kind.__annotations__ = dict(self._fields(described))

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """What the tool gets: its own names, less the blanks that stand for omitted arguments."""
        named = {self._properties.get(k, k): v for k, v in given.items() if v is not _OMITTED}
        arguments: dict[str, Any] = self._without_blanks(named, self._root)
        return arguments

    def _parameters(self, schema: Mapping[str, Any]) -> Iterator[Parameter]:
        properties = schema.get("properties", {})
        for name, described in properties.items():
            spelt = re.sub(r"\W", "_", name, flags=re.ASCII).lstrip("_")
            spelt = spelt if spelt[:1].isalpha() else f"arg_{spelt}"
            while (
                keyword.iskeyword(spelt)
                or spelt in _RESERVED
                or (spelt != name and (spelt in properties or spelt in self._properties))
            ):
                spelt += "_"
            self._properties[spelt] = name
            is_required, own = name in schema.get("required", ()), self._resolved(described)
            default = Parameter.empty if is_required else own.get("default")
            hint = self._hint(described, name, or_none=default is None)
            if not is_required and "default" not in own and self._takes_null(own):
                # None means something to this tool, so it cannot stand for an omitted argument.
                default = Field(
                    default_factory=lambda: _OMITTED, description=own.get("description")
                )
                hint = self._type(described, name)
            yield Parameter(spelt, Parameter.KEYWORD_ONLY, default=default, annotation=hint)

    def _fields(self, schema: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, described in schema["properties"].items():
            if name in schema.get("required", ()):
                yield name, self._hint(described, name)
            else:
                # Providers' strict modes make the model give every field, so it needs a blank.
                hint, own = self._hint(described, name, or_none=True), self._resolved(described)
                if own.get("default") is not None:
                    hint = Annotated[hint, _Keywords({"default": own["default"]})]
                yield name, NotRequired[hint]

    def _hint(self, schema: Any, name: str, *, or_none: bool = False) -> Any:
        hint = self._type(schema, name)
        hint = _union([hint, type(None)]) if or_none else hint
        description = self._resolved(schema).get("description")
        return Annotated[hint, Field(description=description)] if description else hint

    def _type(self, schema: Any, name: str) -> Any:
        if not isinstance(schema, Mapping):
            return Any
        if isinstance(reference := schema.get("$ref"), str):
            if reference not in self._referred:
                self._referred[reference] = Any  # Ends a cycle that passes through no object.
                target = self._target(reference)
                self._referred[reference] = self._type(target, reference.rpartition("/")[2])
            return self._referred[reference]
        if options := schema.get("anyOf") or schema.get("oneOf"):
            if "properties" not in schema:
                return _union([self._type(option, name) for option in options])
        elif "allOf" in schema:
            schema = self._resolved(schema)
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if values and not any(isinstance(value, list | dict) for value in values):
            return Literal[tuple(values)]
        kinds = schema.get("type", "object" if "properties" in schema else [])
        kinds = kinds if isinstance(kinds, list) else [kinds]
        return _union([self._type_of_kind(kind, schema, name) for kind in kinds])

    def _type_of_kind(self, kind: str, schema: Mapping[str, Any], name: str) -> Any:
        hint: Any = _SCALARS.get(kind, Any)
        if kind == "array":
            items = [*schema.get("prefixItems", ()), *filter(None, [schema.get("items")])]
            hint = list[_union([self._type(item, name) for item in items])]  # type: ignore[misc]
        elif kind == "object" and schema.get("properties"):
            # Numbered, since schema generators tell classes apart by their names.
            title = re.sub(r"[\W_]", "", name.title(), flags=re.ASCII) or "Object"
            make: Any = TypedDict
            hint = make(f"{title}{len(self._unfilled) or ''}", {})
            if schema.get("additionalProperties"):
                hint.__pydantic_config__ = {"extra": "allow"}
            hint.__required_keys__ = frozenset(schema.get("required", ()))
            self._unfilled.append((hint, schema))
        elif kind == "object":
            hint = dict[str, self._type(schema.get("additionalProperties"), name)]  # type: ignore[misc]
        keywords = {key: value for key, value in schema.items() if _CONSTRAINTS.fullmatch(key)}
        return Annotated[hint, _Keywords(keywords)] if keywords and kind != "null" else hint

    def _without_blanks(self, value: Any, schema: Any) -> Any:
        options = list(self._options(schema))
        if isinstance(value, list):
            items = {"anyOf": [option["items"] for option in options if "items" in option]}
            return [self._without_blanks(item, items) for item in value]
        if not isinstance(value, dict):
            return value
        fitting = [each for each in options if value.keys() <= each.get("properties", {}).keys()]
        kept = {}
        for name, item in value.items():
            owners = [each for each in fitting or options if name in each.get("properties", {})]
            described = [each["properties"][name] for each in owners] or [
                each.get("additionalProperties") for each in options
            ]
            is_optional = owners and not any(name in each.get("required", ()) for each in owners)
            if item is not None or not is_optional or any(map(self._takes_null, described)):
                kept[name] = self._without_blanks(item, {"anyOf": described})
        return kept

    def _takes_null(self, schema: Any) -> bool:
        return any(
            "null" in option.get("type", "null") and None in option.get("enum", [None])
            for option in self._options(schema)
        )

    def _options(self, schema: Any, seen: tuple[Any, ...] = ()) -> Iterator[Mapping[str, Any]]:
        """The alternatives that a schema allows, with references followed."""
        if schema in seen:
            return
        own = self._resolved(schema)
        options = own.get("anyOf") or own.get("oneOf")
        if not options or "properties" in own:
            yield own
        else:
            for option in options:
                yield from self._options(option, (*seen, schema))

    def _resolved(self, schema: Any, seen: tuple[Any, ...] = ()) -> Mapping[str, Any]:
        """One schema in place of a `$ref` or an `allOf`."""
        if not isinstance(schema, Mapping) or schema in seen:
            return {}
        parts = [self._target(schema["$ref"])] if "$ref" in schema else []
        merged: dict[str, Any] = {}
        for part in (
            *(self._resolved(each, (*seen, schema)) for each in parts + schema.get("allOf", [])),
            {key: value for key, value in schema.items() if key not in ("$ref", "allOf")},
        ):
            properties = {**merged.get("properties", {}), **part.get("properties", {})}
            required = [*merged.get("required", ()), *part.get("required", ())]
            merged |= {**part, "required": required}
            merged |= {"properties": properties} if properties else {}
        return merged

    def _target(self, reference: str) -> Any:
        """Follows a JSON Pointer. Other documents are never fetched, so they allow anything."""
        document, _, pointer = reference.partition("#")
        target: Any = None if document else self._root
        for part in pointer.split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, Mapping) else None
        return target


class _Keywords:
    """Shows constraints to the model. The tool's own validation enforces them."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self._keywords = keywords

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        return {**handler(schema), **self._keywords}


def _union(hints: list[Any]) -> Any:
    return Any if not hints or Any in hints else Union[tuple(hints)]  # noqa: UP007
