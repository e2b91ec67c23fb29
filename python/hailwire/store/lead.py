"""Which server leads a PostgreSQL database: the one whose writing connection holds a lock.

The lock goes with that connection, so a server that has lost the lead can commit nothing more.
The connection's name tells the others about its server.
"""

import re
from dataclasses import dataclass

from sqlalchemy import Connection, Engine, text

from hailwire.settings import SetupError
from hailwire.store.migrate import explained, opened, where
from hailwire.store.sql import execute_directly

STARTING_SECONDS = 10

_LOCK_CLASS = 1212238156
_LABEL = re.compile(r"hailwire (leads|starts) ([0-9.e+-]+)(.*)")
_HOLDER = f"""
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND datname = current_database()
        AND classid = {_LOCK_CLASS} AND objid = hashtext(current_schema())::oid
"""
_SILENCE = """
    CASE WHEN wait_event_type = 'Client'
    THEN extract(epoch FROM clock_timestamp() - state_change) ELSE 0 END
"""
# For a server under another role, which can neither see this one's silence nor end it.
_KEEPALIVES = (
    "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3"
)


@dataclass(frozen=True)
class Label:
    lease_seconds: float
    marks: tuple[str, ...]
    """One for each key under which it answers on a broker."""
    is_serving: bool = False

    @property
    def patience_seconds(self) -> float:
        """How long the database may take over a trivial statement."""
        return max(self.lease_seconds / 2, 1)

    def __str__(self) -> str:
        phase = "leads" if self.is_serving else "starts"
        return " ".join(["hailwire", phase, f"{self.lease_seconds:g}", *self.marks])


@dataclass(frozen=True)
class Leader:
    pid: int
    label: Label
    silent_seconds: float
    """By the database's clock."""

    @property
    def has_lapsed(self) -> bool:
        least = 0 if self.label.is_serving else STARTING_SECONDS
        return self.silent_seconds > max(self.label.lease_seconds, least)


def find_leader(engine: Engine) -> Leader | None:
    with opened(engine) as connection:
        row = connection.execute(
            text(f"SELECT pid, application_name, {_SILENCE} {_HOLDER}")
        ).first()
    if row is None:
        return None
    if not (named := _LABEL.fullmatch(row.application_name)):
        raise SetupError(f"a session named {row.application_name!r} holds Hailwire's lock")
    phase, lease_seconds, marks = named.groups()
    return Leader(
        row.pid,
        Label(float(lease_seconds), (*marks.split(),), phase == "leads"),
        float(row[2] or 0),
    )


def take_lead(engine: Engine, label: Label) -> Connection | None:
    """The connection that holds the lock, unless another server was quicker."""
    with explained(engine):
        connection, is_ours = engine.connect(), False
        try:
            if is_read_only(connection):
                raise SetupError(f"the database {where(engine)} is read-only")
            set_label(connection, label)
            connection.exec_driver_sql(_KEEPALIVES)
            locking = f"SELECT pg_try_advisory_lock({_LOCK_CLASS}, hashtext(current_schema()))"
            is_locked = connection.scalar(text(locking))
            connection.commit()
            is_ours = is_locked
        finally:
            if not is_ours:
                connection.invalidate()
                connection.close()
    return connection if is_ours else None


def is_read_only(connection: Connection) -> bool:
    setting = execute_directly(connection, "SELECT current_setting('transaction_read_only')")
    return bool(setting.fetchone()[0] == "on")


def pid_of(lead: Connection) -> int:
    """Asked of the server, since a pooler tells the driver one of its own."""
    return int(lead.scalar(text("SELECT pg_backend_pid()")))


def set_label(connection: Connection, label: Label) -> None:
    naming = text("SELECT set_config('application_name', :label, false)")
    connection.execute(naming, {"label": str(label)})


def depose(engine: Engine, leader: Leader) -> None:
    with opened(engine) as connection:
        ending = text(f"SELECT pg_terminate_backend(pid) {_HOLDER} AND pid = :pid")
        connection.execute(ending, {"pid": leader.pid})
