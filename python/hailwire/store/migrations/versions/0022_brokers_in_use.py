"""A broker is recorded for as long as events may wait on it."""

import sqlalchemy as sa
from alembic import op

revision = "0022"
down_revision = "0021"


def upgrade() -> None:
    op.create_table("brokers_in_use", sa.Column("site", sa.Text, primary_key=True))
