"""A long run of real processes, whose folder is kept if it fails."""

import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tools.bench.processes import ProcessFailed


def judge(name: str, run: Callable[[Path], bool]) -> int:
    """`run` says whether all was sound. Gives the exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or the children would be left.
    folder, began = Path(tempfile.mkdtemp(prefix=f"{name}-")), time.monotonic()
    try:
        is_sound = run(folder)
    except (ProcessFailed, TimeoutError) as error:
        print(f"The run broke off: {str(error) or 'a step took too long'}")
        is_sound = False
    seconds = time.monotonic() - began
    if not is_sound:
        print(f"FAILED in {seconds:.0f} s. The data and logs are in {folder}")
        return 1
    shutil.rmtree(folder)
    print(f"Passed in {seconds:.0f} s.")
    return 0
