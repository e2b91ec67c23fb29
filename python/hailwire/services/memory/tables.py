from sqlalchemy import BigInteger, Column, Index, LargeBinary, Table, Text

from hailwire.store.schema import metadata

MAX_SEQUENCE = 2**63 - 1

# Counts the changes in each space.
sequences = Table(
    "memory_sequences",
    metadata,
    Column("space", Text, primary_key=True),
    Column("sequence", BigInteger, nullable=False),
)

# A deleted memory stays as a tombstone, with NULL from `position` on.
memories = Table(
    "memories",
    metadata,
    Column("space", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("request_id", Text),
    Column("sequence", BigInteger, nullable=False),  # Of the last change.
    Column("position", BigInteger),  # The sequence of the save, which orders lists.
    Column("tag_terms", LargeBinary),
    Column("content_terms", LargeBinary),
    Column("body", LargeBinary),  # A serialized Memory: PostgreSQL's text cannot hold NUL.
    Index("memories_by_request", "space", "request_id", unique=True),
    Index("memories_by_sequence", "space", "sequence", unique=True),
    Index("memories_by_position", "space", "position", unique=True),
)
