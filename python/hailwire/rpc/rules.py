"""Checks a message against the field rules in its descriptor."""

import functools
import re
from collections.abc import Callable
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from hailwire.rpc.errors import InvalidArgument
from hailwire.v1 import options_pb2

Violations = list[tuple[str, str]]
Check = Callable[[Any, str, Violations], None]


def rule_of(field: FieldDescriptor) -> options_pb2.FieldRule:
    return field.GetOptions().Extensions[options_pb2.rule]


def check_rules(message: Message) -> None:
    violations: Violations = []
    for check in _checks(message.DESCRIPTOR):
        check(message, "", violations)
    if violations:
        raise InvalidArgument.for_fields(message.DESCRIPTOR.name, violations)


@functools.cache
def _checks(descriptor: Descriptor) -> list[Check]:
    return [_field_check(field) for field in descriptor.fields if _has_rules(field, frozenset())]


def _has_rules(field: FieldDescriptor, seen: frozenset[Descriptor]) -> bool:
    if rule_of(field).ByteSize():
        return True
    inner = field.message_type
    if inner is None or inner in seen or inner.GetOptions().map_entry:
        return False
    return any(_has_rules(each, seen | {inner}) for each in inner.fields)


def _field_check(field: FieldDescriptor) -> Check:
    rule, name = rule_of(field), field.name
    required, max_items, check_value = rule.required, rule.max_items, _value_check(field)
    repeated = field.is_repeated
    is_message = field.message_type is not None and not repeated

    def check(message: Any, prefix: str, violations: Violations) -> None:
        value = getattr(message, name)
        if not (message.HasField(name) if is_message else value):
            if required:
                violations.append((prefix + name, "is required"))
        elif not repeated:
            check_value(value, prefix + name, violations)
        elif max_items and len(value) > max_items:
            violations.append((prefix + name, f"has {len(value)} items, over {max_items}"))
        else:
            for position, item in enumerate(value):
                check_value(item, f"{prefix}{name}[{position}]", violations)

    return check


def _value_check(field: FieldDescriptor) -> Check:
    rule, inner = rule_of(field), field.message_type
    limit, pattern = rule.max, re.compile(rule.pattern) if rule.pattern else None
    unit = "characters" if field.type == field.TYPE_STRING else "bytes"

    def check_message(value: Message, path: str, violations: Violations) -> None:
        for check in _checks(inner):
            check(value, path + ".", violations)

    def check_text(value: str, path: str, violations: Violations) -> None:
        if limit and len(value) > limit:
            violations.append((path, f"has {len(value):,} {unit}, over {limit:,}"))
        elif pattern and not pattern.fullmatch(value):
            violations.append((path, f"must match {pattern.pattern}"))

    def check_number(value: float, path: str, violations: Violations) -> None:
        if limit and value > limit:
            violations.append((path, f"is {value}, over {limit}"))

    if inner is not None:
        return check_message
    return check_text if field.cpp_type == field.CPPTYPE_STRING else check_number
