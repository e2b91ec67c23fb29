"""Describes one JSON value by how it differs from another, so that nothing is stored twice.

A delta is one of these:

    0                                   the same as the base
    ["=", value]                        this value instead
    ["[", [[count, delta], ...]]        the base's items, in runs that differ in the same way
    ["{", keys, {key: delta}, renamed]  the base's members; keys is null if they are the base's
"""

import itertools
import marshal
from typing import Any


def exact_form(value: Any) -> bytes:
    """Bytes to compare built-in values by. Unlike ==, they tell 1 from 1.0 and see key order."""
    return marshal.dumps(value, 2)  # Later versions also record which objects are shared.


def delta_of(value: Any, base: Any) -> Any:
    kind = type(value)
    if kind is not type(base):
        return ["=", value]
    if value == base and (kind is str or exact_form(value) == exact_form(base)):
        return 0
    if kind is list and len(value) == len(base):
        runs = (list(run) for _, run in itertools.groupby(map(delta_of, value, base), exact_form))
        return ["[", [[len(run), run[0]] for run in runs]]
    if kind is dict:
        # A field with an alias has another key in the base, but the same place.
        missing, spare = (k for k in value if k not in base), (k for k in base if k not in value)
        renamed = dict(zip(missing, spare, strict=False))
        deltas = {k: delta_of(each, base.get(renamed.get(k, k))) for k, each in value.items()}
        keys = None if list(value) == list(base) else list(value)
        return ["{", keys, {key: delta for key, delta in deltas.items() if delta}, renamed]
    return ["=", value]


def apply_delta(delta: Any, base: Any) -> Any:
    match delta:
        case ["=", value]:
            return value
        case ["[", runs]:
            deltas = (each for count, each in runs for _ in range(count))
            return list(map(apply_delta, deltas, base))
        case ["{", keys, deltas, renamed]:
            return {
                key: apply_delta(deltas.get(key), base.get(renamed.get(key, key)))
                for key in (base if keys is None else keys)
            }
    return base
