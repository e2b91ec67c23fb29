"""Amounts of money, as people read them."""

from collections.abc import Sequence

from hailwire.v1.model_pb2 import DailyUsage


def dollars(micro_usd: int) -> str:
    """An amount under a dollar has more digits, so that it never looks like nothing."""
    digits = 2 if micro_usd % 10_000 == 0 or micro_usd >= 1_000_000 else 4 if micro_usd > 99 else 6
    return f"${micro_usd / 1_000_000:,.{digits}f}"


def total_cost(days: Sequence[DailyUsage]) -> str:
    known = sum(day.usage.cost_micro_usd for day in days)
    if any(day.unpriced_tokens for day in days):
        return f"{dollars(known)} + unknown" if known else "unknown"
    return dollars(known)
