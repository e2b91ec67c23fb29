"""Turns the words after a tool's name into its arguments."""

import json
import math
from contextlib import suppress
from typing import Any

from typer import BadParameter

from hailwire.cli.schemas import JSON_TYPES, Schema
from hailwire.cli.stdin import text_or_stdin

BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def parse_arguments(words: list[str], schema: Schema) -> dict[str, Any]:
    """Each word is `name=value`, a JSON object, or `-` for one on standard input.

    A value that does not fit its type stays text, so that the server names every bad field.
    """
    arguments: dict[str, Any] = {}
    texts: dict[str, list[str]] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if word == "-" or word.lstrip().startswith("{"):
            arguments |= _whole_object(text_or_stdin(word))
        elif name and equals:
            texts.setdefault(name, []).append(text)
        else:
            raise BadParameter(f"{word[:60]!r} is neither name=value nor a JSON object")
    return arguments | {name: _field(name, texts[name], schema.field(name)) for name in texts}


def _whole_object(text: str) -> dict[str, Any]:
    try:
        value = _parse_json(text)
    except ValueError as error:
        raise BadParameter(f"the arguments are not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise BadParameter('the arguments must be a JSON object, such as {"name": "Ada"}')
    return value


def _field(name: str, texts: list[str], schema: Schema) -> Any:
    if len(texts) == 1:
        value = _value(texts[0], schema.types)
        if "array" not in schema.types or JSON_TYPES[type(value)] in schema.types:
            return value
        if texts[0].startswith("["):
            raise BadParameter(
                f'{name} is not a valid JSON list: write ["a", "b"], or {name}=a {name}=b'
            )
    elif schema.types and "array" not in schema.types:
        raise BadParameter(f"{name} is given {len(texts)} times but takes one value")
    return [_value(text, schema.item.types) for text in texts]


def _value(text: str, types: list[str]) -> Any:
    may_be_text = not types or "string" in types
    with suppress(ValueError):
        value = _parse_json(text)
        kind = JSON_TYPES[type(value)]
        fits = not types or kind in types or (kind == "integer" and "number" in types)
        # Where text is allowed too, 1.10 must not become 1.1.
        loses_digits = may_be_text and kind == "number" and str(value) != text
        if fits and kind != "string" and not loses_digits:
            return value
    if may_be_text:
        return text
    if "integer" in types or "number" in types:
        with suppress(ValueError):
            return int(text)
    if "number" in types:
        with suppress(ValueError):
            return _finite(text)
    return BOOLEANS.get(text.lower(), text) if "boolean" in types else text


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:60]} is not a finite number")
    return number
