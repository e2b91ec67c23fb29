"""The card of every agent that has ever registered, so that "down" differs from "unknown"."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from hailwire.rpc.authority import Patterns
from hailwire.services.registry.directory import Entry
from hailwire.store.schema import metadata
from hailwire.store.sql import upsert
from hailwire.v1.registry_pb2 import AgentCard

agents = sa.Table(
    "agents",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("card", sa.LargeBinary, nullable=False),
    sa.Column("spaces", sa.Text, nullable=False),
    sa.Column("descriptors", sa.LargeBinary),
    sa.Column("paused", sa.Boolean),
    sa.Column("config_json", sa.Text),
)


def save_card(
    connection: Connection, card: AgentCard, spaces: Patterns, descriptors: bytes
) -> None:
    values: dict[str, Any] = {"card": card.SerializeToString(), "descriptors": descriptors}
    values["spaces"] = " ".join(spaces.listed)
    insert = upsert(connection, agents).values(name=card.name, **values)
    connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=values))


def change_agent(connection: Connection, name: str, values: dict[str, Any]) -> None:
    connection.execute(sa.update(agents).where(agents.c.name == name).values(values))


def remove(connection: Connection, name: str) -> None:
    connection.execute(sa.delete(agents).where(agents.c.name == name))


def load_agents(connection: Connection) -> list[Entry]:
    return [
        Entry(
            AgentCard.FromString(row.card),
            Patterns(row.spaces.split()),
            row.descriptors,
            bool(row.paused),
            row.config_json or "",
        )
        for row in connection.execute(sa.select(agents))
    ]
