"""Types that are stored as one piece of text, and time zones. Journals hold the names."""

import base64
import ipaddress
import pathlib
import sys
from collections.abc import Callable
from datetime import UTC, date, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic_core import MultiHostUrl, TzInfo, Url


class Scalar(NamedTuple):
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


def to_base64(value: bytes) -> str:
    return base64.urlsafe_b64encode(value).decode()


_BY_TEXT: list[type] = [Decimal, Fraction, UUID, Url, MultiHostUrl]
_BY_TEXT += [pathlib.PurePosixPath, pathlib.PureWindowsPath, type(pathlib.Path())]
_BY_TEXT += [ipaddress.IPv4Address, ipaddress.IPv4Network, ipaddress.IPv4Interface]
_BY_TEXT += [ipaddress.IPv6Address, ipaddress.IPv6Network, ipaddress.IPv6Interface]

SCALARS: dict[type, Scalar] = {kind: Scalar(str, kind) for kind in _BY_TEXT} | {
    int: Scalar(hex, lambda text: int(text, 16)),  # Python limits the length of decimal text.
    float: Scalar(repr, float),
    complex: Scalar(repr, complex),
    bytes: Scalar(to_base64, base64.urlsafe_b64decode),
    bytearray: Scalar(to_base64, lambda text: bytearray(base64.urlsafe_b64decode(text))),
    date: Scalar(date.isoformat, date.fromisoformat),
    timedelta: Scalar(lambda t: [t.days, t.seconds, t.microseconds], lambda n: timedelta(*n)),
    range: Scalar(lambda r: [r.start, r.stop, r.step], lambda numbers: range(*numbers)),
}
SCALARS_BY_NAME = {kind.__name__: scalar for kind, scalar in SCALARS.items()}

# Zones that take no arguments, and their modules. The AWS SDK returns dateutil's.
_LIBRARY_ZONES = {"tzutc": "dateutil.tz.tz", "tzlocal": "dateutil.tz.tz", "UTC": "pytz"}
_MICROSECOND = timedelta(microseconds=1)


def describe_zone(zone: tzinfo | None) -> tuple[Any, ...] | None:
    """None if the zone could not be made again."""
    kind = type(zone)
    if zone is None:
        return ()
    if isinstance(zone, ZoneInfo):
        return ("ZoneInfo", zone.key) if kind is ZoneInfo and zone.key else None
    if kind in (timezone, TzInfo):
        offset = zone.utcoffset(None) or timedelta()
        is_named = kind is timezone and repr(zone) != repr(timezone(offset))
        return (kind.__name__, offset // _MICROSECOND, *([zone.tzname(None)] if is_named else []))
    return (kind.__name__,) if _LIBRARY_ZONES.get(kind.__name__) == kind.__module__ else None


def make_zone(description: list[Any]) -> tzinfo | None:
    match description:
        case []:
            return None
        case ["ZoneInfo", key]:
            return ZoneInfo(key)
        case ["timezone", 0]:
            return UTC
        case ["timezone", offset, *name]:
            return timezone(offset * _MICROSECOND, *name)
        case ["TzInfo", offset]:
            return TzInfo(offset // 10**6)
    found = vars(sys.modules[_LIBRARY_ZONES[description[0]]])[description[0]]
    zone: tzinfo = found if isinstance(found, tzinfo) else found()
    return zone
