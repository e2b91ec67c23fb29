"""Each space's time zone."""

import datetime
import functools
import zoneinfo

from sqlalchemy import Column, Connection, Table, Text, bindparam, select

from hailwire.rpc.errors import InvalidArgument, suggest
from hailwire.store.schema import metadata
from hailwire.store.sql import upsert
from hailwire.store.statements import Statement

time_zones = Table(
    "time_zones",
    metadata,
    Column("space", Text, primary_key=True),
    Column("name", Text, nullable=False),
)

_NAME = Statement(select(time_zones.c.name).filter_by(space=bindparam("space")))


def zone_of(connection: Connection, space: str) -> str:
    """Empty for the server's own."""
    return next(iter(_NAME.column(connection, space=space)), "")


def set_zone(connection: Connection, space: str, name: str) -> None:
    row = upsert(connection, time_zones).values(space=space, name=name)
    connection.execute(row.on_conflict_do_update(index_elements=["space"], set_={"name": name}))


def now_in(name: str) -> str:
    now = datetime.datetime.now(datetime.UTC).astimezone(zoneinfo.ZoneInfo(name) if name else None)
    return now.isoformat(timespec="seconds")


def proper_name(typed: str) -> str:
    if name := _names().get(typed.strip().replace(" ", "_").lower()):
        return name
    fault = f"is not an IANA name such as Europe/Oslo{suggest(typed, _names().values())}"
    raise InvalidArgument.for_fields("bad time zone", [("timezone_id", fault)])


@functools.cache
def _names() -> dict[str, str]:
    return {name.lower(): name for name in zoneinfo.available_timezones()}
