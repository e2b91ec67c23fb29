"""Gives each task its own deps, since tools keep a run's state in them."""

import copy
import dataclasses
from typing import Any

from pydantic import BaseModel


def copy_data(value: Any, copies: dict[int, Any]) -> Any:
    """Copies containers, dataclasses and models. Other objects, such as clients, stay shared."""
    is_record = isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value))
    if not (is_record or isinstance(value, dict | list | set)):
        return value
    if id(value) in copies:
        return copies[id(value)]
    made = copies[id(value)] = copy.copy(value)
    if isinstance(value, dict):
        made.update({key: copy_data(item, copies) for key, item in value.items()})
    elif isinstance(value, list):
        made[:] = [copy_data(item, copies) for item in value]
    elif is_record:
        for name in getattr(value, "__dict__", None) or getattr(value, "__dataclass_fields__", ()):
            if hasattr(value, name):  # Not with setattr, which a frozen class refuses.
                object.__setattr__(made, name, copy_data(getattr(value, name), copies))
    return made
