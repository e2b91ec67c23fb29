"""Alembic runs this file, on the connection that `migrate` opened."""

from alembic import context

context.configure(**context.config.attributes)
context.run_migrations()
