"""Remembers that erased text is still to be removed from an SQLite database's files."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "pending_scrub", sa.Column("id", sa.Integer, primary_key=True, autoincrement=False)
    )
