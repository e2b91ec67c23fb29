"""Each space's files have a total size, for its quota."""

import sqlalchemy as sa
from alembic import op

revision = "0024"
down_revision = "0023"

FILE_OVERHEAD_BYTES = 1024


def upgrade() -> None:
    totals = op.create_table(
        "file_totals",
        sa.Column("space", sa.Text, primary_key=True),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
    )
    files = sa.table("files", sa.column("space"), sa.column("id"))
    parts = sa.table("file_parts", sa.column("file_id"), sa.column("end_bytes"))
    end = sa.select(sa.func.max(parts.c.end_bytes)).where(parts.c.file_id == files.c.id)
    size = sa.func.coalesce(end.scalar_subquery(), 0) + FILE_OVERHEAD_BYTES
    by_space = sa.select(files.c.space, sa.func.sum(size)).group_by(files.c.space)
    op.execute(totals.insert().from_select(["space", "size_bytes"], by_space))
