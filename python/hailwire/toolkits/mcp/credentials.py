"""Finds the credentials that an entry gives its server, and keeps them out of what it says."""

import re
from typing import Any, TypeVar, cast
from urllib.parse import unquote

from pydantic import BaseModel

from hailwire.toolkits.mcp.config import MIN_SECRET_LENGTH, Server

_NAME = r"(?i:[\w-]*(?:key|token|secret|password|passwd|authorization|_pat))"
_SCHEME = r"(?:(?:Bearer|Basic) )?"
_WHOLE = re.compile(rf"({_NAME})[=:] ?{_SCHEME}(.+)", re.DOTALL)
_INSIDE = re.compile(rf"(?<![\w-])({_NAME})[=:] ?{_SCHEME}([^\s&;\"']+)")
_ANY_KEY = re.compile(r"(?i)(?!.*(?:api|access|secret|private|auth)).*key")
_IN_URL = re.compile(r"://[^\s/:@]*:([^\s/]+)@")

Result = TypeVar("Result")


class Credentials:
    def __init__(self, server: Server) -> None:
        self._server = server
        found = sorted(_found_in(server).items(), key=lambda each: -len(each[0]))
        self._all = [(value, f"${{{name}}}") for value, name in found if len(value) > 3]
        self._distinct = [
            (value, f"${{{name}}}") for value, name in found if _is_distinct(value, name)
        ]

    def out_of_error(self, text: str) -> str:
        """Also takes out whatever only might be a secret."""
        return _without(self._server.redacted(text), self._all)

    def out_of_result(self, result: Result) -> Result:
        return cast(Result, _result_without(result, self._distinct)) if self._distinct else result


def _is_distinct(value: str, name: str) -> bool:
    """Not if a true result may hold it too: the password "postgres", a path, a sort key."""
    word = r"[A-Za-z_-]+\d{0,2}" if _ANY_KEY.fullmatch(name) else "[A-Za-z]{,15}"
    return len(value) >= MIN_SECRET_LENGTH and not re.fullmatch(
        rf"{word}|~?(/[\w.-]+){{2,}}", value
    )


def _found_in(server: Server) -> dict[str, str]:
    """The name of each value."""
    entry = server.entry
    assert entry
    named = [*server.secrets.items(), *entry.env.items(), *entry.headers.items()]
    flags = zip(entry.args, entry.args[1:], strict=False)
    named += [(flag, value) for flag, value in flags if flag[:1] == "-" and value[:2] != "--"]
    found: list[tuple[str, str]] = []
    for text in (entry.url, *entry.args, *(f"{name}={value}" for name, value in named)):
        found += [(whole[1], whole[2])] if (whole := _WHOLE.fullmatch(text)) else []
        found += _INSIDE.findall(text)
        found += [("password", form) for p in _IN_URL.findall(text) for form in (p, unquote(p))]
    return {value: name.lstrip("-") for name, value in found}


def _result_without(value: Any, secrets: list[tuple[str, str]]) -> Any:
    match value:
        case str():
            return _without(value, secrets)
        case list():
            return [_result_without(each, secrets) for each in value]
        case dict():
            return {
                _without(name, secrets): _result_without(each, secrets)
                for name, each in value.items()
            }
        case BaseModel():
            return value.model_copy(update=_result_without(vars(value), secrets))
    return value


def _without(text: str, secrets: list[tuple[str, str]]) -> str:
    for secret, mark in secrets:
        text = text.replace(secret, mark)
    return text
