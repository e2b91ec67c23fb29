from sqlalchemy import BigInteger, Column, Index, Integer, LargeBinary, Table, Text, text

from hailwire.store.schema import metadata

TO_SHOW, TO_ANNOUNCE = 1, 2


def _partial(name: str, condition: str, *columns: str) -> Index:
    return Index(name, *columns, sqlite_where=text(condition), postgresql_where=text(condition))


def _where_set(first: str, *rest: str, table: str = "tasks") -> Index:
    return _partial(f"{table}_by_{first}", f"{first} IS NOT NULL", first, *rest)


tasks = Table(
    "tasks",
    metadata,
    Column("id", Text, primary_key=True),
    Column("space", Text, nullable=False),
    Column("agent", Text, nullable=False),
    Column("handler", Text, nullable=False, server_default=""),
    Column("caller_id", Text, nullable=False),
    Column("partition", Integer, nullable=False, server_default="0"),
    Column("conversation_id", Text),
    Column("parent_id", Text),
    Column("state", Integer, nullable=False),
    Column("update_micros", BigInteger, nullable=False),
    Column("duty", Text),  # What a server that starts must do about it.
    Column("due_micros", BigInteger),
    Column("body", LargeBinary, nullable=False),  # A TaskRecord.
    Index("tasks_by_state", "space", "agent", "handler", "state", "update_micros", "id"),
    Index(
        "tasks_by_caller", "caller_id", "space", "agent", "handler", "state", "update_micros", "id"
    ),
    _where_set("conversation_id", "space", "update_micros", "id"),
    _where_set("parent_id", "update_micros", "id"),
    _where_set("duty", "agent"),
    _where_set("due_micros"),
)

# A row for each label of a task, with a copy of the columns that lists filter and sort by.
labels = Table(
    "task_labels",
    metadata,
    Column("task_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
    Column("space", Text, nullable=False),
    Column("agent", Text, nullable=False),
    Column("handler", Text, nullable=False),
    Column("caller_id", Text, nullable=False),
    Column("state", Integer, nullable=False),
    Column("update_micros", BigInteger, nullable=False),
    Index(
        "task_labels_by_value",
        *("name", "value", "space", "agent", "handler", "state", "update_micros", "task_id"),
        "caller_id",
    ),
    sqlite_with_rowid=False,
)

# Its primary key is the last fence: two writers cannot both add a task's next entry.
journal = Table(
    "journal",
    metadata,
    Column("task_id", Text, primary_key=True),
    Column("sequence", BigInteger, primary_key=True),
    Column("kind", Integer, nullable=False),
    Column("body", LargeBinary, nullable=False),
)

# Which items a task has read or written, so that forgetting knows which journals to search.
citations = Table(
    "citations",
    metadata,
    Column("task_id", Text, primary_key=True),
    Column("source_id", Text, primary_key=True),
    Index("citations_by_source", "source_id"),
)

# The journal entries that the person has yet to see.
inbox = Table(
    "inbox",
    metadata,
    Column("task_id", Text, primary_key=True),
    Column("sequence", BigInteger, primary_key=True),
    Column("space", Text, nullable=False, index=True),
    Column("duties", Integer, nullable=False, index=True),  # Bits: to be shown, and announced.
)

# The signals that had an id, so that a repeat is dropped. A digest covers the chain of restarts.
signal_ids = Table(
    "signal_ids",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    Column("task_id", Text, nullable=False, index=True),
)

# The tasks that continue one that restarted. Its id finds them even once it has been deleted.
successors = Table(
    "successors",
    metadata,
    Column("task_id", Text, primary_key=True),
    Column("first_id", Text, nullable=False),
    Column("position", BigInteger, nullable=False),
    Index("successors_in_order", "first_id", "position"),
)

# The tasks that each fork has copies from: its source, that one's source, and so on.
forks = Table(
    "forks",
    metadata,
    Column("task_id", Text, primary_key=True),
    Column("source_id", Text, primary_key=True),
    Index("forks_by_source", "source_id"),
)

# Who holds or waits for a permit of a limit or a rate.
permits = Table(
    "permits",
    metadata,
    Column("id", Text, primary_key=True),
    Column("task_id", Text),  # None for a call that no task makes, and once it is spent.
    Column("pool", Text, nullable=False),
    Column("key_id", Text, nullable=False),
    Column("rank_micros", BigInteger, nullable=False),
    Column("grant_number", BigInteger),  # None while it waits.
    Column("due_micros", BigInteger),  # When it must be delivered, or comes back.
    Column("granted_among", BigInteger),  # The size of the pool, as its granter knew it.
    Column("server_id", Text),  # Of the server that asked for it, if no task did.
    Column("partition", Integer, nullable=False, server_default="0"),  # Otherwise in charge of it.
    _partial("permits_waiting", "grant_number IS NULL", "pool", "key_id", "rank_micros", "id"),
    _partial("permits_granted", "grant_number IS NOT NULL", "pool", "grant_number"),
    _where_set("task_id", table="permits"),
    _where_set("due_micros", table="permits"),
    _where_set("server_id", table="permits"),
)

webhooks = Table(
    "webhooks",
    metadata,
    Column("task_id", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("key_id", Text, nullable=False),
    Column("space", Text, nullable=False),
    Column("agent", Text, nullable=False),
    Column("after_sequence", BigInteger, index=True),
    Column("sealed", LargeBinary, nullable=False),
)

# Their rows go when their task does.
TABLES_OF_TASK = (
    journal,
    labels,
    citations,
    inbox,
    webhooks,
    signal_ids,
    successors,
    forks,
    permits,
)
