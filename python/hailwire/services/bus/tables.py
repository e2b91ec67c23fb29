from sqlalchemy import Column, Index, Integer, LargeBinary, Table, Text

from hailwire.store.schema import metadata

subscriptions = Table(
    "subscriptions",
    metadata,
    Column("name", Text, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)

events = Table(
    "events",
    metadata,
    Column("id", Text, primary_key=True),  # Of this copy, in the order of arrival.
    Column("queue", Text, nullable=False),
    Column("holder", Text, nullable=False),  # The feed that has it; empty while it waits.
    Column("deliveries", Integer, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("events_by_queue", "queue", "holder", "id"),
)

dead_letters = Table(
    "dead_letters",
    metadata,
    Column("space", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("agent", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("summary", LargeBinary, nullable=False),  # A DeadLetter without its payload.
    Column("event", LargeBinary, nullable=False),
    Index("dead_letters_by_agent", "space", "agent", "id"),
)

# The brokers on which events may wait.
brokers_in_use = Table(
    "brokers_in_use",
    metadata,
    Column("site", Text, primary_key=True),  # Its URL without the password, a space and the prefix.
)
