"""The card of every agent that has ever registered, so that "down" differs from "unknown"."""

import sqlalchemy as sa
from sqlalchemy import Connection

from hailwire.store.schema import metadata
from hailwire.store.sql import upsert
from hailwire.v1.registry_pb2 import AgentCard

agents = sa.Table(
    "agents",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("card", sa.LargeBinary, nullable=False),
)


def save_card(connection: Connection, card: AgentCard) -> None:
    body = card.SerializeToString()
    insert = upsert(connection, agents).values(name=card.name, card=body)
    connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_={"card": body}))


def load_cards(connection: Connection) -> list[AgentCard]:
    return [AgentCard.FromString(body) for body in connection.scalars(sa.select(agents.c.card))]
