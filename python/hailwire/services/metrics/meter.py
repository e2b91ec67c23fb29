"""Counts calls in plain numbers. The library's own counters would take a lock for each."""

from bisect import bisect_left
from collections import defaultdict
from time import perf_counter
from typing import Any

from hailwire.rpc.call import Call, Handler
from hailwire.rpc.errors import code_name

BUCKET_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)
# Agents choose the names of their own methods, so there is no bound on how many there are.
FOREIGN = "foreign"


class Tally:
    __slots__ = ("bucket_counts", "by_code", "open_count", "seconds")

    def __init__(self) -> None:
        self.open_count = 0
        self.by_code: defaultdict[str, int] = defaultdict(int)
        self.bucket_counts = [0] * (len(BUCKET_SECONDS) + 1)
        self.seconds = 0.0


class CallMeter:
    def __init__(self) -> None:
        self.by_path: defaultdict[str, Tally] = defaultdict(Tally)

    async def count(self, request: Any, call: Call, proceed: Handler) -> Any:
        method = call.method
        tally = self.by_path[FOREIGN if method.is_foreign else method.path]
        tally.open_count += 1
        code, start = "OK", perf_counter()
        try:
            return await proceed(request, call)
        except BaseException as fault:
            code = code_name(fault)
            raise
        finally:
            seconds = perf_counter() - start
            tally.open_count -= 1
            tally.by_code[code] += 1
            tally.bucket_counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
            tally.seconds += seconds
