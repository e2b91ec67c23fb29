"""What model calls cost. Earlier rows have no priced tokens, so their cost reads as unknown."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    for name in ("reasoning_tokens", "cache_write_tokens", "cost_micro_usd", "priced_tokens"):
        op.add_column(
            "token_usage", sa.Column(name, sa.BigInteger, nullable=False, server_default="0")
        )
