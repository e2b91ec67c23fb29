"""Deals the faults. The seed fixes their kinds and order; the machine's timing does the rest."""

import asyncio
import random
from collections import Counter

from tools.faults.fleet import LEASE_SECONDS, Fleet
from tools.faults.ledger import Ledger

WORKER_KILL, SERVER_KILL, FREEZE = "worker kills", "server kills", "worker freezes"


async def wreak(fleet: Fleet, ledger: Ledger, kill_count: int, seed: int) -> Counter[str]:
    dice, server_count = random.Random(seed), max(1, kill_count // 7)
    faults = [SERVER_KILL] * server_count + [WORKER_KILL] * (kill_count - server_count)
    faults += [FREEZE] * max(1, kill_count // 20)
    dice.shuffle(faults)
    for fault in faults:
        await _until_busy(fleet, ledger)
        await asyncio.sleep(dice.uniform(0, 0.2))
        pick = dice.random()
        if fault == SERVER_KILL:
            await fleet.restart_server()
            continue
        # Never the last one, or the load would stop.
        await fleet.until(lambda: len(fleet.ready_workers()) > 1, "no spare worker started")
        ready = fleet.ready_workers()
        victim = ready[int(pick**2 * len(ready))]  # Mostly the older, which have work.
        if fault == FREEZE:
            victim.freeze(2 * LEASE_SECONDS)
        else:
            victim.kill()
    return Counter(faults)


async def _until_busy(fleet: Fleet, ledger: Ledger) -> None:
    """A fault proves little unless work has got going again since the last."""
    goal = len(ledger.read()) + 5
    await fleet.until(lambda: len(ledger.read()) >= goal, "work did not go on")
