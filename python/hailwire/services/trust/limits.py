"""Folders, sites and recipients: telling them by their form, and keeping arguments within them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from hailwire.v1.approval_pb2 import ArgumentLimit

MAX_PATH = 4096

# No user name before the host, and no sign on which URL parsers disagree.
_SITE = re.compile(r"(https?://[a-z0-9.-]+(?::\d+)?)(?:[/?#]\S*)?", re.IGNORECASE)
_MAILBOX = r"[\w.+=-]+@[\w-]+(?:\.[\w-]+)+"
_RECIPIENT = re.compile(rf" *(?:({_MAILBOX})|[\w .'-]*<({_MAILBOX})>) *")
_PATH = re.compile(r"(?:~?/|[A-Za-z]:[\\/])[^\x00-\x1f]+|[\w.-]+/[^\x00-\x1f]*\.\w{1,8}")
_SEPARATOR = re.compile(r"[\\/]")


def limit_around(argument: str, value: Any) -> ArgumentLimit | None:
    """The narrowest limit that this value is within, if it has one of the three forms."""
    if not isinstance(value, str):
        return None
    if site := _SITE.fullmatch(value):
        return ArgumentLimit(argument=argument, site=site[1].lower())
    if recipients := _recipients(value):
        return ArgumentLimit(argument=argument, recipients=recipients)
    if len(value) <= MAX_PATH and _PATH.fullmatch(value):
        folder = value[: max(value.rfind("/"), value.rfind("\\"))]
        if _is_spelt_below(value, folder):
            return ArgumentLimit(argument=argument, folder=folder)
    return None


def is_within(value: Any, limit: ArgumentLimit) -> bool:
    if not isinstance(value, str):
        return False
    if limit.site:
        site = _SITE.fullmatch(value)
        return site is not None and site[1].lower() == limit.site.lower().rstrip("/")
    if limit.recipients:
        recipients = _recipients(value)
        return bool(recipients) and {*recipients} <= {each.lower() for each in limit.recipients}
    return (
        len(value) <= MAX_PATH
        and _is_spelt_below(value, limit.folder)
        and _leads_below(value, limit.folder)
        and _leads_below(unquote(value), unquote(limit.folder))
    )


def _leads_below(value: str, folder_name: str) -> bool:
    """Follows this machine's symbolic links. Only the tool knows where a relative path starts."""
    if "\0" in value:
        return False
    if not (value.startswith("~/") or Path(value).is_absolute()):
        return True
    # Unlike Path's methods, these do not raise if links form a loop or there is no home folder.
    given = map(os.path.expanduser, (value, folder_name))
    end, folder = (Path(os.path.realpath(each)) for each in given)
    return end.is_relative_to(folder) and not _is_hidden(end.relative_to(folder).parts)


def _is_spelt_below(value: str, folder_name: str) -> bool:
    folder, parts = _SEPARATOR.split(folder_name.rstrip("\\/")), _SEPARATOR.split(value)
    # Some tools decode a path first, and Windows drops a name's trailing dots and spaces.
    climbs = any(re.fullmatch(r"\.\.[. ]*|.*%(2e|2f|5c|25).*", e, re.IGNORECASE) for e in parts)
    below = parts[len(folder) :] if parts[: len(folder)] == folder else []
    return any(folder) and any(below) and value.isprintable() and not (climbs or _is_hidden(below))


def _is_hidden(names: Iterable[str]) -> bool:
    return any(each.startswith(".") for each in names)  # Such as .ssh, or a hook in .git.


def _recipients(text: str) -> list[str]:
    """Empty unless the text is nothing but mail addresses."""
    found = [_RECIPIENT.fullmatch(each) for each in re.split(r"[,;]", text[:10_000])]
    are_all = len(text) <= 10_000 and all(found)
    return [(each[1] or each[2]).lower() for each in found if each and are_all]
