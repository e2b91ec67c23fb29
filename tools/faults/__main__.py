"""Kills servers and workers under a load of tasks, then checks an outside ledger."""

import argparse
import asyncio
import random
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tools.bench.processes import ProcessFailed
from tools.brokers import BROKERS
from tools.faults import report
from tools.faults.fleet import Fleet
from tools.faults.ledger import Ledger
from tools.faults.trial import run_trial


def main() -> int:
    options = _options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or the children would be left.
    print(f"wire {options.wire}, {options.kills} kills, seed {options.seed}", flush=True)
    folder, began = Path(tempfile.mkdtemp(prefix="faults-")), time.monotonic()
    try:
        is_sound = _run(options, folder)
    except (ProcessFailed, TimeoutError) as error:
        print(f"The run broke off: {str(error) or 'the final reading took too long'}")
        is_sound = False
    verdict = f"{'Passed' if is_sound else 'FAILED'} in {time.monotonic() - began:.0f} s."
    if is_sound:
        shutil.rmtree(folder)
    print(verdict if is_sound else f"{verdict} The ledger, data and logs are in {folder}")
    return 0 if is_sound else 1


def _run(options: argparse.Namespace, folder: Path) -> bool:
    with ExitStack() as stack:
        broker = BROKERS.get(options.wire)
        url = stack.enter_context(broker()).start().url if broker else ""
        fleet = stack.enter_context(Fleet(folder, url, options.without_intents))
        outcome = asyncio.run(run_trial(fleet, Ledger(folder), options.kills, options.seed))
    print(*report.lines(outcome), sep="\n")
    return not outcome.violations


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.faults", description=__doc__)
    parser.add_argument("--wire", choices=["grpc", *BROKERS], default="grpc")
    parser.add_argument("--kills", type=int, default=200, metavar="N", help="default: 200")
    parser.add_argument(
        "--seed",
        type=int,
        default=random.randrange(10**6),
        metavar="S",
        help="fixes the tasks and the order of faults, but not their timing; default: random",
    )
    parser.add_argument(
        "--without-intents",
        action="store_true",
        help="workers commit no intents, so the run should find a repeated effect",
    )
    options = parser.parse_args()
    if options.kills < 1:
        parser.error("--kills must be at least 1")
    return options


if __name__ == "__main__":
    sys.exit(main())
