import random
import time

_random = random.Random()  # Its own, which a user's `random.seed` cannot make repeat.


def new_id() -> str:
    """Unique but no secret, and ordered by time so that database indexes grow at one end."""
    return f"{time.time_ns() // 1000 << 64 | _random.getrandbits(64):030x}"
