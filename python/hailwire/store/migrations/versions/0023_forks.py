"""An erasure finds the forks of a task."""

import sqlalchemy as sa
from alembic import op

revision = "0023"
down_revision = "0022"


def upgrade() -> None:
    op.create_table(
        "forks",
        sa.Column("task_id", sa.Text, primary_key=True),
        sa.Column("source_id", sa.Text, primary_key=True),
    )
    op.create_index("forks_by_source", "forks", ["source_id"])
