"""Schedules, the inbox, and how far each dream pass has read."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "schedules",
        sa.Column("space", sa.Text, primary_key=True),
        sa.Column("name", sa.LargeBinary, primary_key=True),
        sa.Column("due_micros", sa.BigInteger, index=True),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "inbox",
        sa.Column("task_id", sa.Text, primary_key=True),
        sa.Column("sequence", sa.BigInteger, primary_key=True),
        sa.Column("space", sa.Text, nullable=False, index=True),
        sa.Column("duties", sa.Integer, nullable=False, index=True),
    )
    op.create_table(
        "dream_cursors",
        sa.Column("space", sa.Text, primary_key=True),
        sa.Column("pass_name", sa.Text, primary_key=True),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("micros", sa.BigInteger, nullable=False),
        sa.Column("request_id", sa.Text, nullable=False),
    )
