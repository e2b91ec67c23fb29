"""Tasks, their journals, and files."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "tasks",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("space", sa.Text, nullable=False),
        sa.Column("agent", sa.Text, nullable=False),
        sa.Column("caller_id", sa.Text, nullable=False),
        sa.Column("conversation_id", sa.Text),
        sa.Column("parent_id", sa.Text),
        sa.Column("state", sa.Integer, nullable=False),
        sa.Column("update_micros", sa.BigInteger, nullable=False),
        sa.Column("duty", sa.Text),
        sa.Column("due_micros", sa.BigInteger),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    op.create_index("tasks_by_state", "tasks", ["space", "agent", "state", "update_micros", "id"])
    for name, columns in {
        "conversation_id": ["conversation_id", "space", "update_micros", "id"],
        "parent_id": ["parent_id", "update_micros", "id"],
        "duty": ["duty", "agent"],
        "due_micros": ["due_micros"],
    }.items():
        is_set = sa.text(f"{name} IS NOT NULL")
        op.create_index(
            f"tasks_by_{name}", "tasks", columns, sqlite_where=is_set, postgresql_where=is_set
        )
    op.create_table(
        "journal",
        sa.Column("task_id", sa.Text, primary_key=True),
        sa.Column("sequence", sa.BigInteger, primary_key=True),
        sa.Column("kind", sa.Integer, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "citations",
        sa.Column("task_id", sa.Text, primary_key=True),
        sa.Column("source_id", sa.Text, primary_key=True),
    )
    op.create_index("citations_by_source", "citations", ["source_id"])
    op.create_table(
        "webhooks",
        sa.Column("task_id", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("key_id", sa.Text, nullable=False),
        sa.Column("space", sa.Text, nullable=False),
        sa.Column("agent", sa.Text, nullable=False),
        sa.Column("after_sequence", sa.BigInteger, index=True),
        sa.Column("sealed", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "files",
        sa.Column("space", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("expire_seconds", sa.BigInteger, index=True),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "file_parts",
        sa.Column("file_id", sa.Text, primary_key=True),
        sa.Column("end_bytes", sa.BigInteger, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
