"""Counts each day's tokens, and refuses calls once a budget is spent."""

import asyncio
import datetime
import logging
from collections import Counter, defaultdict
from typing import Any

from sqlalchemy import BigInteger, Column, Connection, Table, Text, bindparam, select

from hailwire.rpc.errors import ResourceExhausted
from hailwire.settings import Settings
from hailwire.store.schema import metadata
from hailwire.store.statements import Statement
from hailwire.store.store import Store
from hailwire.v1.model_pb2 import DailyUsage, Usage

COUNTS = ("input_tokens", "output_tokens", "cached_tokens")

Spending = dict[tuple[str, str, str], Counter[str]]
"""By day, space and model."""

log = logging.getLogger(__name__)

token_usage = Table(
    "token_usage",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("day", "space", "model_id")),
    *(Column(name, BigInteger, nullable=False) for name in COUNTS),
)

_ADD = Statement(
    lambda insert: (
        insert(token_usage)
        .values({name: bindparam(f"new_{name}") for name in token_usage.columns.keys()})  # noqa: SIM118
        .on_conflict_do_update(
            index_elements=token_usage.primary_key,
            set_={name: token_usage.c[name] + bindparam(f"new_{name}") for name in COUNTS},
        )
    )
)


class Budgets:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._day = ""
        self._by_space: Counter[str] = Counter()
        self._total = 0
        self._batch_number = -1
        self._unsaved: Spending = {}

    async def require_room(self, space: str) -> None:
        if (day := _day()) != self._day:
            spent = await self._store.read(_spent_on, day)
            if day != self._day:
                self._day, self._by_space, self._total = day, spent, spent.total()
        for whose, used, name in (
            (f"the space {space!r}", self._by_space[space], "llm_space_daily_tokens"),
            ("this server", self._total, "llm_daily_tokens"),
        ):
            if used >= (limit := getattr(self._settings, name)):
                raise ResourceExhausted(
                    f"{whose} has used its {limit:,} tokens for today; "
                    f"wait for midnight UTC, or raise {name}"
                )

    def spend(self, space: str, model_id: str, usage: Usage) -> int:
        """Nothing waits for the write: it is on disk before any journal entry that follows it."""
        count = usage.input_tokens + usage.output_tokens
        self._by_space[space] += count
        self._total += count
        if self._batch_number != self._store.batch_number:  # Otherwise they share that write.
            self._batch_number, self._unsaved = self._store.batch_number, defaultdict(Counter)
            self._store.write(_add, self._unsaved).add_done_callback(_check)
        self._unsaved[_day(), space, model_id].update({n: getattr(usage, n) for n in COUNTS})
        return count

    async def history(self, space: str, day_count: int) -> list[DailyUsage]:
        # As a write, it comes after those that nothing has waited for.
        return await self._store.write(_history, space, _day(day_count - 1))


def _day(days_ago: int = 0) -> str:
    return (datetime.datetime.now(datetime.UTC).date() - datetime.timedelta(days_ago)).isoformat()


def _add(connection: Connection, spending: Spending) -> None:
    for (day, space, model_id), counts in spending.items():
        added = {f"new_{name}": count for name, count in counts.items()}
        _ADD.rows(connection, new_day=day, new_space=space, new_model_id=model_id, **added)


def _check(written: asyncio.Future[Any]) -> None:
    if error := written.exception():
        log.warning("some tokens were not recorded: %s", error)


def _spent_on(connection: Connection, day: str) -> Counter[str]:
    spent: Counter[str] = Counter()
    for row in connection.execute(select(token_usage).filter_by(day=day)):
        spent[row.space] += row.input_tokens + row.output_tokens
    return spent


def _history(connection: Connection, space: str, first_day: str) -> list[DailyUsage]:
    query = select(token_usage).filter_by(space=space).where(token_usage.c.day >= first_day)
    return [
        DailyUsage(
            day=day, model_id=model_id, usage=Usage(**dict(zip(COUNTS, counts, strict=True)))
        )
        for day, _, model_id, *counts in sorted(connection.execute(query))
    ]
