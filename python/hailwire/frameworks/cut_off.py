"""Finds a timeout or a lost connection behind the error that a framework or a tool made of it."""

from hailwire.sdk.functions import is_cut_off

MAX_DEPTH = 10


def hides_cut_off(error: BaseException | None) -> bool:
    """Unlike `is_cut_off`, it also looks at what was being handled when the error was raised."""
    for _ in range(MAX_DEPTH):
        if error is None:
            break
        if is_cut_off(error):
            return True
        error = error.__cause__ or error.__context__
    return False
