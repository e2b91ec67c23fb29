"""Long-term memory."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "memory_sequences",
        sa.Column("space", sa.Text, primary_key=True),
        sa.Column("sequence", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "memories",
        sa.Column("space", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("request_id", sa.Text),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("position", sa.BigInteger),
        sa.Column("tag_terms", sa.LargeBinary),
        sa.Column("content_terms", sa.LargeBinary),
        sa.Column("body", sa.LargeBinary),
    )
    op.create_index("memories_by_request", "memories", ["space", "request_id"], unique=True)
    op.create_index("memories_by_sequence", "memories", ["space", "sequence"], unique=True)
    op.create_index("memories_by_position", "memories", ["space", "position"], unique=True)
