"""The items that spaces remember."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "spaces",
        sa.Column("space", sa.Text, primary_key=True),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("epoch", sa.Text, nullable=False),
    )
    op.create_table(
        "items",
        sa.Column("space", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("kind", sa.Integer, nullable=False),
        sa.Column("request_id", sa.Text),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("name", sa.LargeBinary),
        sa.Column("expire_micros", sa.BigInteger),
        sa.Column("vector_model", sa.Text),
        sa.Column("body", sa.LargeBinary),
        sa.Column("entry", sa.LargeBinary),
        sa.Column("vector", sa.LargeBinary),
        sa.Column("bulk", sa.LargeBinary),
    )
    op.create_index("items_by_sequence", "items", ["space", "kind", "sequence"], unique=True)
    op.create_index("items_by_position", "items", ["space", "kind", "position"], unique=True)
    for name, columns in {
        "request_id": ["space", "kind", "request_id"],
        "name": ["space", "kind", "name", "position"],
        "expire_micros": ["expire_micros"],
        "vector_model": ["vector_model"],
    }.items():
        is_set = sa.text(f"{name} IS NOT NULL")
        op.create_index(
            f"items_by_{name}",
            "items",
            columns,
            unique=name == "request_id",
            sqlite_where=is_set,
            postgresql_where=is_set,
        )
    op.create_table(
        "item_versions",
        sa.Column("space", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("version", sa.Integer, primary_key=True),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "item_sources",
        sa.Column("space", sa.Text, primary_key=True),
        sa.Column("source_id", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
    )
    op.create_index("item_sources_by_id", "item_sources", ["space", "id"])
