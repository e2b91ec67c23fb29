"""Keys and known agents."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "keys",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("live_name", sa.Text, unique=True),
        sa.Column("parent_id", sa.Text, nullable=False, index=True),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "public_keys",
        sa.Column("public_key", sa.LargeBinary, primary_key=True),
        sa.Column("key_id", sa.Text, nullable=False, index=True),
        sa.Column("server_public_key", sa.LargeBinary, nullable=False),
        sa.Column("end_micros", sa.BigInteger),
    )
    op.create_table(
        "server_keys",
        sa.Column("public_key", sa.LargeBinary, primary_key=True),
        sa.Column("sealed_data_key", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "agents",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("card", sa.LargeBinary, nullable=False),
        sa.Column("spaces", sa.Text, nullable=False),
        sa.Column("descriptors", sa.LargeBinary),
        sa.Column("paused", sa.Boolean),
        sa.Column("config_json", sa.Text),
    )
